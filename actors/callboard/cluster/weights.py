"""A cluster's weights, as its router sees them."""

import os
from collections import Counter
from typing import NoReturn

from callboard.adapter import Adapter
from callboard.cluster.fleet import Fleet
from callboard.errors import InvalidRequest
from callboard.weights import Weights
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.parts import ModelInfo
from callboard_runtime.scheduling.jobs import Job


class RemoteNetwork:
    """What a cluster's `model` has in place of weights."""

    def footprint(self) -> NoReturn:
        raise InvalidRequest("this model's weights are on a cluster's replicas; use load_model")

    def open_runner(self, settings: RunnerSettings) -> NoReturn:
        self.footprint()


class ClusterWeights(Weights):
    """An unloaded adapter stays on the replicas until its requests end, since they may move."""

    def __init__(self, fleet: Fleet, info: ModelInfo) -> None:
        super().__init__(RemoteNetwork(), info)
        self._fleet = fleet
        self._holders: Counter[int] = Counter()
        """For each adapter: its handle while it is loaded, and its live requests."""

    async def load_adapter(self, source: str | os.PathLike[str]) -> Adapter:
        serial, rank = await self._fleet.load_adapter(source)
        adapter = Adapter(str(source), rank)
        self._adapters[adapter], self._holders[serial] = (serial, None), 1
        return adapter

    def unload_adapter(self, adapter: Adapter) -> None:
        loaded = self._adapters.get(adapter) if isinstance(adapter, Adapter) else None
        super().unload_adapter(adapter)
        if loaded:
            self._let_go(loaded[0])

    def acquire(self, job: Job) -> None:
        if job.lora:
            if job.lora.serial not in self._holders:
                raise InvalidRequest("adapter: it was unloaded while the request was being checked")
            self._holders[job.lora.serial] += 1

    def release(self, job: Job) -> None:
        if job.lora:
            self._let_go(job.lora.serial)

    def _let_go(self, serial: int) -> None:
        self._holders[serial] -= 1
        if not self._holders[serial]:
            del self._holders[serial]
            self._fleet.unload_adapter(serial)
