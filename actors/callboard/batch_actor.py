"""The task that supervises a runtime's requests: it steps the engine and fans the results out.

It owns the scheduler, which is only ever touched on the event loop's thread. Its synchronous
methods change the scheduler at once and wake the task, so a cancelled request is gone from the next
plan and from `statistics()` as soon as the call returns. It never waits for a reader.
"""

from collections import deque

import anyio
import anyio.abc
import attrs

from callboard.driver import Driver
from callboard.errors import EngineFailed
from callboard.events import Paused, Resumed
from callboard.logs import log
from callboard.mailbox import Mailbox
from callboard.request_actor import EngineDown, RequestActor
from callboard.results import Statistics
from callboard.supervisor import Supervisor
from callboard.weights import Weights
from callboard_runtime.scheduling.jobs import Snapshot, State
from callboard_runtime.scheduling.plan import Plan, TickResult
from callboard_runtime.scheduling.reports import (
    Advanced,
    Failed,
    Readmitted,
    Retracted,
    Started,
)
from callboard_runtime.scheduling.scheduler import Scheduler

MAX_RESTARTS = 3
"""In a row, with no token drawn between them."""


@attrs.define
class _Flight:
    plan: Plan
    notices: list[tuple[RequestActor, Paused | Resumed]] = attrs.Factory(list)
    """Given while this tick ran. They follow its tokens, so that none comes after a `Paused`."""


