"""Guesses at a sequence's next tokens. A wrong guess costs a row, and never changes the output."""

from array import array
from typing import Protocol

import attrs

from callboard_runtime.scheduling.jobs import Sequence

MAX_DRAFTS = 15
_TOKEN_BYTES = array("i").itemsize
_LOOKBACK_BYTES = 16_384 * _TOKEN_BYTES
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
    tokens: bytearray = attrs.Factory(bytearray)
    length: int = 0
    doubt: float = 2.0
    """A match of `m` tokens is expected to go on with probability `m / (m + doubt)`."""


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
        shortest = max(2, int(history.doubt * needed / (1 - needed)) + 1)
        matched, source = _find_match(history.tokens, shortest)
        if not matched:
            return []
        source += history.length - len(history.tokens) // _TOKEN_BYTES
        count, chance = 0, 1.0
        while count < limit + skip:
            chance *= (matched + count) / (matched + count + history.doubt)
            if chance < needed:
                break
            count += 1
        # A match close behind is a repeat, and goes on by repeating.
        period = history.length - source
        return [sequence.tokens[source + i % period] for i in range(skip, count)]

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        history = self._histories[sequence]
        doubt = history.doubt * 0.85**accepted * (1.25 if accepted < drafted else 1)
        history.doubt = min(max(doubt, 0.5), 12.0)

    def forget(self, sequence: Sequence) -> None:
        self._histories.pop(sequence, None)

    def _update(self, sequence: Sequence) -> _History:
        history = self._histories.get(sequence)
        if history is None:
            history = self._histories[sequence] = _History()
        history.tokens += array("i", sequence.tokens[history.length :])
        history.length = len(sequence.tokens)
        del history.tokens[:-_LOOKBACK_BYTES]
        return history


def _find_match(tokens: bytearray, shortest: int) -> tuple[int, int]:
    """The length of a long earlier copy of the ending, and the index of the token after it."""
    best, length = (0, 0), shortest
    while length <= _LONGEST_MATCH:
        ending = tokens[-length * _TOKEN_BYTES :]
        offset = tokens.rfind(ending, 0, len(tokens) - _TOKEN_BYTES)
        if offset < 0:
            break
        best = length, offset // _TOKEN_BYTES + length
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
        needed = _break_even(batch, self._free_rows) + self._relative_cost
        acceptance = self._acceptance.get(sequence, 0.8)
        count = sum(acceptance**depth >= needed for depth in range(1, limit + 1))
        # Hope creeps back while nothing is drafted, or a bad stretch would end drafting for good.
        self._acceptance[sequence] = acceptance if count else min(0.9, acceptance + 0.01)
        return [0] * count

    def observe(self, sequence: Sequence, drafted: int, accepted: int) -> None:
        trials = min(drafted, accepted + 1)
        weight = 1 - 0.9**trials
        self._acceptance[sequence] += weight * (accepted / trials - self._acceptance[sequence])

    def forget(self, sequence: Sequence) -> None:
        self._acceptance.pop(sequence, None)
