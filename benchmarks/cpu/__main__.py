"""Prints the report on standard output and progress on standard error."""

import sys

from benchmarks.cpu.arguments import parse_arguments
from benchmarks.cpu.plan import plan_contest
from benchmarks.cpu.report import report
from benchmarks.cpu.series import run_series


def main() -> int:
    arguments = parse_arguments()
    contests = [plan_contest(*model_and_format, arguments) for model_and_format in arguments.rows]
    succeeded = run_series(contests, arguments.json)
    print(report(contests))
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
