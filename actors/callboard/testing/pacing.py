"""Runs an engine on the event loop itself, so that a test's clock governs it."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

import anyio
import anyio.lowlevel

from callboard.driver import Deliver
from callboard.mailbox import Bell
from callboard_runtime.engine.engine import Engine
from callboard_runtime.scheduling.plan import Plan

T = TypeVar("T")

_HOPS = 12
"""Enough turns of the event loop for a token to reach its reader."""


async def _settle() -> None:
    # On asyncio, a first look that finds a task awake costs a tenth of a second.
    for _ in range(_HOPS):
        await anyio.lowlevel.checkpoint()
    await anyio.wait_all_tasks_blocked()


class Pacing:
    def __init__(self, tick_seconds: float, manual: bool) -> None:
        self._tick_seconds = tick_seconds
        self._manual = manual
        self._go: anyio.Event | None = None

    async def wait_for_tick(self) -> None:
        if self._manual:
            go = self._go = self._go or anyio.Event()
            try:
                await go.wait()
            finally:  # The model may outlive this event loop.
                self._go = None
        await anyio.sleep(self._tick_seconds)

    async def step(self, ticks: int) -> None:
        if not self._manual:
            raise RuntimeError("step() is for a ScriptedModel with manual=True")
        await _settle()
        for _ in range(ticks):
            if self._go:
                self._go.set()
            await _settle()
            if self._tick_seconds:
                await anyio.sleep(self._tick_seconds)
                await _settle()


class LoopDriver:
    def __init__(self, open_engine: Callable[[], Engine], pacing: Pacing) -> None:
        self._open_engine = open_engine
        self._pacing = pacing
        self._engine: Engine | None = None
        self._deliver: Deliver = lambda result: None
        self._plans: deque[Plan] = deque()
        self._submitted = Bell()

    async def start(self, deliver: Deliver) -> None:
        await self.close()
        await anyio.lowlevel.checkpoint()
        self._engine, self._deliver = self._open_engine(), deliver

    async def run(self) -> None:
        while True:
            while not self._plans:
                await self._submitted.wait()
            await self._pacing.wait_for_tick()
            if self._engine and self._plans:
                try:
                    self._engine.launch(self._plans.popleft())
                    self._deliver(self._engine.collect())
                except Exception as error:
                    await self.close()
                    self._deliver(error)

    def submit(self, plan: Plan | None) -> None:
        if plan and self._engine:
            self._plans.append(plan)
            self._submitted.ring()

    async def offload(self, function: Callable[[], T]) -> T:
        await anyio.lowlevel.checkpoint()
        return function()

    async def close(self) -> None:
        self._plans.clear()
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
