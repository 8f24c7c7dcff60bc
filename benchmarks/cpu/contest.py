"""The order of a run: engines take turns on each repeat, so that drift falls on all alike."""

import contextlib
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace

from benchmarks.cpu.engines import PEERS
from benchmarks.cpu.results import Results
from benchmarks.cpu.turns import SLOW_START_SECONDS, engines_due
from benchmarks.cpu.worker_handle import WorkerFailed, WorkerHandle
from benchmarks.measurement import Measurement
from benchmarks.workloads import FIRST_COMPILE, START, Workload


def run_contest(results: Results, after_each_run: Callable[[], None] = lambda: None) -> None:
    """Fill in `results`. An engine that fails drops out, and the others go on."""
    with contextlib.ExitStack() as stack:
        contest = _Contest(results, stack)
        for workload in results.workloads:
            for repeat in range(results.repeats):
                for name in engines_due(workload, repeat, results):
                    contest.take_turn(name, workload, repeat)
                    after_each_run()


class _Contest:
    def __init__(self, results: Results, stack: contextlib.ExitStack) -> None:
        self._results, self._stack = results, stack
        self._workers: dict[str, WorkerHandle] = {}
        self._first_starts: dict[str, Measurement] = {}

    def take_turn(self, name: str, workload: Workload, repeat: int) -> None:
        engine = self._results.engines[name]
        try:
            run = self._measure(name, workload, repeat)
        except WorkerFailed as error:
            engine.failure = str(error)
            _progress(engine.failure)
            return
        if run is None:
            engine.unsupported.append(workload.name)
        else:
            engine.runs.setdefault(workload.name, []).append(run)
            rate = f", {workload.counted_tokens / run.seconds:,.1f} tokens/s"
            remark = "" if workload.is_a_start else rate
            _progress(f"{workload.name} {repeat + 1}: {name} {run.seconds:.2f} s{remark}")

    def _measure(self, name: str, workload: Workload, repeat: int) -> Measurement | None:
        if workload == FIRST_COMPILE:
            with tempfile.TemporaryDirectory() as empty:
                return self._time_start(name, NUMBA_CACHE_DIR=empty)
        # Even before a timed start, since the first one fills the caches of files and kernels.
        worker = self._loaded(name)
        if workload == START:
            first = self._first_starts[name]
            if name in PEERS and first.seconds > SLOW_START_SECONDS:
                return replace(first, settings="its first start, which may have met cold caches")
            return self._time_start(name)
        if repeat == 0 and not worker.prepare(workload):
            return None
        return worker.run(workload, seed=repeat)

    def _loaded(self, name: str) -> WorkerHandle:
        """An engine is started when a row first needs it."""
        if name not in self._workers:
            worker = WorkerHandle(name, self._results.settings)
            self._workers[name] = self._stack.enter_context(contextlib.closing(worker))
            self._first_starts[name] = worker.first_token()
            self._results.engines[name].version = worker.version()
            _progress(f"{name} started in {self._first_starts[name].seconds:.1f} s")
        return self._workers[name]

    def _time_start(self, name: str, **variables: str) -> Measurement:
        with contextlib.closing(WorkerHandle(name, self._results.settings, **variables)) as worker:
            return worker.first_token()


def _progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
