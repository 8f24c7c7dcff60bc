"""What the scheduler asks of the engine for one tick, and what comes back.

A tick's *rows* are the tokens of its segments, laid end to end. Its *outputs* are the rows that
need logits, in the same order: the last `Segment.outputs` rows of each segment.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs

if TYPE_CHECKING:
    from array import array

    from callboard_runtime.scheduling.jobs import Sequence

PAGE_SIZE = 16
MAX_TOP_LOGPROBS = 32

Alternatives: TypeAlias = list[tuple[int, float]]
"""Token ids with their logprobs, likeliest first."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@attrs.frozen
class Lora:
    """A loaded adapter, at one scale."""

    serial: int
    """Tells it from every other adapter that the runtime has ever loaded."""
    scale: float
    weights: Any = attrs.field(eq=False, repr=False)
    """The back end's to know."""


@attrs.frozen
class StateUse:
    """What a segment does to its recurrent state, which at position 0 starts from zeros."""

    slot: int
    rows: int
    """How many rows the slot is to take in. Any after them are computed on a copy."""
    saves: list[tuple[int, int]] = attrs.Factory(list)
    """Up to two of (rows, slot): where else the state goes, after that many rows."""

    def words(self) -> list[int]:
        """Three pairs of rows and a slot, its own first. Those that are not needed are zeros."""
        pairs = [(self.rows, self.slot), *self.saves, (0, 0), (0, 0)]
        return [word for pair in pairs[:3] for word in pair]


@attrs.frozen
class Sampling:
    """How one sequence turns logits into a token. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    top_logprobs: int = 0


@attrs.define
class Segment:
    """Consecutive tokens of one sequence, to be computed in one tick."""

    sequence: Sequence
    start: int
    """The position of the first token."""
    tokens: list[int]
    """A negative entry `~i` stands for the token that output `i` of the previous tick draws."""
    pages: array[int]
    skipped: int
    """How many pages a window has dropped from `pages`, right after those that hold its sinks."""
    first_output: int
    targets: list[int]
    """One for each output that draws nothing: the token whose logprob it reports."""
    draws: int
    """How many outputs, after those, draw a token: 0 inside a prompt, else 1 plus the drafts."""
    lora: Lora | None = None
    state: StateUse | None = None

    @property
    def known(self) -> int:
        """How many of the tokens are not drafts."""
        return len(self.tokens) - max(0, self.draws - 1)

    @property
    def outputs(self) -> int:
        return len(self.targets) + self.draws

    @property
    def drafts(self) -> list[int]:
        return self.tokens[len(self.tokens) - self.draws + 1 :]

    def each_output(self) -> Iterator[tuple[int, int, int]]:
        """Each output's index in the tick, its row's position, and its target or else -1."""
        position = self.start + len(self.tokens) - self.outputs
        return zip(count(self.first_output), count(position), self.targets + [-1] * self.draws)

    def drawn(self, sampled: Sampled) -> list[int]:
        """The draws that count: each follows only drafts that the sampler would have drawn too."""
        first = self.first_output + len(self.targets)
        tokens = sampled.tokens[first : first + self.draws]
        if self.draws > 1:
            for index, draft in enumerate(self.drafts):
                if tokens[index] != draft:
                    return tokens[: index + 1]
        return tokens


@attrs.define
class Plan:
    segments: list[Segment] = attrs.Factory(list)
    copies: list[tuple[int, int]] = attrs.Factory(list)
    """(source, destination) pages, copied in order before anything is computed.

    Ids past the device's own pages name pages of host memory.
    """
    rows: int = 0
    outputs: int = 0
    predictable: bool = True
    """Whether the next tick may be planned before this one's results are in."""
    state_copies: list[tuple[int, int]] = attrs.Factory(list)
    """Like `copies`, of slots."""

    @property
    def has_adapters(self) -> bool:
        return any(segment.lora for segment in self.segments)


@attrs.define
class Sampled:
    """A back end's results, one entry for each output."""

    tokens: list[int]
    logprobs: list[float]
    """NaN where the logits were not finite, or no token was allowed. The token is then 0."""
    alternatives: dict[int, Alternatives] = attrs.Factory(dict)


@attrs.define
class TickResult:
    sampled: Sampled
    completed: dict[Sequence, int] = attrs.Factory(dict)
    """Sequences whose grammar ended, and after how many of this tick's draws."""
    errors: dict[Sequence, Exception] = attrs.Factory(dict)
    """Sequences whose guide raised."""
