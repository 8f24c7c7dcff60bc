"""The Ray actor. It runs a stage on Ray's event loop, and keeps nothing over a restart."""

import asyncio
import os
from typing import Any

import anyio
import anyio.abc
import ray

from callboard.cluster.messages import Blueprint, Bulletin, Greeting, Order, Parcel
from callboard.cluster.shipments import unpacked
from callboard.cluster.stage import Stage
from callboard.driver import run_abandonable
from callboard.errors import RuntimeClosed
from callboard.model import Model
from callboard.runtime import supervising


class Replica:
    """Each `open` begins an *epoch*. A call that was meant for an earlier one fails."""

    def __init__(self) -> None:
        self._model: Model | None = None
        self._serving: asyncio.Task[None] | None = None
        self._open: dict[int, tuple[Stage, anyio.abc.TaskGroup]] = {}

    async def open(self, epoch: int, blueprint: Blueprint) -> Greeting:
        if self._serving:
            self._serving.cancel()
            await asyncio.wait([self._serving])
        self._model = self._model or await run_abandonable(blueprint.load)
        settings = dict(blueprint.settings)
        if self._model.info.backend == "cpu":
            settings.setdefault("threads", blueprint.cores)
        stage = Stage(self._model, settings)
        try:
            await stage.batch.start_engine()
            if blueprint.moves_pages:
                await stage.dock.check_fit()
        except BaseException:
            await stage.driver.close()
            raise
        ready = anyio.Event()
        self._serving = asyncio.create_task(self._serve(epoch, stage, ready))
        await ready.wait()
        node = ray.get_runtime_context().get_node_id()
        return Greeting(os.getpid(), node, stage.scheduler.limits, stage.batch.statistics())

    async def _serve(self, epoch: int, stage: Stage, ready: anyio.Event) -> None:
        try:
            async with supervising(stage.batch), anyio.create_task_group() as tasks:
                self._open[epoch] = stage, tasks
                ready.set()
                await anyio.sleep_forever()
        finally:
            del self._open[epoch]
            await stage.driver.close()

    def _stage(self, epoch: int) -> Stage:
        if epoch not in self._open:
            raise RuntimeClosed("the replica has been restarted")
        return self._open[epoch][0]

    async def describe(self) -> tuple[Any, ...]:
        """The model's text side, so that the router needs neither its files nor torch."""
        assert self._model
        parts = self._model._parts
        return parts.info, parts.tokenizer, parts.chat, parts.defaults

    async def follow(self, epoch: int, orders: list[Order]) -> None:
        self._stage(epoch).follow(orders, self._open[epoch][1])

    async def next_bulletin(self, epoch: int) -> Bulletin:
        return await self._stage(epoch).next_bulletin()

    async def pack(self, epoch: int, key: int) -> Parcel | None:
        return await self._stage(epoch).dock.pack(key) if epoch in self._open else None

    async def reset(self, epoch: int) -> None:
        await self._stage(epoch).batch.reset()

    async def load_adapter(self, epoch: int, serial: int, content: Any) -> int:
        stage = self._stage(epoch)
        async with unpacked(content) as source:
            adapter = stage.adapters[serial] = await stage.weights.load_adapter(source)
        return adapter.rank

    async def update_weights(self, epoch: int, version: int, content: Any) -> None:
        stage = self._stage(epoch)
        async with unpacked(content) as source:
            await stage.weights.stage(source)
        await stage.batch.reset()
        stage.weights.version = version  # One that catches up skips what has been replaced.
