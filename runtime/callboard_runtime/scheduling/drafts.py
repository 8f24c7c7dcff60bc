"""Guesses at a sequence's next tokens. A wrong guess costs a row, and never changes the output."""

import math
from typing import Protocol

import attrs

from callboard_runtime.scheduling.jobs import Sequence

MAX_DRAFTS = 23
_LOOKBACK = 16_384
_LONGEST_MATCH = 24
_STALL_COST = 0.06
"""A tick with drafts cannot overlap the next one. This is what that loses, in tokens."""


class Drafter(Protocol):
    needs_last_token: bool
    """Whether it can draft only once the previous tick's results are in."""

    def propose(self, sequence: Sequence, limit: int, batch: int) -> list[int]:
        """Up to `limit` tokens, as many as should pay in a tick of `batch` sequences."""

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None: ...

    def forget(self, sequence: Sequence) -> None: ...


def _break_even(batch: int, free_rows: int) -> float:
    """The chance of acceptance above which one more row is worth its time.

    A tick takes as long as `free_rows + rows` rows, since it reads the weights whatever its size.
    """
    return batch / (batch + free_rows) + _STALL_COST


@attrs.define
class _History:
    recent: str = ""
    """A character for each token, since `str.rfind` is the fastest search at hand."""
    length: int = 0
    doubt: float = 2.0
    """A match of `m` tokens is expected to go on at odds of `m - 0.5` to `doubt`."""

    def chance(self, matched: int) -> float:
        return (matched - 0.5) / (matched - 0.5 + self.doubt)

    def shortest_match(self, chance: float) -> int:
        return math.ceil(self.doubt * chance / (1 - chance) + 0.5)


class NgramDrafter:
    """Expects a sequence to go on as it did the last time that it ended the same way."""

    needs_last_token = False

    def __init__(self, free_rows: int) -> None:
        self._free_rows = free_rows
        self._histories: dict[Sequence, _History] = {}

    def propose(self, sequence: Sequence, limit: int, batch: int) -> list[int]:
        needed = _break_even(batch, self._free_rows)
        if needed > 0.9:
            return []
        history = self._update(sequence)
        # A draw in flight has to be guessed too, though it takes no row.
        skip = sequence.pending
        matched, period = _find_match(history.recent, history.shortest_match(needed))
        if not matched:
            return []
        count, chance = 0, 1.0
        while count < limit + skip:
            chance *= history.chance(matched + count)
            if chance < needed:
                break
            count += 1
        # A match close behind is a repeat, and goes on by repeating.
        source = history.length - period
        return [sequence.tokens[source + i % period] for i in range(skip, count)]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        history = self._histories[sequence]
        doubt = history.doubt * 0.85**accepted * (1.1 if accepted < drafted else 1)
        history.doubt = min(max(doubt, 1.0), 12.0)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def _update(self, sequence: Sequence) -> _History:
        history = self._histories.get(sequence)
        if history is None:
            history = self._histories[sequence] = _History()
        new = sequence.tokens[max(history.length, len(sequence.tokens) - _LOOKBACK) :]
        history.recent = (history.recent + "".join([chr(t & 0xFFFFF) for t in new]))[-_LOOKBACK:]
        history.length = len(sequence.tokens)
        return history


def _find_match(tokens: str, shortest: int) -> tuple[int, int]:
    """The length of a long earlier copy of the ending, and how far back it lies."""
    best, length = (0, 0), shortest
    while length <= _LONGEST_MATCH:
        offset = tokens.rfind(tokens[-length:], 0, -1)
        if offset < 0:
            break
        best = length, len(tokens) - length - offset
        length += (length + 1) // 2
    return best


class ModelDrafter:
    """Reserves rows for a draft model, which the engine runs to fill them in."""

    needs_last_token = True

    def __init__(self, free_rows: int, relative_cost: float) -> None:
        self._free_rows = free_rows
        self._relative_cost = relative_cost
        self._acceptance: dict[Sequence, float] = {}

    def propose(self, sequence: Sequence, limit: int, batch: int) -> list[int]:
        needed = _break_even(batch, self._free_rows)
        acceptance = self._acceptance.get(sequence, 0.8)
        # The first draft needs no pass of its own: the draft model has to keep up in any case.
        count = sum(
            acceptance**depth >= needed + (depth > 1) * self._relative_cost
            for depth in range(1, limit + 1)
        )
        # Hope creeps back while nothing is drafted, or a bad stretch would end drafting for good.
        self._acceptance[sequence] = acceptance if count else min(0.9, acceptance + 0.01)
        return [0] * count

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        trials = min(drafted, accepted + 1)
        weight = 1 - 0.9**trials
        self._acceptance[sequence] += weight * (accepted / trials - self._acceptance[sequence])

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence, None)
