"""callboard, through its public streaming API."""

import contextlib
from importlib.metadata import version

from anyio.from_thread import start_blocking_portal

import callboard
from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.streaming import requests_for, stream_all
from benchmarks.workloads import Workload


class Callboard(Engine):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        opening = callboard.open_runtime(
            settings.model_folder,
            device="cpu",
            threads=settings.threads,
            speculate=False,  # Random prompts make a model loop, which flatters speculation.
        )
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal(settings.loop))
            self._runtime = stack.enter_context(self._portal.wrap_async_context_manager(opening))
            self._stack = stack.pop_all()

    def version(self) -> str:
        return f"{version('callboard')} on {self.settings.loop}"

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        requests = requests_for(workload, prompts)
        return self._portal.call(stream_all, self._runtime, requests, workload.visits)

    def close(self) -> None:
        self._stack.close()
