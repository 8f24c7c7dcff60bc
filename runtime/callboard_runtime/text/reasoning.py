"""Tells a reply's reasoning block from its answer."""

import copy
import enum
from typing import Self

from callboard_runtime.text.markers import MAX_GAP, Scanner, skip_gap

OPEN, CLOSE = "<think>", "</think>"


class Phase(enum.Enum):
    UNDECIDED = enum.auto()
    """The model may still open a block."""
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReasoningSplitter:
    """A gap of whitespace around the block's tags belongs to neither side."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._opening = ""
        self._closer = Scanner([CLOSE], trim=True)
        self._gap = MAX_GAP if phase is Phase.REASONING else 0

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._closer = copy.copy(self._closer)
        return twin

    @property
    def rest_of_closing(self) -> str:
        """The closing tag, less what the text so far has spelled of it."""
        return CLOSE[len(self._closer.held.lstrip()) :]

    def feed(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that this text makes certain."""
        reasoning = ""
        if self.phase is Phase.UNDECIDED:
            text, self._opening = self._opening + text, ""
            start, _ = skip_gap(text)
            if start.startswith(OPEN):
                self.phase, self._gap, text = Phase.REASONING, MAX_GAP, start[len(OPEN) :]
            elif OPEN.startswith(start):
                self._opening = text
                return "", ""
            else:
                self.phase = Phase.ANSWER
        if self.phase is Phase.REASONING:
            reasoning, closed, text = self._closer.feed(self._skip_gap(text))
            if closed:
                self.phase, self._gap = Phase.ANSWER, MAX_GAP
        return reasoning, self._skip_gap(text)

    def flush(self) -> tuple[str, str]:
        opening, self._opening = self._opening, ""
        return self._closer.flush(), opening

    def _skip_gap(self, text: str) -> str:
        text, self._gap = skip_gap(text, self._gap)
        return text
