"""The command line."""

import argparse
import os
import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.cpu.engines import ENGINES
from benchmarks.workloads import CPU_WORKLOADS, STARTUP


def parse_arguments() -> argparse.Namespace:
    workloads = [*CPU_WORKLOADS, STARTUP.name]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cpu", description="Time callboard beside its peers on this CPU."
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--workloads", type=_names(workloads), default=workloads, help=",".join(workloads))
    add("--engines", type=_names(ENGINES), help=f"{','.join(ENGINES)} (default: all at hand)")
    add("--llama-bench", type=_program, metavar="PATH", help="llama.cpp's llama-batched-bench")
    add("--gguf", type=_file, metavar="PATH", help="the same model, for llama.cpp")
    add("--vllm-python", type=_program, metavar="PATH", help="a Python with vLLM's CPU back end")
    add("--vllm-eager", action="store_true", help="do not let vLLM compile the model")
    add("--loop", choices=["trio", "asyncio"], default="trio", help="callboard's event loop")
    add("--repeats", type=int, default=3, metavar="N", help="runs to take the median of")
    add("--json", type=Path, metavar="OUT", help="also write every measurement to this file")
    arguments = parser.parse_args()

    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf go together")
    missing = {}
    if not arguments.llama_bench:
        missing["llama.cpp"] = "--llama-bench and --gguf"
    if not arguments.vllm_python:
        missing["vllm"] = "--vllm-python"
    arguments.engines = arguments.engines or [name for name in ENGINES if name not in missing]
    for name in arguments.engines:
        if name in missing:
            parser.error(f"{name} needs {missing[name]}")
    return arguments


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _program(text: str) -> str:
    if found := shutil.which(text):
        return os.path.abspath(found)  # Following links would lead out of a virtual environment.
    raise argparse.ArgumentTypeError(f"{text} is not a program")


def _file(text: str) -> str:
    if os.path.isfile(text):
        return os.path.abspath(text)
    raise argparse.ArgumentTypeError(f"{text} is not a file")
