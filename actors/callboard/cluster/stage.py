"""A replica's work: it turns orders into jobs, and the scheduler's reports into bulletins."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
import anyio.abc
import attrs
from ray.exceptions import RayActorError

from callboard.adapter import Adapter
from callboard.admission import Admission, is_quick
from callboard.cluster.handover import Dock
from callboard.cluster.messages import (
    Admit,
    Began,
    Bulletin,
    Duplicate,
    Fetch,
    Forget,
    Hold,
    Item,
    News,
    Order,
    Received,
    Unload,
    Withdraw,
)
from callboard.cluster.relay import Relay
from callboard.errors import InvalidRequest
from callboard.model import Model
from callboard.runtime import equip
from callboard.weights import Weights
from callboard_runtime.scheduling.jobs import Job, Snapshot, State
from callboard_runtime.scheduling.reports import AbortCode, Failed, Report, Started

TRANSFER_SECONDS = 60
"""How long one attempt to fetch a prompt's pages may take."""


@attrs.define(eq=False)
class _Stay:
    """One request, from its order to its end. It has no job until that is in the scheduler."""

    order: Admit
    job: Job | None = None
    held: bool = False
    withdrawn: set[int] = attrs.Factory(set)
    entering: anyio.CancelScope = attrs.Factory(anyio.CancelScope)
    received: list[Snapshot] = attrs.Factory(list)


