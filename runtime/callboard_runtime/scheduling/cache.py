"""Which sequence has which pages: prefix hits, copy-on-write, windows, snapshots, host memory.

Ticks run in the order in which they are planned. So a page may be released, and handed to someone
else, while a tick that uses it is still in flight.
"""

from array import array
from collections.abc import Iterable
from hashlib import blake2b

import attrs

from callboard_runtime.scheduling.jobs import Job, PageTable, Sequence, Snapshot, State
from callboard_runtime.scheduling.pages import PagePool
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, pages_for
from callboard_runtime.scheduling.window import SinkWindow


class Cache:
    def __init__(self, pages: int, host_pages: int, prefix_cache: bool) -> None:
        self.device = PagePool(pages)
        self.host = PagePool(host_pages, first=pages)
        self.copies: list[tuple[int, int]] = []
        """Owed to the next plan."""
        self.snapshots: dict[Snapshot, None] = {}
        """Those that still have pages, oldest first."""
        self._prefix_cache = prefix_cache
        self._promised: dict[bytes, Job] = {}

    # Starting from someone else's work

    def find_start(self, sequence: Sequence, limit: int) -> tuple[PageTable, int] | None:
        """The longest computed prefix, of at most `limit` tokens, as a table and a length.

        Returns None if a running job is about to compute more of it, which is worth the wait.
        """
        if (table := self._indexed_prefix(sequence, limit)) is None:
            return None
        length = table.capacity
        for snapshot in sequence.job.bases or ():
            if (shared := self._usable_length(snapshot, sequence, limit)) > length:
                table, length = prefix_of(snapshot.table, shared), shared
        return table, length

    def _indexed_prefix(self, sequence: Sequence, limit: int) -> PageTable | None:
        job, table = sequence.job, PageTable()
        for page_number in range(self._indexable_pages(job, limit)):
            key = self._key(sequence, page_number)
            if (page := self.device.find(key)) is None:
                author = self._promised.get(key)
                if author is not None and author.state is State.RUNNING:
                    return None
                break
            table.pages.append(page)
        return table

    def adopt(self, sequence: Sequence, table: PageTable, length: int) -> None:
        self.device.share(table.pages)
        sequence.table = table
        sequence.computed = sequence.settled = length
        sequence.indexed = 0

    def promise(self, sequence: Sequence) -> None:
        """Announce the prompt pages that the sequence is about to compute."""
        job = sequence.job
        first = sequence.computed // PAGE_SIZE
        for page_number in range(first, self._indexable_pages(job, len(job.prompt) - 1)):
            self._promised[self._key(sequence, page_number)] = job

    def fork(self, job: Job) -> None:
        """Give every choice the pages that the first has computed."""
        leader, *others = job.sequences
        for sequence in others:
            self.adopt(sequence, prefix_of(leader.table, leader.computed), leader.computed)
            sequence.indexed = leader.indexed
        job.forked = True

    # Growing and shrinking

    def has_room(self, job: Job, pages: int) -> bool:
        """Whether a job that needs this many more pages could be seated."""
        return pages <= self.device.available

    def seat(self, job: Job) -> None:
        """Put on the device what a job needs there in order to run."""
        if job.on_host:
            self._move_to_device(job)

    def complete(self, plan: Plan) -> None:
        """Add the cache's own work to a plan."""
        plan.copies, self.copies = self.copies, []

    def rewind(self, sequence: Sequence, rejected: int) -> None:
        """Take back what a tick computed for drafts, as far as it is of no use."""
        sequence.computed -= rejected

    def shortfall(self, sequence: Sequence, end: int) -> int:
        """How many new pages the sequence needs in order to compute up to `end`."""
        missing = end - sequence.table.capacity
        return (pages_for(missing) if missing > 0 else 0) + self._must_copy(sequence)

    def can_grow(self, sequence: Sequence, end: int) -> bool:
        return self.shortfall(sequence, end) <= self.device.available

    def grow(self, sequence: Sequence, end: int) -> None:
        table = sequence.table
        if self._must_copy(sequence):
            slot = sequence.computed // PAGE_SIZE - table.skipped
            shared, table.pages[slot] = table.pages[slot], self.device.allocate()
            self.copies.append((shared, table.pages[slot]))
            self.device.release([shared])
        while table.capacity < end:
            table.pages.append(self.device.allocate())

    def slide(self, sequence: Sequence, window: SinkWindow) -> None:
        """Drop the pages that the sequence's next token can no longer see."""
        table, sink_pages = sequence.table, pages_for(window.sinks)
        count = _skippable_pages(window, sequence.computed) - table.skipped
        if count > 0:
            self.device.release(table.pages[sink_pages : sink_pages + count])
            del table.pages[sink_pages : sink_pages + count]
            table.skipped += count

    def publish(self, sequence: Sequence) -> None:
        """Put the sequence's newly settled full pages into the prefix index."""
        if sequence.settled < (sequence.indexed + 1) * PAGE_SIZE:
            return
        if sequence.table.skipped or sequence.job.on_host:
            return
        for page_number in range(
            sequence.indexed, self._indexable_pages(sequence.job, sequence.settled)
        ):
            key = self._key(sequence, page_number)
            self.device.index(key, sequence.table.pages[page_number])
            self._promised.pop(key, None)
            sequence.indexed = page_number + 1

    def release(self, sequence: Sequence) -> None:
        job = sequence.job
        (self.host if job.on_host else self.device).release(sequence.table.pages)
        for key in sequence.keys[sequence.indexed :]:
            if self._promised.get(key) is job:
                del self._promised[key]
        sequence.table = PageTable()
        sequence.computed = sequence.settled = sequence.indexed = 0

    # Host memory

    def move_to_host(self, job: Job) -> bool:
        """Move a job's computed pages out of the device, if host memory has room for them."""
        tables = [prefix_of(sequence.table, sequence.computed) for sequence in job.sequences]
        if not 0 < len({page for table in tables for page in table.pages}) <= self.host.available:
            return False
        self._move(job, tables, self.device, self.host)
        job.on_host = True
        return True

    def _move_to_device(self, job: Job) -> None:
        self._move(job, [sequence.table for sequence in job.sequences], self.host, self.device)
        job.on_host = False

    def _move(self, job: Job, tables: list[PageTable], source: PagePool, target: PagePool) -> None:
        distinct = dict.fromkeys(page for table in tables for page in table.pages)
        moved = {page: target.allocate() for page in distinct}
        self.copies.extend(moved.items())
        for sequence, table in zip(job.sequences, tables, strict=True):
            source.release(sequence.table.pages)
            sequence.table = PageTable(array("i", (moved[p] for p in table.pages)), table.skipped)
            target.share(sequence.table.pages)
        target.release(moved.values())

    # Snapshots

    def keep(self, sequence: Sequence) -> None:
        """Add what the sequence has settled to its job's snapshots."""
        if sequence.settled and not sequence.job.on_host:
            self._keep(sequence, sequence.settled)

    def _keep(self, sequence: Sequence, length: int, slot: int | None = None) -> None:
        job, table = sequence.job, prefix_of(sequence.table, length)
        snapshot = Snapshot(sequence.tokens[:length], table, job.namespace, job.window, slot)
        job.kept.append(self.hold(snapshot))

    def duplicate(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        return [
            self.hold(attrs.evolve(s, table=prefix_of(s.table, len(s.tokens))))
            for s in snapshots
            if s in self.snapshots
        ]

    def forget(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            if snapshot in self.snapshots:
                self._let_go(snapshot)

    def _let_go(self, snapshot: Snapshot) -> None:
        del self.snapshots[snapshot]
        self.device.release(snapshot.table.pages)

    def hold(self, snapshot: Snapshot) -> Snapshot:
        self.device.share(snapshot.table.pages)
        self.snapshots[snapshot] = None
        return snapshot

    def _usable_length(self, snapshot: Snapshot, sequence: Sequence, limit: int) -> int:
        job = sequence.job
        alike = (snapshot.namespace, snapshot.window) == (job.namespace, job.window)
        if not alike or snapshot not in self.snapshots:
            return 0
        pairs = enumerate(zip(snapshot.tokens, sequence.tokens[:limit], strict=False))
        shared = next((i for i, (a, b) in pairs if a != b), min(len(snapshot.tokens), limit))
        if job.window and snapshot.table.skipped > _skippable_pages(job.window, shared):
            return 0
        return shared

    # Helpers

    def _must_copy(self, sequence: Sequence) -> bool:
        page_number, offset = divmod(sequence.computed, PAGE_SIZE)
        table = sequence.table
        return offset > 0 and not self.device.is_writable(table.pages[page_number - table.skipped])

    def _indexable_pages(self, job: Job, length: int) -> int:
        if not self._prefix_cache:
            return 0
        # Past its budget a window computes other values than the same tokens give without one.
        return (min(length, job.window.budget) if job.window else length) // PAGE_SIZE

    def _key(self, sequence: Sequence, page_number: int) -> bytes:
        """A digest of the job's namespace and of all tokens up to the end of a page."""
        keys = sequence.keys
        while len(keys) <= page_number:
            parent = keys[-1] if keys else blake2b(sequence.job.namespace).digest()
            start = len(keys) * PAGE_SIZE
            tokens = array("i", sequence.tokens[start : start + PAGE_SIZE])
            keys.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return keys[page_number]


def prefix_of(table: PageTable, length: int) -> PageTable:
    return PageTable(table.pages[: pages_for(length) - table.skipped], table.skipped)


def _skippable_pages(window: SinkWindow, position: int) -> int:
    """The whole pages that lie between the sinks and the window of the token at `position`."""
    return max(0, window.evicted(position + 1).stop // PAGE_SIZE - pages_for(window.sinks))
