"""How actors and threads reach each other."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

Message = TypeVar("Message")


class Bell:
    """Wakes whoever is waiting just now, on one event loop. They check their own condition.

    Each token rings two. On asyncio a bare future does that in a third of an `anyio.Event`'s time.
    """

    __slots__ = ("_event", "_futures", "_native")

    def __init__(self) -> None:
        self._native = anyio.lowlevel.current_token().native_token
        self._futures: list[asyncio.Future[None]] = []
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None
        while self._futures:
            if not (future := self._futures.pop()).done():
                future.set_result(None)

    def wait(self) -> Awaitable[None]:
        if isinstance(self._native, asyncio.AbstractEventLoop):
            if self._futures:  # A cancelled wait leaves its future behind.
                self._futures = [future for future in self._futures if not future.done()]
            self._futures.append(future := self._native.create_future())
            return future
        if self._event is None:
            self._event = anyio.Event()
        return self._event.wait()


class Mailbox(Generic[Message]):
    """A buffer and a bell. Posting never waits, and waiting takes nothing out.

    A memory stream hands its item to the waiting task, which loses it if asyncio's `Task.cancel()`
    lands at that moment. Here a message leaves only in synchronous code.
    """

    __slots__ = ("_bell", "_due", "_messages")

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._due = False
        self._bell = Bell()

    def post(self, message: Message, *, wake: bool = True) -> None:
        self._messages.append(message)
        if wake:
            self._due = True
            self._bell.ring()

    def wake(self) -> None:
        self._due = True
        self._bell.ring()

    def wait(self) -> Awaitable[None]:
        return anyio.lowlevel.checkpoint() if self._due else self._bell.wait()

    def take(self) -> list[Message]:
        messages, self._messages, self._due = self._messages, [], False
        return messages


class Loop:
    """The running event loop, as other threads see it."""

    def __init__(self) -> None:
        native: Any = anyio.lowlevel.current_token().native_token
        # anyio's own way in blocks the calling thread until the loop has answered.
        self._call_soon = getattr(native, "run_sync_soon", None) or native.call_soon_threadsafe
        self._thread = threading.get_ident()

    def call_soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Have the loop call a function. Once the loop has ended, this does nothing."""
        with contextlib.suppress(RuntimeError):
            self._call_soon(function, *arguments)

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Call a function at once on the loop's own thread, and soon from any other."""
        if threading.get_ident() == self._thread:
            function(*arguments)
        else:
            self.call_soon(function, *arguments)
