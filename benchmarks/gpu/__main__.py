"""Prints the report on standard output, a case at a time, and all else on standard error."""

import argparse
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu.cases import CASES, TINY_CASES
from benchmarks.gpu.contest import ENGINES, run_contest
from benchmarks.gpu.machine import Target
from benchmarks.gpu.models import write_checkpoint
from benchmarks.gpu.report import report
from benchmarks.gpu.suite import run_tests
from benchmarks.markdown import table

_SHARE_FOR_TESTS = 0.35


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seconds", type=float, default=450, help="stop whatever runs longer")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="try the benchmarks alone on a CPU")
    arguments = parser.parse_args()
    if not arguments.tiny and not torch.cuda.is_available():
        parser.error("torch sees no NVIDIA GPU; --tiny tries the benchmarks on a CPU")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    start, target = time.monotonic(), Target(arguments.tiny)
    deadline, passed = start + arguments.seconds, True
    os.environ["HF_HUB_OFFLINE"] = "1"
    if target.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not arguments.no_tests:
        verdicts = run_tests(start + _SHARE_FOR_TESTS * arguments.seconds)
        print(table(["Tests", "Verdict"], verdicts.items()), end="\n\n", flush=True)
        passed = set(verdicts.values()) == {"passed"}

    bandwidth = target.bytes_per_second()
    print(
        f"Random weights in {target.dtype} on {target.name}, which copies {bandwidth / 1e9:,.0f} "
        f"GB/s. torch {torch.__version__}, Triton {version('triton')}.",
        flush=True,
    )
    cases = TINY_CASES if target.tiny else {name: CASES[name] for name in arguments.cases}
    for done, (name, case) in enumerate(cases.items()):
        now = time.monotonic()
        case_deadline = now + (deadline - now) / (len(cases) - done)
        with tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), case.config, target.device, target.dtype)
            torch.cuda.empty_cache()
            outcome = run_contest(arguments.engines, Path(folder), case, target, case_deadline)
        print(f"\n{report(name, case, outcome, bandwidth)}", flush=True)
        passed = passed and "callboard" not in outcome.failures
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
