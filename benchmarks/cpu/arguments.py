"""The command line."""

import argparse
import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from benchmarks.cpu import processor
from benchmarks.cpu.engines import ENGINES
from benchmarks.cpu.models import FORMATS, MODELS
from benchmarks.workloads import CPU_WORKLOADS

USUAL_REPEATS = 3


def parse_arguments(words: Sequence[str] | None = None) -> argparse.Namespace:
    """Beside the options, `rows` has the workloads' names for each model and format."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.cpu",
        description="Time callboard beside its peers on this CPU.",
        epilog="--models, --formats and --workloads choose among the usual rows. With both "
        "--models and --workloads, each of those models runs each of those workloads. Without "
        f"--repeats a row is timed {USUAL_REPEATS} times, or less often if it is long.",
    )
    add = parser.add_argument
    add("--models", type=names(MODELS), help=",".join(MODELS))
    add("--formats", type=names(FORMATS), default=FORMATS, help=",".join(FORMATS))
    add("--workloads", type=names(CPU_WORKLOADS), help=", ".join(CPU_WORKLOADS))
    add("--engines", type=names(ENGINES), help=f"{', '.join(ENGINES)} (default: callboard, peers)")
    add("--scale", type=_factor, default=1.0, metavar="X", help="multiply all lengths by this")
    add("--avx2", action="store_true", help="cut callboard and the peers down to AVX2")
    add_contest_options(parser, repeats=None)
    arguments = parser.parse_args(words)

    if arguments.avx2 and "avx2" not in processor.features():
        parser.error("this processor has no AVX2")
    arguments.rows = _chosen_rows(arguments)
    if not arguments.rows:
        parser.error("these models, formats and workloads have no row in common")
    for name in arguments.workloads or ():
        if not any(name in workloads for workloads in arguments.rows.values()):
            parser.error(f"{name} is not a usual row of these formats, so it needs --models")
    return arguments


def _chosen_rows(arguments: argparse.Namespace) -> dict[tuple[str, str], list[str]]:
    def workloads(usual: Sequence[str]) -> list[str]:
        if arguments.models and arguments.workloads:
            return arguments.workloads
        return [name for name in usual if name in (arguments.workloads or usual)]

    return {
        (model, weight_format): chosen
        for model in arguments.models or MODELS
        for weight_format, usual in MODELS[model].workloads.items()
        if weight_format in arguments.formats and (chosen := workloads(usual))
    }


def add_contest_options(parser: argparse.ArgumentParser, repeats: int | None) -> None:
    add = parser.add_argument
    add("--peers", type=_folder, metavar="DIR", help="laid out as `pydoc benchmarks.cpu` says")
    add("--repeats", type=_count, default=repeats, metavar="N", help="runs to take the median of")
    add("--json", type=Path, metavar="OUT", help="write each measurement to this file as it comes")
    add("--vllm-eager", action="store_true", help="do not let vLLM compile the model")


def names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return names

    return parse


def _count(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")


def _factor(text: str) -> float:
    if 0 < float(text) < math.inf:
        return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a number above 0")


def _folder(text: str) -> str:
    if os.path.isdir(text):
        return os.path.abspath(text)
    raise argparse.ArgumentTypeError(f"{text} is not a folder")
