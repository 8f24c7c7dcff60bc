"""Which jobs run, which wait, and who gives up pages when they run out."""

import bisect
import heapq
from itertools import count

from callboard_runtime.scheduling.cache import Cache
from callboard_runtime.scheduling.jobs import Job, State
from callboard_runtime.scheduling.reports import (
    AbortCode,
    Failed,
    Readmitted,
    Report,
    Retracted,
    Started,
)

TICKS_PER_PRIORITY = 100
"""A point of priority is a head start of this many ticks in the queue, so nobody starves."""
HEADROOM_PAGES = 2
"""What admission leaves for each running choice to grow into, or it would retract at once."""


class Roster:
    def __init__(self, cache: Cache, max_running: int, reports: list[Report]) -> None:
        self.cache = cache
        self.tick = 0
        self.retractions = 0
        self.jobs: dict[Job, None] = {}
        self.running: list[Job] = []
        """By seniority."""
        self._max_running = max_running
        self._reports = reports
        self._serials = count()
        self._queue: list[tuple[int, int, Job]] = []
        """A heap. A job that stops waiting is left in it, and skipped when it comes up."""
        self._queued: set[Job] = set()
        self._resting: set[Job] = set()
        """Jobs that have device pages and no slot."""
        self._short_of_pages = False

    @property
    def open_slots(self) -> int:
        """How many more jobs could start now."""
        return 0 if self._short_of_pages else self._max_running - len(self.running)

    def add(self, job: Job) -> None:
        job.serial = next(self._serials)
        job.queue_rank = self.tick - job.priority * TICKS_PER_PRIORITY
        self.jobs[job] = None
        self.move(job, State.WAITING)

    def move(self, job: Job, state: State) -> None:
        if job.state is State.RUNNING:
            self.running.remove(job)
        job.state = state
        self._resting.discard(job)
        if state is State.RUNNING:
            bisect.insort(self.running, job, key=lambda job: job.seniority)
        elif state is State.DONE:
            del self.jobs[job]
            self._compact_queue()
        elif job.owns_device_pages:
            self._resting.add(job)
        if state is State.WAITING and job not in self._queued:
            self._queued.add(job)
            heapq.heappush(self._queue, (job.queue_rank, job.serial, job))

    def _compact_queue(self) -> None:
        # Without this, jobs cancelled behind one that waits long would pile up with their prompts.
        if len(self._queue) > 2 * len(self.jobs):
            self._queue = sorted(entry for entry in self._queue if entry[2] in self.jobs)
            self._queued = {entry[2] for entry in self._queue}

    # Admission

    def admit_next(self, passed_over: list[Job]) -> Job | Failed | None:
        """Give the next waiting job a slot and pages, unless it has to wait for either.

        Jobs that wait only for a tick or two go into `passed_over`, for `requeue`.
        """
        self._short_of_pages = False
        while self._queue and self.open_slots and len(passed_over) < self._max_running:
            job = heapq.heappop(self._queue)[2]
            self._queued.remove(job)
            if job.state is not State.WAITING:
                continue
            lengths = [len(sequence.tokens) for sequence in job.sequences]
            if job.pages_to_reach(lengths) > self.cache.device.size:
                return self.outgrown(job)
            passed_over.append(job)
            if job.in_flight or not self._find_start(job):
                continue
            if not self._reserve(job, lengths):
                self._short_of_pages = True
                return None
            passed_over.pop()
            self._start(job)
            return job
        return None

    def requeue(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.move(job, State.WAITING)

    def outgrown(self, job: Job) -> Failed:
        size = self.cache.device.size
        reason = f"the request has outgrown the whole KV cache of {size} pages (kv_cache_bytes)"
        return Failed(job, AbortCode.CAPACITY, reason)

    def _find_start(self, job: Job) -> bool:
        leader = job.sequences[0]
        if leader.computed or job.on_host:
            return True
        self.drop_pages(job)
        limit = len(leader.tokens if len(job.sequences) == 1 else job.prompt) - 1
        if job.score_from is not None:
            limit = min(limit, job.score_from)
        start = self.cache.find_start(leader, limit)
        if start is not None:
            self.cache.adopt(leader, *start)
        return start is not None

    def _reserve(self, job: Job, lengths: list[int]) -> bool:
        """Take the pages for all that the job knows, so that its prefill needs no more."""
        cache, leader = self.cache, job.sequences[0]
        borrowed = job not in self._resting and not job.on_host
        owned = {page for sequence in job.sequences for page in sequence.table.pages}
        # One more for each choice, whose last page may need copying.
        needed = job.pages_to_reach(lengths) + len(lengths) - (0 if job.on_host else len(owned))
        if job.on_host:
            needed = max(needed, len(owned))
        needed += HEADROOM_PAGES * sum(len(other.sequences) for other in self.running)
        while not cache.has_room(job, needed) and self._reclaim_idle_pages(sparing=job):
            pass
        if not cache.has_room(job, needed) and self.running:
            if borrowed:
                self.drop_pages(job)
            return False
        cache.seat(job)
        end = len(leader.tokens if len(lengths) == 1 else job.prompt)
        if not job.forked and job.window is None and cache.can_grow(leader, end):
            cache.grow(leader, end)
        return True

    def _start(self, job: Job) -> None:
        self.move(job, State.RUNNING)
        self.cache.promise(job.sequences[0])
        if not job.started:
            job.started = True
            job.cached_tokens = job.sequences[0].computed
            self._reports.append(Started(job))
        if job.retracted:
            job.retracted = False
            self._reports.append(Readmitted(job))

    # Retraction

    def make_room(self, job: Job, pages: int) -> bool:
        """Free pages for a running job, at the cost of anyone with less claim to them."""
        while self.cache.device.available < pages:
            if self._reclaim_idle_pages(sparing=job):
                continue
            # A job that is already in this tick's plan needs its pages where they are.
            victim = next((j for j in reversed(self.running) if j.last_planned < self.tick), job)
            if victim.seniority <= job.seniority:
                return False
            self.retract(victim)
        return True

    def retract(self, job: Job) -> None:
        if not self.cache.move_to_host(job):
            self.drop_pages(job)
        self.move(job, State.HELD if job.state is State.HELD else State.WAITING)
        self.retractions += 1
        job.retracted = True
        self._reports.append(Retracted(job))

    def drop_pages(self, job: Job) -> None:
        for sequence in job.sequences:
            self.cache.release(sequence)
        self._resting.discard(job)
        job.on_host = job.forked = job.decoding = False

    def _reclaim_idle_pages(self, sparing: Job) -> bool:
        if self.cache.snapshots:
            self.cache.forget([next(iter(self.cache.snapshots))])
        elif resting := self._resting - {sparing}:
            self.retract(max(resting, key=lambda job: (job.state is State.HELD, job.seniority)))
        else:
            return False
        return True
