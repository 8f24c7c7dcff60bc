"""Takes a prompt's pages out of one replica's cache, and puts them into another's."""

from array import array
from collections.abc import Callable
from typing import TypeVar

import attrs

from callboard.cluster.messages import Parcel
from callboard.cluster.relay import Relay
from callboard.driver import Driver, ThreadDriver
from callboard_runtime.engine.runner import Portable, Runner
from callboard_runtime.errors import InvalidRequest
from callboard_runtime.scheduling.cache import Cache
from callboard_runtime.scheduling.jobs import Job, PageTable, Snapshot
from callboard_runtime.scheduling.plan import pages_for

T = TypeVar("T")


@attrs.frozen
class _Pin:
    """Holds its pages itself, since the cache takes back a snapshot's when it runs short."""

    cache: Cache
    snapshot: Snapshot


class Dock:
    def __init__(self, batch: Relay, driver: Driver) -> None:
        self._batch, self._driver = batch, driver
        self._pins: dict[int, _Pin] = {}

    async def check_fit(self) -> None:
        if self._batch.scheduler.limits.states:
            raise InvalidRequest("prefill_replicas: a recurrent state cannot be handed over")
        await self._on_runner(lambda runner: None)

    async def _on_runner(self, function: Callable[[Portable], T]) -> T:
        refusal = InvalidRequest("prefill_replicas: this back end cannot hand over its pages")

        def call(runner: Runner) -> T:
            if not isinstance(runner, Portable):
                raise refusal
            return function(runner)

        if not isinstance(self._driver, ThreadDriver):
            raise refusal
        return await self._driver.on_runner(call)

    def pin(self, key: int, job: Job) -> None:
        """Keep the pages of a prefill that has just ended."""
        cache = self._batch.scheduler.cache
        for snapshot in job.kept:
            if snapshot in cache.snapshots:
                cache.device.share(snapshot.table.pages)
                self._pins[key] = _Pin(cache, snapshot)
                return

    def unpin(self, key: int) -> None:
        if pin := self._pins.pop(key, None):
            pin.cache.device.release(pin.snapshot.table.pages)

    async def pack(self, key: int) -> Parcel | None:
        """None if the pages went with their engine, or are no longer wanted."""
        batch = self._batch
        async with batch.between_ticks():
            pin = self._pins.get(key)
            if pin is None or pin.cache is not batch.scheduler.cache:
                return None
            table = pin.snapshot.table
            rows = await self._on_runner(lambda runner: runner.read_pages(table.pages))
            return Parcel(rows, len(pin.snapshot.tokens), table.skipped, batch.weights.version)

    async def unpack(self, parcel: Parcel, job: Job) -> list[Snapshot]:
        """What the job can start from. With nothing, it computes its prompt itself."""
        batch, scheduler = self._batch, self._batch.scheduler
        count = pages_for(parcel.length) - parcel.skipped

        def must_wait() -> bool:
            return scheduler.cache.device.available < count and bool(scheduler.roster.running)

        while True:
            while must_wait():
                await batch.changed.wait()
            async with batch.between_ticks():
                if not must_wait():
                    return await self._store(parcel, job, count)

    async def _store(self, parcel: Parcel, job: Job, count: int) -> list[Snapshot]:
        cache = self._batch.scheduler.cache
        while cache.device.available < count and cache.snapshots:
            cache.forget([next(iter(cache.snapshots))])
        stale = parcel.weight_version != self._batch.weights.version
        # A copy that is still owed may read or write pages that are free by now.
        if stale or cache.copies or cache.device.available < count:
            return []
        pages = array("i", (cache.device.allocate() for _ in range(count)))
        try:
            await self._on_runner(lambda runner: runner.write_pages(pages, parcel.rows))
            table = PageTable(pages, parcel.skipped)
            snapshot = Snapshot(job.prompt[: parcel.length], table, job.namespace, job.window)
            return [cache.hold(snapshot)]
        finally:
            cache.device.release(pages)
