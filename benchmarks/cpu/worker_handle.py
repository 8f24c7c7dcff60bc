"""Starts a worker, and keeps it stopped except while it answers.

Idle engines spin and poll. Stopped, they can all stay loaded and take turns on the same cores.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.cpu.environment import environment_for, python_for
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.prose import prose_prompts
from benchmarks.workloads import START, Workload

REPOSITORY = Path(__file__).resolve().parents[2]
EXIT_GRACE_SECONDS = 10
LOG_TAIL_BYTES = 6000


class WorkerFailed(Exception):
    """A worker ended without answering. The message holds the end of its log."""


class WorkerHandle:
    def __init__(self, engine: str, settings: Settings, **variables: str) -> None:
        self.engine, self._settings = engine, settings
        python, environment = python_for(engine, settings), environment_for(engine, settings)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._started = time.perf_counter()
        self._process = subprocess.Popen(
            [python, "-m", "benchmarks.cpu.worker", engine, json.dumps(asdict(settings))],
            cwd=REPOSITORY,
            env=environment | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            process_group=0,  # So that a signal reaches the engine's own children too.
        )

    def first_token(self) -> Measurement:
        """Timed from before the engine's process existed, so call this first."""
        (prompt,) = START.prompts(self._settings.vocabulary_size, seed=0)
        own_seconds = self._ask(action="first_token", prompt=prompt)
        seconds = own_seconds or time.perf_counter() - self._started
        return Measurement(seconds, [1], peak_bytes=self._ask(action="peak_bytes"))

    def version(self) -> str:
        return self._ask(action="version")

    def prepare(self, workload: Workload) -> bool:
        """Warm up for a workload, and say whether the engine can run it."""
        return self._ask(action="prepare", workload=asdict(workload))

    def run(self, workload: Workload, seed: int) -> Measurement:
        if workload.text == "random":
            prompts = workload.prompts(self._settings.vocabulary_size, seed)
        else:
            prompts = prose_prompts(workload, self._settings.model_folder, seed)
        return Measurement(**self._ask(action="run", workload=asdict(workload), prompts=prompts))

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=EXIT_GRACE_SECONDS)  # The end of input ends it.
        self._signal(signal.SIGKILL)
        self._process.wait()
        self._log.close()

    def _ask(self, **command: Any) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        self._signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # The missing reply reports it.
            self._process.stdin.write(json.dumps(command).encode() + b"\n")
        reply = self._process.stdout.readline()
        if not reply:
            self._log.seek(0)
            tail = self._log.read()[-LOG_TAIL_BYTES:].decode(errors="replace")
            raise WorkerFailed(f"{self.engine} failed. The end of its log:\n{tail}")
        self._signal(signal.SIGSTOP)
        return json.loads(reply)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
