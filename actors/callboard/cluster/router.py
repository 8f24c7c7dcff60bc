"""Stands where the batch actor does, and has replicas compute its requests.

    queued ──▶ prefill replica ──pages pinned──▶ queued ──▶ decode replica ──▶ done
       ▲ └──────────────no prefill replica, or cached already──────▲ │
       └───────────────replica lost, or transfer failed──────────────┘

Like the batch actor it changes its own state at once, and its orders follow in the same order.
"""

from collections import Counter

import anyio
import anyio.abc

from callboard.batch_actor import MAX_RESTARTS
from callboard.cluster.assignment import Assignment
from callboard.cluster.fleet import Fleet
from callboard.cluster.link import Link
from callboard.cluster.messages import Began, Bulletin, Hold, News, Received, Withdraw
from callboard.cluster.placement import Placement
from callboard.cluster.weights import ClusterWeights
from callboard.courtesy import Courtesy
from callboard.events import Paused, Resumed
from callboard.logs import log
from callboard.request_actor import EngineDown, RequestActor
from callboard.results import Statistics
from callboard.supervisor import Supervisor
from callboard_runtime.scheduling.jobs import Job, Snapshot, State
from callboard_runtime.scheduling.reports import (
    AbortCode,
    Advanced,
    Failed,
    Readmitted,
    Retracted,
    Scored,
)

MAX_TRANSFERS = 3
_LEVELS = ("pages_total", "pages_held", "pages_cached", "host_pages_held")
_TOTALS = ("forward_passes", "tokens_computed", "tokens_generated", "retractions", "restarts")


