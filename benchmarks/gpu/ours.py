"""callboard, through its public streaming API, with its default sizes."""

from collections.abc import Iterator
from pathlib import Path

import anyio

import callboard
from benchmarks.gpu.cases import Case
from benchmarks.gpu.machine import Target
from benchmarks.measurement import Measurement
from benchmarks.streaming import requests_for, stream_all

MODES = {"callboard": False, "callboard, deterministic": True}


class Callboard:
    def __init__(self, folder: Path, case: Case, target: Target) -> None:
        self._case = case
        self._model = callboard.load_model(folder, backend="cuda", device=str(target.device))
        anyio.run(self._compile)

    def run(self, deadline: float) -> Iterator[tuple[str, list[Measurement]]]:
        for name, deterministic in MODES.items():
            yield name, anyio.run(self._time, deterministic)

    async def _compile(self) -> None:
        """With a small cache, since the peers are getting ready on the same device."""
        for deterministic in MODES.values():
            async with callboard.open_runtime(
                self._model, deterministic=deterministic, kv_cache_bytes=2**26
            ):
                pass

    async def _time(self, deterministic: bool) -> list[Measurement]:
        case, runs = self._case, []
        # Random weights make a model loop, which flatters speculation.
        opening = callboard.open_runtime(self._model, deterministic=deterministic, speculate=False)
        async with opening as runtime:
            for seed in range(1 + case.repeats):
                requests = requests_for(case.workload, case.prompts(seed))
                for (_, options), length in zip(requests, case.output_lengths, strict=True):
                    options["max_tokens"] = length
                runs.append(await stream_all(runtime, requests))
                if sorted(runs[-1].output_lengths) != sorted(case.output_lengths):
                    raise ValueError("the outputs do not have the lengths that were asked for")
        return runs[1:]  # The first captured the graphs.
