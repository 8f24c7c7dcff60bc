"""The order of a run: engines take turns on each repeat, so that drift falls on all alike."""

import contextlib
import sys
from collections.abc import Iterator

from benchmarks.cpu.engines import INTERFACES, PEERS
from benchmarks.cpu.results import EngineResults, Results
from benchmarks.cpu.worker_handle import WorkerFailed, WorkerHandle
from benchmarks.workloads import Workload

SLOW_RUN_SECONDS = 3.0
"""transformers does not repeat a run that took longer than this."""
FAR_BEHIND = 1.5
"""A peer that took this many times as long as another peer does not repeat its run."""
SLOW_START_SECONDS = 15.0
"""No peer repeats a start that took longer than this."""


def run_contest(results: Results, *, time_startup: bool = False) -> Iterator[Workload]:
    """Fill in `results`, and yield each workload once it is done and all engines are stopped.

    An engine that fails drops out, and the others go on.
    """
    with contextlib.ExitStack() as stack:
        workers = []
        for name, engine in results.engines.items():
            worker = stack.enter_context(contextlib.closing(WorkerHandle(name, results.settings)))
            with _noting_failure(engine):
                first_start = worker.seconds_to_first_token()
                _progress(f"{name} started in {first_start:.1f} s")
                engine.version = worker.version()
                engine.first_token_peak_bytes = worker.peak_bytes()
                workers.append(worker)
                if time_startup:
                    engine.startup_seconds = _time_starts(name, first_start, results)
        for workload in results.workloads:
            _run_workload(workload, workers, results)
            yield workload


def _time_starts(name: str, first_start: float, results: Results) -> list[float]:
    """The first start fills the caches of files and kernels, so it counts only as a last resort."""
    if name in PEERS and first_start > SLOW_START_SECONDS:
        return [first_start]
    starts = []
    for _ in range(results.repeats):
        with contextlib.closing(WorkerHandle(name, results.settings)) as worker:
            starts.append(worker.seconds_to_first_token())
    return starts


def _run_workload(workload: Workload, workers: list[WorkerHandle], results: Results) -> None:
    for repeat in range(results.repeats):
        is_due = _is_worth_running if repeat == 0 else _is_worth_repeating
        for worker in workers:
            engine = results.engines[worker.engine]
            if engine.failure or not is_due(worker.engine, workload, results):
                continue
            with _noting_failure(engine):
                if repeat == 0 and not worker.prepare(workload):
                    engine.unsupported.append(workload.name)
                    continue
                run = worker.run(workload, seed=repeat)
                engine.runs.setdefault(workload.name, []).append(run)
                engine.peak_bytes = worker.peak_bytes()
                rate = workload.counted_tokens / run.seconds
                _progress(f"{workload.name} {repeat + 1}: {worker.engine} {rate:,.0f} tokens/s")


def _is_worth_running(name: str, workload: Workload, results: Results) -> bool:
    """transformers' rows that sample are long, so it runs them only in vLLM's absence."""
    return not (name == "transformers" and workload.temperature > 0 and "vllm" in results.engines)


def _is_worth_repeating(name: str, workload: Workload, results: Results) -> bool:
    """Most of a run's time would otherwise go on peers that no ratio depends on."""
    first_runs = {
        other: engine.runs[workload.name][0].seconds
        for other, engine in results.engines.items()
        if workload.name in engine.runs
    }
    if name not in first_runs:
        return False
    if name in INTERFACES:
        return True
    if name == "transformers" and first_runs[name] > SLOW_RUN_SECONDS:
        return False
    fastest_peer = min(seconds for other, seconds in first_runs.items() if other in PEERS)
    return first_runs[name] < FAR_BEHIND * fastest_peer


@contextlib.contextmanager
def _noting_failure(engine: EngineResults) -> Iterator[None]:
    try:
        yield
    except WorkerFailed as error:
        engine.failure = str(error)
        _progress(engine.failure)


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
