"""Runs contests one after another, measures the machine between them, and keeps the results."""

import sys
from pathlib import Path

from benchmarks.cpu.contest import run_contest
from benchmarks.cpu.limits import measure_machine
from benchmarks.cpu.memory import bare_import_bytes
from benchmarks.cpu.results import Results, save
from benchmarks.workloads import START


def run_series(contests: list[Results], json_path: Path | None) -> bool:
    """Says whether all of it ran. After Ctrl-C the contests hold what was measured by then."""
    settings = contests[0].settings
    samples = [measure_machine(settings.threads, settings.avx2)]
    for contest in contests:
        contest.machine_samples = samples  # One list, so that all rows have the same limits.

    def keep() -> None:
        if json_path:
            save(contests, json_path)

    keep()  # A path that cannot be written fails now, and not after the engines have started.
    try:
        for contest in contests:
            print(f"{contest.model}:", file=sys.stderr)
            run_contest(contest, after_each_run=keep)
            if START in contest.workloads:
                contest.bare_import_bytes = bare_import_bytes()
            samples.append(measure_machine(settings.threads, settings.avx2))
            keep()
    except KeyboardInterrupt:
        return False
    return not any(contest.has_failures for contest in contests)