class Stage:
    def __init__(self, model: Model, settings: dict[str, Any]) -> None:
        self.weights = Weights(model._network, model.info)
        self.scheduler, open_engine = equip(model, self.weights, settings)
        self.driver = model._new_driver(open_engine)
        self.batch = Relay(self.scheduler, self.driver, self.weights, self._on_reports)
        self.dock = Dock(self.batch, self.driver)
        self.adapters: dict[int, Adapter] = {}
        self._admission = Admission(
            model._parts, model._defaults, self.scheduler.limits, self.weights
        )
        self._stays: dict[int, _Stay] = {}
        self._stay_of: dict[Job, _Stay] = {}
        self._sessions: dict[int, list[Snapshot]] = {}
        self._items: list[tuple[int, list[Item]]] = []
        self._orders_followed = 0
        self._last: Bulletin | None = None

    # Orders

    def follow(self, orders: list[Order], tasks: anyio.abc.TaskGroup) -> None:
        cache = self.scheduler.cache
        for order in orders:
            match order:
                case Admit():
                    self._admit(order, tasks)
                case Hold(key, held) if stay := self._stays.get(key):
                    stay.held = held
                    self._apply_orders(stay)
                case Withdraw(key, index) if stay := self._stays.get(key):
                    stay.withdrawn.update(stay.order.drawn if index is None else [index])
                    self._apply_orders(stay)
                case Duplicate(key, twin):
                    self._sessions[twin] = cache.duplicate(self._sessions.get(key, ()))
                case Forget(key):
                    cache.forget(self._sessions.pop(key, ()))
                    self.dock.unpin(key)
                case Unload(serial) if adapter := self.adapters.pop(serial, None):
                    self.weights.unload_adapter(adapter)
        self._orders_followed += len(orders)
        self.batch.wake()

    def _apply_orders(self, stay: _Stay) -> None:
        if job := stay.job:
            for index in stay.withdrawn:
                self.scheduler.withdraw(job, index)
            (self.scheduler.hold if stay.held else self.scheduler.resume)(job)
        if job.state is State.DONE if job else stay.withdrawn >= stay.order.drawn.keys():
            self._end(stay)

    def _admit(self, order: Admit, tasks: anyio.abc.TaskGroup) -> None:
        stay = self._stays[order.key] = _Stay(order)
        try:
            options = pickle.loads(order.options)
            if order.adapter is not None:
                options["adapter"] = self.adapters[order.adapter]
            build = partial(self._build, order, options)
            is_new = not any(order.drawn.values())
            if is_new and is_quick(order.prompt.token_ids, options):
                self._enter(stay, build())
            else:
                tasks.start_soon(self._prepare, stay, build)
        except Exception as error:
            self._refuse(stay, error)

    def _build(self, order: Admit, options: dict[str, Any]) -> Job:
        """The job as it would be now, had it run here from the start."""
        job = self._admission.issue(order.prompt, options).job
        job.score_from = order.score_from
        job.sequences = [each for each in job.sequences if each.index in order.drawn]
        for sequence in job.sequences:
            sequence.tokens += order.drawn[sequence.index]
            if sequence.guide:
                sequence.guide.advance(order.drawn[sequence.index])
        if order.prefill:
            job.max_tokens = min(job.max_tokens, 1)
        return job

    async def _prepare(self, stay: _Stay, build: Callable[[], Job]) -> None:
        with stay.entering:
            try:
                job = await self.driver.offload(build)
            except Exception as error:
                self._refuse(stay, error)
                return
            if stay.order.fetch is None or await self._receive(stay, job, stay.order.fetch):
                self._enter(stay, job)
        self.batch.wake()

    async def _receive(self, stay: _Stay, job: Job, fetch: Fetch) -> bool:
        failure = None
        try:
            with anyio.fail_after(TRANSFER_SECONDS):
                parcel = await fetch.replica.pack.remote(fetch.epoch, fetch.key)
            if parcel is not None:
                stay.received = await self.dock.unpack(parcel, job)
        except RayActorError:
            pass  # The pages have died with their replica, so the job computes them again.
        except Exception as error:
            failure = repr(getattr(error, "cause", error))
            self._end(stay)
        self._post(stay, Received, failure)
        return failure is None

    def _enter(self, stay: _Stay, job: Job) -> None:
        order = stay.order
        if order.key not in self._stays:  # Withdrawn just as it became ready.
            self._end(stay)
            return
        if order.session is not None or order.prefill or stay.received:
            known = (self._sessions.get(key, ()) for key in order.session or ())
            job.bases = [*stay.received, *(each for group in known for each in group)]
        if order.session is not None:
            self._sessions[order.key] = job.kept
        stay.job, self._stay_of[job] = job, stay
        self.scheduler.add(job)
        self._apply_orders(stay)

    def _refuse(self, stay: _Stay, error: Exception) -> None:
        self._post(stay, Failed, AbortCode.OTHER, f"its replica could not take it: {error!r}")
        self._end(stay)
        self.batch.wake()

    def _end(self, stay: _Stay) -> None:
        self._stays.pop(stay.order.key, None)
        stay.entering.cancel()
        self.scheduler.cache.forget(stay.received)
        if stay.job:
            del self._stay_of[stay.job]
            if stay.order.session is None:
                self.scheduler.cache.forget(stay.job.kept)

    # News

    def _on_reports(self, reports: list[Report]) -> None:
        for report in reports:
            self._forward(self._stay_of[report.job], report)
        for job in {report.job for report in reports if report.job.state is State.DONE}:
            stay = self._stay_of[job]
            if stay.order.prefill:
                self.dock.pin(stay.order.key, job)
            self._end(stay)

    def _forward(self, stay: _Stay, report: Report) -> None:
        if isinstance(report, Started):
            self.scheduler.cache.forget(stay.received)
            self._post(stay, Began, report.job.cached_tokens)
        elif isinstance(report, Failed):
            self._post(stay, Failed, report.code, report.reason, _picklable(report.cause))
        else:
            self._post(stay, type(report), *attrs.astuple(report, recurse=False)[1:])

    def _post(self, stay: _Stay, kind: Callable[..., News], *fields: object) -> None:
        if not self._items or self._items[-1][0] != self.weights.version:
            self._items.append((self.weights.version, []))
        self._items[-1][1].append((stay.order.key, kind, fields))

    async def next_bulletin(self) -> Bulletin:
        while True:
            self.batch.check_healthy()
            roster = self.scheduler.roster
            slots = len(roster.running) + roster.open_slots
            silence = Bulletin([], self._orders_followed, slots, self.batch.statistics())
            if self._items or silence != self._last:
                items, self._items, self._last = self._items, [], silence
                return attrs.evolve(silence, items=items)
            await self.batch.changed.wait()


def _picklable(cause: BaseException | None) -> Exception | None:
    if isinstance(cause, InvalidRequest):
        return InvalidRequest(str(cause))
    return None if cause is None else RuntimeError(repr(cause))
