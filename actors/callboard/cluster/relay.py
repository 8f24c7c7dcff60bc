"""A replica's batch actor. Its requests' actors are elsewhere, so it collects their news."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio

from callboard.batch_actor import BatchActor
from callboard.driver import Driver
from callboard.weights import Weights
from callboard_runtime.scheduling.reports import Advanced, Report
from callboard_runtime.scheduling.scheduler import Scheduler


class Relay(BatchActor):
    def __init__(
        self,
        scheduler: Scheduler,
        driver: Driver,
        weights: Weights,
        forward: Callable[[list[Report]], None],
    ) -> None:
        super().__init__(scheduler, driver, weights, max_waiting=None)
        self.changed = self._changed
        """Rings after each tick, and after each `wake`."""
        self._forward = forward
        self._engine_lock = anyio.Lock()
        self._interruptions = 0

    def wake(self) -> None:
        self._mailbox.wake()

    def check_healthy(self) -> None:
        self.check_admission()

    @asynccontextmanager
    async def between_ticks(self) -> AsyncIterator[None]:
        """Inside, no tick is in flight and the engine is not replaced."""
        self._interruptions += 1
        try:
            while self._flights:
                await self._changed.wait()
            async with self._engine_lock:
                yield
        finally:
            self._interruptions -= 1
            self.wake()

    def _plan_ahead(self) -> bool:
        return not self._interruptions and super()._plan_ahead()

    async def _replace_engine(self) -> None:
        async with self._engine_lock:
            await super()._replace_engine()

    def _fan_out(self) -> None:
        reports = self.scheduler.take_reports()
        for report in reports:
            if type(report) is Advanced:
                self._count_tokens(report)
        self._forward(reports)
