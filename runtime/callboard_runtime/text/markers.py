"""Finds strings in text that arrives in pieces, and holds back what may turn out to begin one."""

import bisect
from collections.abc import Iterable

WHITESPACE = " \t\r\n"


class Scanner:
    def __init__(self, markers: Iterable[str], *, trim: bool = False) -> None:
        """With `trim`, whitespace right before a marker counts as part of it."""
        self._markers = sorted(markers)
        self._longest = max(map(len, self._markers))
        self._trim = trim
        self._held = ""

    def feed(self, text: str, *, armed: bool = True) -> tuple[str, str | None, str]:
        """Return the text that is clear, the marker that follows it if any, and what follows that.

        Markers that are completed while the scanner is not `armed` pass as text.
        """
        held, self._held = self._held, ""
        text = held + text
        if armed:
            starts = ((text.find(m, max(0, len(held) - len(m) + 1)), m) for m in self._markers)
            if found := min((pair for pair in starts if pair[0] >= 0), default=None):
                start, marker = found
                return self._trimmed(text[:start]), marker, text[start + len(marker) :]
        candidates = range(max(0, len(text) - self._longest + 1), len(text))
        start = next((i for i in candidates if self._begins_marker(text[i:])), len(text))
        clear = self._trimmed(text[:start])
        self._held = text[len(clear) :]
        return clear, None, ""

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _trimmed(self, text: str) -> str:
        return text.rstrip(WHITESPACE) if self._trim else text

    def _begins_marker(self, text: str) -> bool:
        index = bisect.bisect_right(self._markers, text)
        return index < len(self._markers) and self._markers[index].startswith(text)