class Router(Supervisor):
    weights: ClusterWeights

    def __init__(self, fleet: Fleet, weights: ClusterWeights, max_waiting: int | None) -> None:
        super().__init__(weights, max_waiting)
        self._fleet = fleet
        self._assignments: dict[Job, Assignment] = {}
        self._placement = Placement(fleet)
        self._totals_of_lost: Counter[str] = Counter()

    def start(self, tasks: anyio.abc.TaskGroup) -> None:
        self._tasks = tasks
        self._fleet.start(tasks, self)
        tasks.start_soon(self._let_ray_run, name="callboard router")

    async def _let_ray_run(self) -> None:
        """Bulletins come in on Ray's threads, which a busy loop would starve of the GIL."""
        courtesy = Courtesy()
        while True:
            while not self._assignments and self._is_still():
                await self._changed.wait()
            await anyio.sleep(courtesy.period)
            courtesy.give_way()

    def close(self) -> None:
        self._fleet.close()  # First, so that nothing is placed in the room that the others leave.
        super().close()

    async def reset(self) -> None:
        self.check_open()
        await self._fleet.reset()

    # Requests

    def _enlist(self, actor: RequestActor) -> None:
        each, actor.weight_version = Assignment(actor), self._fleet.version
        self.weights.acquire(actor.job)
        actor.job.serial = self._requests
        self._assignments[actor.job] = each
        self._placement.enqueue(each)
        self._changed.ring()
        if self._gate == "open":
            self._placement.place_queued()

    def withdraw(self, actor: RequestActor, index: int | None = None) -> None:
        if (each := self._assignments.get(actor.job)) is None:
            return
        for choice in [choice for choice in each.drawn if index in (None, choice)]:
            if each.place:
                each.place.link.send(Withdraw(each.place.key, choice))
            self._placement.end_choice(each, choice)
        if index is None:
            del self._assignments[actor.job]
            actor.job.state = State.DONE
            self._paused_alone.discard(actor)
            self.weights.release(actor.job)
        self._placement.place_queued()

    def _requeue(self, each: Assignment) -> None:
        self._placement.enqueue(each)
        self.resume_request(each.actor, "capacity")

    def duplicate(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        return self._placement.duplicate(snapshots)

    def forget(self, snapshots: list[Snapshot]) -> None:
        self._placement.forget(snapshots)

    # What the fleet tells it

    def on_bulletin(self, link: Link, bulletin: Bulletin) -> None:
        for version, items in bulletin.items:
            for key, kind, fields in items:
                if each := self._placement.by_key.get(key):
                    self._on_news(each, link, kind(each.job, *fields), version)
        self._placement.place_queued()
        self._changed.ring()

    def _on_news(self, each: Assignment, link: Link, news: News, version: int) -> None:
        actor = each.actor
        if type(news) is Advanced:
            self._on_tokens(each, link, news, version)
        elif isinstance(news, Scored):
            each.note_scores(news)
            actor.mailbox.post(news, wake=False)
        elif isinstance(news, Began) and actor.started_at is None:
            actor.started_at, each.job.cached_tokens = anyio.current_time(), news.cached_tokens
        elif isinstance(news, Retracted):
            self.pause_request(actor, "capacity")
        elif isinstance(news, Readmitted):
            self.resume_request(actor, "capacity")
        elif isinstance(news, Received):
            self._on_received(each, news.error)
        elif isinstance(news, Failed):
            self.abort(actor, news)

    def _on_tokens(self, each: Assignment, link: Link, advanced: Advanced, version: int) -> None:
        if (drawn := each.drawn.get(advanced.index)) is None:
            return
        drawn += advanced.tokens
        each.losses = 0
        if link.role == "prefill":
            each.correct_prefill(advanced)
        each.withheld.append((advanced, version))
        if advanced.ending:
            self._placement.end_choice(each, advanced.index)
        if not each.drawn:
            self.resume_request(each.actor, "capacity")
        elif link.role == "prefill" and all(each.drawn.values()):
            self._requeue(each)
        self._deliver(each)

    def _deliver(self, each: Assignment) -> None:
        actor = each.actor
        if not actor.pauses:
            for advanced, actor.weight_version in each.withheld:
                actor.deliver(advanced)
            each.withheld.clear()

    def _on_received(self, each: Assignment, error: str | None) -> None:
        if error is None:
            self._placement.unpin(each)
            return
        log("warning", "a transfer failed", request=each.job.serial, error=error)
        each.failed_transfers += 1
        if each.pinned and each.failed_transfers >= MAX_TRANSFERS:
            reason = f"the prompt's pages could not be handed over: {error}"
            self.abort(each.actor, Failed(each.job, AbortCode.TRANSFER, reason))
        else:
            self._requeue(each)

    def on_loss(self, link: Link, error: Exception) -> None:
        self._totals_of_lost.update({name: getattr(link.statistics, name) for name in _TOTALS})
        self._totals_of_lost["restarts"] += 1
        for each in list(self._assignments.values()):
            if each.pinned and each.pinned.link is link:
                self._placement.unpin(each)
            if each.place and each.place.link is link:
                self._requeue(each)
                each.losses += 1
                if each.losses > MAX_RESTARTS:  # It may be what kills them.
                    self.abort(each.actor, EngineDown(error))
        self.on_change()

    def on_change(self) -> None:
        self._failure = self._fleet.failure
        if self._failure:
            for actor in list(self._actors.values()):
                self.abort(actor, EngineDown(self._failure))
        self._placement.place_queued()
        self._changed.ring()

    # Pausing

    def _apply_pauses(self, actor: RequestActor, notice: Paused | Resumed | None) -> None:
        each, was_held = self._assignments[actor.job], actor.job.state is State.HELD
        actor.job.state = State.HELD if each.is_held else State.WAITING
        if self._note_whether_alone(actor) and each.place and each.place is each.pinned:
            # It would keep a prefill replica's pages reserved for as long as it is paused.
            each.place.link.send(Withdraw(each.place.key, None))
            self._placement.unpin(each)
            self._requeue(each)
            self._placement.place_queued()
        if each.place and each.is_held != was_held:
            each.place.link.send(Hold(each.place.key, each.is_held))
        if notice:
            actor.mailbox.post(notice)
        self._deliver(each)
        if was_held and each.drawn and not each.place:
            self._placement.enqueue(each)
            self._placement.place_queued()
        self._changed.ring()

    def _is_still(self) -> bool:
        return not any(link.ticks_in_flight for link in self._fleet.links)

    # Counting

    def _count_queueing(self) -> int:
        slots = sum(link.slots for link in self._fleet.serving("decode"))
        active = len(self._assignments) - len(self._paused_alone)
        return active - (slots if self._gate == "open" else 0)

    def statistics(self) -> Statistics:
        links = self._fleet.links if self._tasks else []
        sums = self._totals_of_lost.copy()
        for link in self._fleet.links:
            names = (*_TOTALS, *_LEVELS, "running") if self._tasks else _TOTALS
            sums.update({name: getattr(link.statistics, name) for name in names})
        active = len(self._assignments) - len(self._paused_alone)
        running = min(sums["running"], active)
        return Statistics(
            running=running,
            waiting=active - running,
            paused=len(self._paused_alone),
            ticks_in_flight=sum(link.ticks_in_flight for link in links),
            requests=self._requests,
            healthy=self._tasks is not None and self._failure is None,
            **{name: sums[name] for name in (*_LEVELS, *_TOTALS)},
        )
