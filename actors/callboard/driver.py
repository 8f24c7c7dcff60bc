"""Keeps blocking work off the event loop: the engine on one thread, and text on a few others."""

import contextlib
import math
import queue
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from callboard.courtesy import Courtesy
from callboard.logs import log
from callboard.mailbox import Bell, Loop
from callboard_runtime.engine.engine import Engine
from callboard_runtime.engine.runner import Runner
from callboard_runtime.scheduling.plan import Plan, TickResult

T = TypeVar("T")
Deliver: TypeAlias = Callable[[TickResult | Exception], None]

_TEXT_THREADS = 4
_PATIENCE = 0.002
"""How long the engine's thread stays out of a tick that is under way, to launch the next first."""
_ABANDON_AFTER = 0.5
"""How long closing waits for an engine that is still starting, and may be compiling kernels."""


class Offloader(Protocol):
    async def offload(self, function: Callable[[], T]) -> T:
        """Run blocking work. If the caller is cancelled, the result is thrown away."""


class Driver(Offloader, Protocol):
    async def start(self, deliver: Deliver) -> None:
        """Replace the engine, if there is one, with a new one.

        `deliver` is called on the event loop with each tick's result. After an exception it is not
        called again, and plans are dropped.
        """

    async def run(self) -> None:
        """Whatever the driver has to do on the event loop while the runtime is open."""

    def submit(self, plan: Plan | None) -> None:
        """Queue a tick. None says that there is nothing to add to those in flight."""

    async def close(self) -> None:
        """Return once the engine's memory and every thread are gone."""


async def outcome_of(future: Future[T]) -> T:
    loop, done, courtesy = Loop(), anyio.Event(), Courtesy()
    future.add_done_callback(lambda _: loop.call_soon(done.set))
    try:
        while not done.is_set():
            with anyio.move_on_after(courtesy.period):
                await done.wait()
            courtesy.give_way()
    except BaseException:
        future.cancel()
        raise
    return future.result()


def bind(function: Callable[[], T]) -> tuple[Callable[[], None], Future[T]]:
    """A function for another thread to run, even if nobody waits any more, and its outcome."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    return run, future


async def run_abandonable(function: Callable[[], T]) -> T:
    """Run long work on a thread of its own, which a cancelled caller leaves to end by itself."""
    await anyio.lowlevel.checkpoint()
    run, future = bind(function)
    thread = threading.Thread(target=run, name="callboard-load", daemon=True)
    thread.start()
    result = await outcome_of(future)
    thread.join()
    return result


class ThreadDriver:
    def __init__(self, open_engine: Callable[[], Engine]) -> None:
        self._open_engine: Callable[[], Engine] | None = open_engine
        self._loop = Loop()
        self._workers = ThreadPoolExecutor(_TEXT_THREADS, thread_name_prefix="callboard-text")
        self._inbox: queue.SimpleQueue[Plan | Callable[[], None] | None] = queue.SimpleQueue()
        self._engine: Engine | None = None
        self._deliver: Deliver = lambda result: None
        self._plans_out = 0
        self._submitted = Bell()
        self._courtesy = Courtesy()
        self._started = self._closing = False
        self._thread = threading.Thread(target=self._serve, name="callboard-engine", daemon=True)
        self._thread.start()

    async def start(self, deliver: Deliver) -> None:
        def replace() -> None:
            self._drop_engine()
            self._engine = self._open_engine and self._open_engine()

        self._deliver, self._plans_out = deliver, 0
        await self._on_engine_thread(replace)
        self._started = True

    async def run(self) -> None:
        while True:
            while not self._plans_out:
                await self._submitted.wait()
            await anyio.sleep(self._courtesy.period)
            self._courtesy.give_way()

    def submit(self, plan: Plan | None) -> None:
        self._inbox.put(plan)
        if plan:
            self._plans_out += 1
            self._submitted.ring()
        self._courtesy.give_way()

    async def offload(self, function: Callable[[], T]) -> T:
        return await outcome_of(self._workers.submit(function))

    async def on_runner(self, function: Callable[[Runner], T]) -> T:
        """Use the runner on its own thread, while no tick is in flight."""

        def call() -> T:
            assert self._engine
            return function(self._engine.runner)

        return await self._on_engine_thread(call)

    async def close(self) -> None:
        def finish() -> None:
            self._open_engine = None  # It holds the weights.
            self._drop_engine()
            self._workers.shutdown()

        self._closing = True
        with anyio.move_on_after(math.inf if self._started else _ABANDON_AFTER, shield=True):
            await self._on_engine_thread(finish)
            self._thread.join()

    async def _on_engine_thread(self, function: Callable[[], T]) -> T:
        run, future = bind(function)
        self._inbox.put(run)
        return await outcome_of(future)

    def _hand_over(self, result: TickResult | Exception) -> None:
        self._plans_out = self._plans_out - 1 if isinstance(result, TickResult) else 0
        self._deliver(result)

    # On the engine's thread

    def _serve(self) -> None:
        plan_is_due = False
        while self._open_engine:
            engine = None if self._closing else self._engine
            order = self._next_order(engine.in_flight if engine else 0, plan_is_due)
            if callable(order):
                order()
            elif engine and (order or engine.in_flight):
                self._step(engine, order)
                plan_is_due = order is None

    def _next_order(self, in_flight: int, plan_is_due: bool) -> Plan | Callable[[], None] | None:
        if not in_flight:
            return self._inbox.get()
        if in_flight == 1:
            with contextlib.suppress(queue.Empty):
                return self._inbox.get(block=plan_is_due, timeout=_PATIENCE)
        return None

    def _step(self, engine: Engine, plan: Plan | None) -> None:
        """Launch a plan, or without one collect a tick."""
        try:
            if plan:
                engine.launch(plan)
            else:
                self._loop.call_soon(self._hand_over, engine.collect())
                engine.steer()
        except BaseException as error:  # Nothing above this thread would tell the waiters.
            # Their locals hold the cache, and a restart needs its memory.
            traceback.clear_frames(error.__traceback__)
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._loop.call_soon(self._hand_over, failure)
            self._drop_engine()

    def _drop_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            try:
                engine.close()
            except Exception as error:  # A broken device may not even close.
                log("warning", "the engine did not close cleanly", error=repr(error))
