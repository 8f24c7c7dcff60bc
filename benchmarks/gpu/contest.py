"""Runs one case on every engine, each in a process of its own, and stops them at a deadline.

The engines load and compile side by side, which is most of their time. They are timed one by one.
"""

import multiprocessing
import os
import pkgutil
import sys
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import Case
from benchmarks.gpu.machine import Target
from benchmarks.measurement import Measurement

ENGINES = {
    "callboard": "benchmarks.gpu.ours:Callboard",
    "generate": "benchmarks.gpu.peers:Generate",
    "continuous": "benchmarks.gpu.peers:ContinuousBatching",
}
_SECONDS_TO_REPORT = 3


@dataclass
class Outcome:
    runs: dict[str, list[Measurement]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)


class _Worker:
    def __init__(self, engine: str, folder: Path, case: Case, target: Target) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far_end = context.Pipe()
        arguments = (far_end, engine, folder, case, target)
        self._process = context.Process(target=_work, args=arguments)
        self._process.start()
        far_end.close()

    def receive(self, deadline: float) -> Any:
        if not self.pipe.poll(max(0, deadline - time.monotonic())):
            raise TimeoutError
        return self.pipe.recv()

    def stop(self, patience: float = 0) -> None:
        self._process.join(patience)
        self._process.kill()
        self._process.join()


def run_contest(
    engines: list[str], folder: Path, case: Case, target: Target, deadline: float
) -> Outcome:
    outcome = Outcome()
    workers = {engine: _Worker(engine, folder, case, target) for engine in engines}
    # Peers that are late are dropped. A large batch takes long to run, and a lone request does not.
    share_for_running = 0.6 if case.workload.requests > 1 else 0.3
    ready_by = deadline - share_for_running * (deadline - time.monotonic())

    def give_up(engine: str, error: Exception) -> None:
        outcome.failures[engine] = "out of time" if isinstance(error, TimeoutError) else "failed"
        workers[engine].stop()

    try:
        for engine, worker in workers.items():
            try:
                worker.receive(deadline if engine == "callboard" else ready_by)
            except (TimeoutError, EOFError) as error:
                give_up(engine, error)
        for engine, worker in workers.items():
            if engine in outcome.failures:
                continue
            try:
                worker.pipe.send(deadline - _SECONDS_TO_REPORT)
                while runs := worker.receive(deadline):
                    outcome.runs |= runs
                worker.stop(patience=_SECONDS_TO_REPORT)
            except (OSError, EOFError) as error:
                give_up(engine, error)
    finally:
        for worker in workers.values():
            worker.stop()
    return outcome


def _work(pipe: Connection, engine: str, folder: Path, case: Case, target: Target) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Standard output is the report's.
    prepared = pkgutil.resolve_name(ENGINES[engine])(folder, case, target)
    pipe.send(None)
    for name, runs in prepared.run(deadline=pipe.recv()):
        pipe.send({name: runs})
    pipe.send(None)
