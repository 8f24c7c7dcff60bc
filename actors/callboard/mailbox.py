"""How actors and threads reach each other."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import anyio
import anyio.lowlevel

Message = TypeVar("Message")


class Bell:
    """Wakes whoever is waiting just now. Waiters check their own condition, in a loop."""

    __slots__ = ("_event",)

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def ring(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        if self._event is None:
            self._event = anyio.Event()
        await self._event.wait()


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
            self.wake()

    def wake(self) -> None:
        self._due = True
        self._bell.ring()

    async def wait(self) -> None:
        if self._due:
            await anyio.lowlevel.checkpoint()
        else:
            await self._bell.wait()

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
