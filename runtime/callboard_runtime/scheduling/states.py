"""A cache for models that carry a recurrent state beside their pages.

A state sums up exactly the tokens before it, and cannot be wound back. So each admitted choice has
a *slot* that ticks update in place, and other work can be reused only from where a *checkpoint*, a
copy in a spare slot, was saved. Drafts never enter a state: those that are accepted are computed
again, with the next token.

A prompt leaves at most two checkpoints: where it parts from the cached pages of earlier prompts,
and shortly before its end. They give way to anything that needs a slot.
"""

from callboard_runtime.scheduling.cache import Cache, prefix_of
from callboard_runtime.scheduling.jobs import Job, PageTable, Sequence, Snapshot, State
from callboard_runtime.scheduling.pages import PagePool
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Segment, StateUse

END_MARGIN = 8
"""Chat templates spell the last few tokens of a prompt differently once its turn is history."""


class StatefulCache(Cache):
    def __init__(
        self, pages: int, host_pages: int, prefix_cache: bool, states: int, host_states: int
    ) -> None:
        super().__init__(pages, host_pages, prefix_cache)
        self.slots = PagePool(states)
        self.host_slots = PagePool(host_states, first=states)
        self._state_copies: list[tuple[int, int]] = []
        self._saving: set[Sequence] = set()
        """Those with checkpoints that are due or not settled."""

    # Starting from someone else's work

    def find_start(self, sequence: Sequence, limit: int) -> tuple[PageTable, int] | None:
        if (table := self._indexed_prefix(sequence, limit)) is None:
            return None
        fork, origin, length = table.capacity, None, 0
        for page_number in reversed(range(len(table.pages))):
            key, position = sequence.keys[page_number], (page_number + 1) * PAGE_SIZE
            if (origin := self.slots.find(key)) is not None:
                length = position
                break
            if position == fork and self._is_being_saved(key, position):
                return None
        for snapshot in sequence.job.bases or ():
            if (shared := self._usable_length(snapshot, sequence, limit)) > length:
                table, origin, length = snapshot.table, snapshot.slot, shared

        job, memory = sequence.job, sequence.memory
        near_end = len(job.prompt) - END_MARGIN
        if job.bases is None:
            near_end = self._indexable_pages(job, near_end) * PAGE_SIZE
        memory.origin = origin
        memory.checkpoints = dict.fromkeys(sorted(p for p in (fork, near_end) if p > length))
        return prefix_of(table, length), length

    def _is_being_saved(self, key: bytes, position: int) -> bool:
        return any(
            other.job.state is State.RUNNING
            and position in other.memory.checkpoints
            and self._key(other, position // PAGE_SIZE - 1) == key
            for other in self._saving
        )

    def _usable_length(self, snapshot: Snapshot, sequence: Sequence, limit: int) -> int:
        shared = super()._usable_length(snapshot, sequence, limit)
        return shared if shared == len(snapshot.tokens) else 0

    # Slots

    def has_room(self, job: Job, pages: int) -> bool:
        unseated = sum(job.on_host or each.memory.slot is None for each in job.sequences)
        return super().has_room(job, pages) and unseated <= self.slots.available

    def seat(self, job: Job) -> None:
        super().seat(job)
        for sequence in job.sequences:
            memory = sequence.memory
            if memory.slot is None:
                # This may evict the origin. Copies run in order, so it is still read first.
                memory.slot, memory.length = self.slots.allocate(), sequence.computed
                if memory.origin not in (None, memory.slot):
                    self._state_copies.append((memory.origin, memory.slot))
                memory.origin = None
            if memory.checkpoints:
                self._saving.add(sequence)

    def fork(self, job: Job) -> None:
        super().fork(job)
        leader, *others = (sequence.memory for sequence in job.sequences)
        for memory in others:
            assert leader.slot is not None
            assert memory.slot is not None
            self._state_copies.append((leader.slot, memory.slot))
            memory.length = leader.length

    def release(self, sequence: Sequence) -> None:
        memory = sequence.memory
        self._drop_checkpoints(sequence)
        if memory.slot is not None:
            (self.host_slots if sequence.job.on_host else self.slots).release([memory.slot])
        memory.slot = memory.origin = None
        super().release(sequence)

    def _drop_checkpoints(self, sequence: Sequence) -> None:
        checkpoints = sequence.memory.checkpoints
        self.slots.release(slot for slot in checkpoints.values() if slot is not None)
        checkpoints.clear()
        self._saving.discard(sequence)

    # Ticks

    def complete(self, plan: Plan) -> None:
        super().complete(plan)
        plan.state_copies, self._state_copies = self._state_copies, []
        for segment in plan.segments:
            segment.state = self._advance(segment)

    def _advance(self, segment: Segment) -> StateUse:
        memory, start, saves = segment.sequence.memory, segment.start, []
        assert memory.slot is not None
        memory.length = start + segment.known
        for position in memory.checkpoints:
            if start < position <= memory.length and self._free_a_slot():
                slot = memory.checkpoints[position] = self.slots.allocate()
                saves.append((position - start, slot))
        return StateUse(memory.slot, segment.known, saves)

    def _free_a_slot(self) -> bool:
        while not self.slots.available and self.snapshots:
            self.forget([next(iter(self.snapshots))])
        return self.slots.available > 0

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        sequence.computed = sequence.memory.length

    def publish(self, sequence: Sequence) -> None:
        super().publish(sequence)
        job, checkpoints = sequence.job, sequence.memory.checkpoints
        for position in [position for position in checkpoints if position <= sequence.settled]:
            if (slot := checkpoints.pop(position)) is not None:
                if position % PAGE_SIZE == 0 and self._indexable_pages(job, position):
                    self.slots.index(self._key(sequence, position // PAGE_SIZE - 1), slot)
                if job.bases is not None:
                    self._keep(sequence, position, slot)
                self.slots.release([slot])
        if not checkpoints:
            self._saving.discard(sequence)

    # Host memory

    def move_to_host(self, job: Job) -> bool:
        if len(job.sequences) > self.host_slots.available or not super().move_to_host(job):
            return False
        for sequence in job.sequences:
            self._drop_checkpoints(sequence)
        self._move_states(job, self.slots, self.host_slots)
        return True

    def _move_to_device(self, job: Job) -> None:
        super()._move_to_device(job)
        self._move_states(job, self.host_slots, self.slots)

    def _move_states(self, job: Job, source: PagePool, target: PagePool) -> None:
        for sequence in job.sequences:
            memory = sequence.memory
            assert memory.slot is not None
            left, memory.slot = memory.slot, target.allocate()
            self._state_copies.append((left, memory.slot))
            source.release([left])

    # Snapshots

    def keep(self, sequence: Sequence) -> None:
        """Hand the slot of a sequence that is ending to a snapshot."""
        memory = sequence.memory
        # A tick that ran ahead may have taken the state through a token that was never accepted.
        usable = memory.slot is not None and 0 < memory.length <= len(sequence.tokens)
        if usable and not sequence.job.on_host:
            self._keep(sequence, memory.length, memory.slot)

    def hold(self, snapshot: Snapshot) -> Snapshot:
        assert snapshot.slot is not None
        self.slots.share([snapshot.slot])
        return super().hold(snapshot)

    def _let_go(self, snapshot: Snapshot) -> None:
        assert snapshot.slot is not None
        self.slots.release([snapshot.slot])
        super()._let_go(snapshot)
