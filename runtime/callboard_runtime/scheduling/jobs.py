"""The scheduler's view of a request: a job, with one sequence for each choice.

    WAITING ──admit──▶ RUNNING ──last choice ends, failure──▶ DONE
       ▲ ▲──retract─────┘ │
       └──resume── HELD ◀─┴─hold (from WAITING too)          withdraw: any state ──▶ DONE

Only RUNNING takes a slot. WAITING and HELD jobs may still own pages, until someone needs them.
"""

from __future__ import annotations

import enum
from array import array

import attrs

from callboard_runtime.scheduling.plan import PAGE_SIZE, Lora, Sampling, pages_for
from callboard_runtime.scheduling.steering import Guide
from callboard_runtime.scheduling.window import SinkWindow


class State(enum.Enum):
    WAITING = enum.auto()
    RUNNING = enum.auto()
    HELD = enum.auto()
    DONE = enum.auto()


@attrs.define(eq=False)
class PageTable:
    """The pages of one run of tokens, in order, less those that a window has dropped."""

    pages: array[int] = attrs.Factory(lambda: array("i"))
    skipped: int = 0

    @property
    def capacity(self) -> int:
        """The first position that has no page."""
        return (len(self.pages) + self.skipped) * PAGE_SIZE


@attrs.define(eq=False)
class Snapshot:
    """Computed tokens whose pages outlive their job, for a later job to start from."""

    tokens: list[int]
    table: PageTable
    namespace: bytes
    window: SinkWindow | None
    slot: int | None = None
    """Holds the recurrent state after exactly these tokens, if the model has one."""


@attrs.define(eq=False)
class Memory:
    """Where a sequence's recurrent state is, if the model has one."""

    slot: int | None = None
    length: int = 0
    """How many tokens the slot will have taken in once the ticks in flight are done."""
    origin: int | None = None
    """The checkpoint to start from, while the sequence has no slot."""
    checkpoints: dict[int, int | None] = attrs.Factory(dict)
    """The positions at which the state is to be saved, each with its slot once it is planned."""


@attrs.define(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    priority: int = 0
    namespace: bytes = b""
    """Everything besides tokens that two jobs must have in common to share a page."""
    window: SinkWindow | None = None
    score_from: int | None = None
    """The next position whose logits are to score the prompt token after it."""
    may_draft: bool = False
    bases: list[Snapshot] | None = None
    """Snapshots to start from. With a list here, even an empty one, the job fills `kept`."""
    lora: Lora | None = None

    sequences: list[Sequence] = attrs.field(init=False, factory=list)
    """The choices that have not ended, in index order."""
    kept: list[Snapshot] = attrs.field(init=False, factory=list)
    state: State = attrs.field(init=False, default=State.WAITING)
    serial: int = attrs.field(init=False, default=-1)
    queue_rank: int = attrs.field(init=False, default=0)
    in_flight: int = attrs.field(init=False, default=0)
    """Segments that are planned and not yet accepted."""
    last_planned: int = attrs.field(init=False, default=-1)
    started: bool = attrs.field(init=False, default=False)
    forked: bool = attrs.field(init=False, default=False)
    """Whether every choice has its share of the prompt's pages."""
    decoding: bool = attrs.field(init=False, default=False)
    retracted: bool = attrs.field(init=False, default=False)
    on_host: bool = attrs.field(init=False, default=False)
    poisoned: bool = attrs.field(init=False, default=False)
    """Whether a chunk of the prompt came out non-finite."""
    cached_tokens: int = attrs.field(init=False, default=0)

    def add_choice(self, sampling: Sampling, guide: Guide | None = None) -> None:
        self.sequences.append(Sequence(self, len(self.sequences), sampling, guide))

    @property
    def seniority(self) -> tuple[int, int]:
        """Sorts the job that has the best claim on pages first."""
        return -self.priority, self.serial

    @property
    def owns_device_pages(self) -> bool:
        owners = (each.table.pages or each.memory.slot is not None for each in self.sequences)
        return not self.on_host and any(owners)

    def pages_at(self, length: int) -> int:
        """The pages that one choice needs to get as far as `length` tokens."""
        if self.window is None:
            return pages_for(length)
        # The sinks and both ends of the window may each lie in a part of a page.
        return min(pages_for(length), pages_for(self.window.budget) + 2)

    def pages_to_reach(self, lengths: list[int]) -> int:
        """The most pages that choices of these lengths need between them."""
        shared = 0 if self.window else (len(self.prompt) - 1) // PAGE_SIZE
        return shared + sum(self.pages_at(length) - shared for length in lengths)


@attrs.define(eq=False)
class Sequence:
    """One choice. Ticks close the gap between the tokens it knows and those it has computed."""

    job: Job = attrs.field(repr=False)
    index: int
    sampling: Sampling
    guide: Guide | None

    tokens: list[int] = attrs.field(init=False)
    """The prompt, then every accepted token."""
    table: PageTable = attrs.field(init=False, factory=PageTable)
    memory: Memory = attrs.field(init=False, factory=Memory)
    computed: int = attrs.field(init=False, default=0)
    """How many tokens will have been computed once the ticks in flight are done."""
    settled: int = attrs.field(init=False, default=0)
    """How many of those are known to have come out finite."""
    pending: int = attrs.field(init=False, default=0)
    """Draws in flight."""
    pending_output: int = attrs.field(init=False, default=0)
    """The output that the newest of them comes from."""
    keys: list[bytes] = attrs.field(init=False, factory=list)
    indexed: int = attrs.field(init=False, default=0)
    """How many leading pages the prefix index has been offered."""
    ended: bool = attrs.field(init=False, default=False)

    def __attrs_post_init__(self) -> None:
        self.tokens = self.job.prompt.copy()
