"""Starts a worker, and keeps it stopped except while it answers.

Idle engines spin and poll. Stopped, they can all stay loaded and take turns on the same cores.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.prose import prose_prompts
from benchmarks.workloads import STARTUP, Workload

REPOSITORY = Path(__file__).resolve().parents[2]
EXIT_GRACE_SECONDS = 10
LOG_TAIL_BYTES = 6000


class WorkerFailed(Exception):
    """A worker ended without answering. The message holds the end of its log."""


class WorkerHandle:
    def __init__(self, engine: str, settings: Settings) -> None:
        self.engine, self._settings = engine, settings
        python = settings.vllm_python if engine == "vllm" else sys.executable
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._started = time.perf_counter()
        self._process = subprocess.Popen(
            [str(python), "-m", "benchmarks.cpu.worker", engine, json.dumps(asdict(settings))],
            cwd=REPOSITORY,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            process_group=0,  # So that a signal reaches the engine's own children too.
        )

    def seconds_to_first_token(self) -> float:
        """From the start of the process, so call this first."""
        self.run(STARTUP, seed=0)
        return time.perf_counter() - self._started

    def version(self) -> str:
        return self._ask(action="version")

    def peak_bytes(self) -> int:
        return self._ask(action="peak_bytes")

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
