"""Who runs in each round of a row. Most time would otherwise go on peers that no ratio needs."""

from benchmarks.cpu.engines import INTERFACES, PEERS
from benchmarks.cpu.results import Results
from benchmarks.workloads import FIRST_COMPILE, START, Workload

FAR_BEHIND = 1.25
"""A peer that took this many times as long as another peer does not repeat its run."""
SLOW_START_SECONDS = 15.0
"""No peer repeats a start that took longer than this."""


def engines_due(workload: Workload, repeat: int, results: Results) -> list[str]:
    running = [name for name, engine in results.engines.items() if not engine.failure]
    if repeat == 0:
        return [name for name in running if _is_worth_running(name, workload, running)]
    due = [name for name in running if _is_worth_repeating(name, workload, results)]
    spent = sum(run.seconds for name in due for run in results.engines[name].runs[workload.name])
    return [] if results.row_seconds is not None and spent > results.row_seconds else due


def _is_worth_running(name: str, workload: Workload, running: list[str]) -> bool:
    if workload == FIRST_COMPILE:
        return name in INTERFACES
    # transformers takes minutes over batches, so it runs them only in vLLM's absence.
    return not (name == "transformers" and workload.sequences > 1 and "vllm" in running)


def _is_worth_repeating(name: str, workload: Workload, results: Results) -> bool:
    first_runs = {
        other: engine.runs[workload.name][0]
        for other, engine in results.engines.items()
        if workload.name in engine.runs
    }
    if name not in first_runs or workload == FIRST_COMPILE:
        return False
    if name in INTERFACES:
        return True
    if workload == START:
        return first_runs[name].seconds <= SLOW_START_SECONDS
    peers = {other: run.rates(workload) for other, run in first_runs.items() if other in PEERS}
    return any(
        rate * FAR_BEHIND > max(rates[phase] for rates in peers.values())
        for phase, rate in peers[name].items()
    )