class BatchActor(Supervisor):
    def __init__(
        self,
        scheduler: Scheduler,
        driver: Driver,
        weights: Weights,
        max_waiting: int | None,
    ) -> None:
        super().__init__(weights, max_waiting)
        self.scheduler = scheduler
        self._driver = driver
        self._mailbox: Mailbox[TickResult | Exception] = Mailbox()
        self._flights: deque[_Flight] = deque()

        self._resets_asked = self._resets_done = 0
        self._failures_in_a_row = 0
        self._forward_passes = self._tokens_computed = self._tokens_generated = 0
        self._restarts = 0

    # Its life

    async def start_engine(self) -> None:
        await self._driver.start(self._mailbox.post)

    def start(self, tasks: anyio.abc.TaskGroup) -> None:
        self._tasks = tasks
        tasks.start_soon(self._driver.run, name="callboard driver")
        tasks.start_soon(self._run, name="callboard batch actor")

    def close(self) -> None:
        super().close()
        self._flights.clear()
        self.scheduler.restart()

    async def _run(self) -> None:
        try:
            while True:
                await self._mailbox.wait()
                if self._tasks is None:  # Closed between being woken and getting to run.
                    return
                messages = self._mailbox.take()
                for message in messages:
                    if isinstance(message, TickResult):
                        self._accept(message)
                    else:
                        await self._recover(message)
                if self._resets_asked > self._resets_done and not self._flights:
                    await self._reset()
                if not self._plan_ahead() and messages and self._flights:
                    self._driver.submit(None)
                self._changed.ring()
        finally:
            self.close()

    # Ticks

    def _plan_ahead(self) -> bool:
        """Keep up to two ticks in flight. Return whether any was added."""
        flights = self._flights
        active = self._gate != "frozen" and self._resets_asked == self._resets_done
        submitted = False
        while active and (not flights or (len(flights) == 1 and flights[0].plan.predictable)):
            plan = self.scheduler.schedule()
            self._fan_out()
            if plan is None:
                break
            flights.append(_Flight(plan))
            self._driver.submit(plan)
            submitted = True
        return submitted

    def _accept(self, result: TickResult) -> None:
        plan = self._flights[0].plan
        self._forward_passes += 1
        self._tokens_computed += plan.rows
        self.scheduler.accept(plan, result)
        self._fan_out()
        self._land()

    def _land(self) -> None:
        for actor, notice in self._flights.popleft().notices:
            actor.mailbox.post(notice)

    def _fan_out(self) -> None:
        for report in self.scheduler.take_reports():
            actor = self._actors[report.job]
            if self._paused_alone and report.job.state is State.DONE:
                self._paused_alone.discard(actor)
            if type(report) is Advanced:
                self._count_tokens(report)
                actor.weight_version = self.weights.version
                actor.deliver(report)
            elif isinstance(report, Started):
                actor.started_at = anyio.current_time()
            elif isinstance(report, Retracted):
                self.pause_request(actor, "capacity")
            elif isinstance(report, Readmitted):
                self.resume_request(actor, "capacity")
            else:
                actor.mailbox.post(report, wake=isinstance(report, Failed))

    def _count_tokens(self, advanced: Advanced) -> None:
        self._tokens_generated += len(advanced.tokens)
        self._failures_in_a_row = 0

    # Requests

    def _enlist(self, actor: RequestActor) -> None:
        self.scheduler.add(actor.job)
        self._mailbox.wake()

    def withdraw(self, actor: RequestActor, index: int | None = None) -> None:
        if actor.job.state is not State.DONE:
            self.scheduler.withdraw(actor.job, index)
            self._mailbox.wake()
        if actor.job.state is State.DONE:
            self._paused_alone.discard(actor)

    def duplicate(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        return self.scheduler.cache.duplicate(snapshots)

    def forget(self, snapshots: list[Snapshot]) -> None:
        self.scheduler.cache.forget(snapshots)

    # Pausing

    def _apply_pauses(self, actor: RequestActor, notice: Paused | Resumed | None) -> None:
        job = actor.job
        alone = self._note_whether_alone(actor)
        # A frozen runtime plans nothing, so its running requests can keep their slots.
        if alone or ("runtime" in actor.pauses and job.state is not State.RUNNING):
            self.scheduler.hold(job)
        else:
            self.scheduler.resume(job)
        if notice:
            self._post_after_tokens(actor, notice)
        self._mailbox.wake()

    def _post_after_tokens(self, actor: RequestActor, notice: Paused | Resumed) -> None:
        for flight in reversed(self._flights if actor.job.in_flight else ()):
            if any(segment.sequence.job is actor.job for segment in flight.plan.segments):
                flight.notices.append((actor, notice))
                return
        actor.mailbox.post(notice)

    def _is_still(self) -> bool:
        return not self._flights

    def resume(self) -> None:
        super().resume()
        self._mailbox.wake()

    # Supervision

    async def _recover(self, error: Exception) -> None:
        """Replace a failed engine. Its requests recompute what they know, and so lose nothing."""
        while self._failures_in_a_row < MAX_RESTARTS:
            log("warning", "restarting the engine", error=repr(error))
            self._failures_in_a_row += 1
            self._restarts += 1
            try:
                await self._replace_engine()
                return
            except Exception as next_error:
                error = next_error
        self._give_up(error)

    async def _replace_engine(self) -> None:
        self._forget_ticks()
        self.weights.install()
        await self.start_engine()

    def _forget_ticks(self) -> None:
        while self._flights:
            self._land()
        self.scheduler.restart()

    def _give_up(self, error: Exception) -> None:
        log("error", "the engine failed", error=repr(error))
        self._failure = error
        self._forget_ticks()
        for actor in self._actors.values():
            self.abort(actor, EngineDown(error))

    async def reset(self) -> None:
        self.check_open()
        self._resets_asked = ticket = self._resets_asked + 1
        self._mailbox.wake()
        while self._resets_done < ticket:
            await self._changed.wait()
            self.check_open()
        if self._failure is not None:
            raise EngineFailed(f"the engine did not start: {self._failure!r}") from self._failure

    async def _reset(self) -> None:
        asked = self._resets_asked
        try:
            await self._replace_engine()
            self._failure, self._failures_in_a_row = None, 0
        except Exception as error:
            self._give_up(error)
        self._resets_done = asked

    # Counting

    def _count_queueing(self) -> int:
        starting = self.scheduler.roster.open_slots if self._gate == "open" else 0
        return self._count_waiting() - starting

    def _count_waiting(self) -> int:
        roster = self.scheduler.roster
        return len(roster.jobs) - len(roster.running) - len(self._paused_alone)

    def statistics(self) -> Statistics:
        roster, cache = self.scheduler.roster, self.scheduler.cache
        return Statistics(
            running=len(roster.running),
            waiting=self._count_waiting(),
            paused=len(self._paused_alone),
            ticks_in_flight=len(self._flights),
            pages_total=cache.device.size,
            pages_held=len(cache.device.references),
            pages_cached=cache.device.evictable,
            host_pages_held=len(cache.host.references),
            forward_passes=self._forward_passes,
            tokens_computed=self._tokens_computed,
            tokens_generated=self._tokens_generated,
            requests=self._requests,
            retractions=roster.retractions,
            restarts=self._restarts,
            healthy=self._tasks is not None and self._failure is None,
        )
