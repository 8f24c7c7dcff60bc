"""The command line."""

import argparse
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.cpu.engines import ENGINES, PEERS
from benchmarks.workloads import CPU_WORKLOADS, STARTUP


def parse_arguments() -> argparse.Namespace:
    workloads = [*CPU_WORKLOADS, STARTUP.name]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cpu", description="Time callboard beside its peers on this CPU."
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--workloads", type=names(workloads), default=workloads, help=",".join(workloads))
    add("--engines", type=names(ENGINES), help=f"{','.join(ENGINES)} (default: callboard, peers)")
    add_contest_options(parser, repeats=3)
    add("--gguf", type=_file, metavar="PATH", help="the same model, for llama.cpp")
    arguments = parser.parse_args()

    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf go together")
    missing = {}
    if not arguments.llama_bench:
        missing["llama.cpp"] = "--llama-bench and --gguf"
    if not arguments.vllm_python:
        missing["vllm"] = "--vllm-python"
    at_hand = [name for name in ("callboard", *PEERS) if name not in missing]
    arguments.engines = arguments.engines or at_hand
    for name in arguments.engines:
        if name in missing:
            parser.error(f"{name} needs {missing[name]}")
    return arguments


def add_contest_options(parser: argparse.ArgumentParser, repeats: int) -> None:
    add = parser.add_argument
    add("--repeats", type=_count, default=repeats, metavar="N", help="runs to take the median of")
    add("--json", type=Path, metavar="OUT", help="also write every measurement to this file")
    add("--vllm-python", type=program, metavar="PATH", help="a Python with vLLM's CPU back end")
    add("--vllm-eager", action="store_true", help="do not let vLLM compile the model")
    add("--llama-bench", type=program, metavar="PATH", help="llama.cpp's llama-batched-bench")


def _count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")


def names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def program(text: str) -> str:
    if found := shutil.which(text):
        return os.path.abspath(found)  # Following links would lead out of a virtual environment.
    raise argparse.ArgumentTypeError(f"{text} is not a program")


def _file(text: str) -> str:
    if os.path.isfile(text):
        return os.path.abspath(text)
    raise argparse.ArgumentTypeError(f"{text} is not a file")
