"""How actors and threads reach each other."""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio
import anyio.lowlevel

if TYPE_CHECKING:
    import trio

Message = TypeVar("Message")


class Bell:
    """Wakes whoever is waiting just now, on one event loop. They check their own condition.

    Each token rings one, so it uses each loop's own means. An `anyio.Event` takes three times as
    long, and leaves more for the garbage collector to walk.
    """

    __slots__ = ("_futures", "_lot", "_native")

    def __init__(self) -> None:
        self._native: Any = anyio.lowlevel.current_token().native_token
        self._futures: list[asyncio.Future[None]] = []
        self._lot: trio.lowlevel.ParkingLot | None = None

    def ring(self) -> bool:
        """Return whether that woke anyone."""
        if self._lot:
            return bool(self._lot.unpark_all())
        woke = False
        while self._futures:
            if not (future := self._futures.pop()).done():
                future.set_result(None)
                woke = True
        return woke

    def wait(self) -> Awaitable[None]:
        if self._lot is None and isinstance(self._native, asyncio.AbstractEventLoop):
            if self._futures:  # A cancelled wait leaves its future behind.
                self._futures = [future for future in self._futures if not future.done()]
            self._futures.append(future := self._native.create_future())
            return future
        if self._lot is None:
            from trio.lowlevel import ParkingLot  # A program on asyncio need not load trio.

            self._lot = ParkingLot()
        return self._lot.park()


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
