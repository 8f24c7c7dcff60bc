"""The rules for admitting, pausing and ending requests, wherever their tokens are computed."""

import abc
from collections.abc import Callable
from typing import Literal, TypeAlias

import anyio
import anyio.abc

from callboard.errors import CallboardError, EngineFailed, Overloaded, RuntimeClosed
from callboard.events import Paused, PauseReason, Resumed
from callboard.logs import log
from callboard.mailbox import Bell
from callboard.request_actor import Abort, RequestActor
from callboard.results import Statistics
from callboard.weights import Weights
from callboard_runtime.scheduling.jobs import Job, Snapshot, State
from callboard_runtime.scheduling.reports import AbortCode, Failed

PauseMode: TypeAlias = Literal["keep", "wait", "abort"]


class Supervisor(abc.ABC):
    """What request actors, handles and sessions talk to: a batch actor, or a cluster's router."""

    def __init__(self, weights: Weights, max_waiting: int | None) -> None:
        self.weights = weights
        self._max_waiting = max_waiting
        self._changed = Bell()
        self._tasks: anyio.abc.TaskGroup | None = None
        self._actors: dict[Job, RequestActor] = {}
        self._paused_alone: set[RequestActor] = set()
        self._gate: Literal["open", "draining", "frozen"] = "open"
        self._pausers = self._resumptions = self._requests = 0
        self._failure: Exception | None = None

    @abc.abstractmethod
    def start(self, tasks: anyio.abc.TaskGroup) -> None: ...

    @abc.abstractmethod
    def withdraw(self, actor: RequestActor, index: int | None = None) -> None:
        """Stop computing one choice, or the whole request."""

    @abc.abstractmethod
    def duplicate(self, snapshots: list[Snapshot]) -> list[Snapshot]: ...

    @abc.abstractmethod
    def forget(self, snapshots: list[Snapshot]) -> None: ...

    @abc.abstractmethod
    async def reset(self) -> None: ...

    @abc.abstractmethod
    def statistics(self) -> Statistics: ...

    @abc.abstractmethod
    def _enlist(self, actor: RequestActor) -> None:
        """Have a new request computed. If this raises, the request is not admitted."""

    @abc.abstractmethod
    def _apply_pauses(self, actor: RequestActor, notice: Paused | Resumed | None) -> None:
        """Hold or release a request whose `pauses` have changed, and pass on the notice."""

    @abc.abstractmethod
    def _is_still(self) -> bool:
        """Whether no tick is running."""

    @abc.abstractmethod
    def _count_queueing(self) -> int:
        """The waiting requests, less as many as the next tick could start."""

    def close(self) -> None:
        self._tasks = None
        for actor in list(self._actors.values()):
            actor.end_now("the runtime was closed")
        self._changed.ring()

    # Requests

    def check_open(self) -> None:
        if self._tasks is None:
            raise RuntimeClosed("the runtime is closed")

    def check_admission(self) -> None:
        self.check_open()
        if self._failure is not None:
            raise EngineFailed(
                f"the engine awaits reset() after {self._failure!r}"
            ) from self._failure
        if self._max_waiting is not None and self._count_queueing() >= self._max_waiting:
            raise Overloaded(f"the queue is full (max_waiting={self._max_waiting})")

    def admit(self, actor: RequestActor) -> None:
        self.check_admission()
        assert self._tasks
        self._enlist(actor)
        self._tasks.start_soon(actor.run, name="callboard request actor")
        self._actors[actor.job] = actor
        self._requests += 1
        if self._gate != "open":
            self.pause_request(actor, "runtime")

    def abort(self, actor: RequestActor, abort: Abort) -> None:
        if actor.outbox.outcome is None:
            self.withdraw(actor)
            actor.mailbox.post(abort)

    def retire(self, actor: RequestActor) -> None:
        self.withdraw(actor)
        self._actors.pop(actor.job, None)
        self._changed.ring()

    # Pausing

    def pause_request(self, actor: RequestActor, reason: PauseReason) -> None:
        if reason not in actor.pauses and actor.job.state is not State.DONE:
            actor.pauses.add(reason)
            self._apply_pauses(actor, Paused(reason))

    def resume_request(self, actor: RequestActor, reason: PauseReason) -> None:
        if reason in actor.pauses and actor.job.state is not State.DONE:
            actor.pauses.remove(reason)
            self._apply_pauses(actor, None if actor.pauses else Resumed())

    def _note_whether_alone(self, actor: RequestActor) -> bool:
        if alone := bool(actor.pauses & {"caller", "backpressure"}):
            self._paused_alone.add(actor)
        else:
            self._paused_alone.discard(actor)
        return alone

    async def pause(self, mode: PauseMode) -> None:
        self.check_open()
        self._pausers += 1
        resumptions = self._resumptions
        try:
            await self._pause(mode)
        except anyio.get_cancelled_exc_class():
            if self._resumptions == resumptions:
                self._pausers -= 1
                if not self._pausers:  # Nobody is left who would think to resume.
                    self.resume()
            raise

    async def _pause(self, mode: PauseMode) -> None:
        resumptions = self._resumptions

        async def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                await self._changed.wait()
                self.check_open()
                if self._resumptions != resumptions:
                    raise CallboardError("the runtime was resumed before the pause took hold")

        log("info", "pausing", mode=mode)
        if mode == "abort":
            for actor in self._actors.values():
                self.abort(actor, Failed(actor.job, AbortCode.OTHER, "the runtime was paused"))
        if mode == "wait" and self._gate != "frozen":
            self._gate = "draining"
            await wait_until(lambda: self._gate == "frozen" or self._is_drained())
        self._gate = "frozen"
        for actor in self._actors.values():
            self.pause_request(actor, "runtime")
        await wait_until(self._is_still)

    def _is_drained(self) -> bool:
        return all(job.state is State.HELD for job in self._actors)

    def resume(self) -> None:
        if self._gate != "open":
            log("info", "resuming")
            self._gate = "open"
            self._pausers, self._resumptions = 0, self._resumptions + 1
            for actor in self._actors.values():
                self.resume_request(actor, "runtime")
