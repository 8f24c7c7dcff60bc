"""The caller's handle on one request."""

from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Self

import anyio.lowlevel

from callboard.errors import CallboardError
from callboard.events import Event, Finished
from callboard.mailbox import Loop
from callboard.request_actor import CallerAbort, RequestActor
from callboard.results import Result
from callboard.supervisor import Supervisor


class Request:
    """Entering it validates and admits the request. Leaving it aborts whatever is still to come.

    It holds no cancel scope and no task group. So it may be entered in one task and read in
    another, or wrapped in an async generator.
    """

    def __init__(
        self, batch: Supervisor, loop: Loop, admit: Callable[[], Awaitable[RequestActor]]
    ) -> None:
        self._batch = batch
        self._loop = loop
        self._admit: Callable[[], Awaitable[RequestActor]] | None = admit
        self._admitted: RequestActor | None = None
        self._seen_whole = False
        """Whether the caller has been shown a proper ending, without having aborted before."""
        self._aborted = False

    @property
    def _actor(self) -> RequestActor:
        if self._admitted is None:
            raise CallboardError("a request has to be entered first, with `async with`")
        return self._admitted

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._actor.job.prompt.copy()

    async def __aenter__(self) -> Self:
        admit, self._admit = self._admit, None
        if admit is None:
            raise CallboardError("a request can be entered only once")
        self._admitted = await admit()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.abort()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        """The next event. A cancelled wait loses none, and iterating again goes on from there."""
        actor = self._actor
        outbox = actor.outbox
        if outbox.events or outbox.outcome is not None:
            await anyio.lowlevel.checkpoint()
        while not outbox.events:
            if isinstance(outbox.outcome, CallboardError):
                raise outbox.outcome
            if outbox.outcome is not None:
                raise StopAsyncIteration
            try:
                await outbox.news.wait()
            finally:  # Even when cancelled, since it may have been woken in the actor's place.
                actor.read_mail()
        event = outbox.take()
        if actor.pauses and not outbox.backlog:
            self._batch.resume_request(actor, "backpressure")
        if type(event) is Finished:
            self._seen_whole |= not self._aborted
        return event

    async def result(self) -> Result:
        """Wait for the end. This counts as reading, so the request is not parked meanwhile.

        After the caller's own `abort()`, the result's `finish_reason` is "abort". Any other abort
        raises `Aborted`.
        """
        actor = self._actor
        outbox = actor.outbox
        outbox.result_waiters += 1
        try:
            self._batch.resume_request(actor, "backpressure")
            await anyio.lowlevel.checkpoint()
            while outbox.outcome is None:
                await outbox.ended.wait()
        finally:
            outbox.result_waiters -= 1
        if isinstance(outbox.outcome, CallboardError):
            raise outbox.outcome
        self._seen_whole |= not self._aborted
        return outbox.outcome

    def abort(self) -> None:
        """Stop the work and free its pages. Like `pause` and `resume`, any thread may call it."""
        self._aborted = True
        self._loop.call(self._batch.abort, self._actor, CallerAbort())

    def pause(self) -> None:
        """Give up the running slot, and keep the pages until someone needs them."""
        self._loop.call(self._batch.pause_request, self._actor, "caller")

    def resume(self) -> None:
        self._loop.call(self._batch.resume_request, self._actor, "caller")
