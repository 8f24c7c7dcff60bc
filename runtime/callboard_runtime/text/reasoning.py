"""Tells a reply's reasoning block from its answer."""

import copy
import enum
from typing import Self

from callboard_runtime.text.markers import WHITESPACE, Scanner

OPEN, CLOSE = "<think>", "</think>"


class Phase(enum.Enum):
    UNDECIDED = enum.auto()
    """The model may still open a block."""
    REASONING = enum.auto()
    ANSWER = enum.auto()


class ReasoningSplitter:
    """Whitespace around the block's tags belongs to neither side."""

    def __init__(self, phase: Phase) -> None:
        self.phase = phase
        self._opening = ""
        self._closer = Scanner([CLOSE], trim=True)
        self._after_tag = phase is Phase.REASONING

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._closer = copy.copy(self._closer)
        return twin

    def feed(self, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer that this text makes certain."""
        reasoning = ""
        if self.phase is Phase.UNDECIDED:
            text, self._opening = self._opening + text, ""
            start = text.lstrip(WHITESPACE)
            if start.startswith(OPEN):
                self.phase, self._after_tag, text = Phase.REASONING, True, start[len(OPEN) :]
            elif OPEN.startswith(start):
                self._opening = text
                return "", ""
            else:
                self.phase = Phase.ANSWER
        if self.phase is Phase.REASONING:
            reasoning, closed, text = self._closer.feed(self._skip_space(text))
            if closed:
                self.phase, self._after_tag = Phase.ANSWER, True
        return reasoning, self._skip_space(text)

    def flush(self) -> tuple[str, str]:
        return self._closer.flush(), self._opening

    def _skip_space(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip(WHITESPACE)
            self._after_tag = not text
        return text
