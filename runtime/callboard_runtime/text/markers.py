"""Finds strings in text that arrives in pieces, and holds back what may turn out to begin one."""

import bisect
from collections.abc import Iterable

WHITESPACE = " \t\r\n"
MAX_GAP = 8
"""The most whitespace that belongs to a tag, or may stand between two JSON tokens."""
SPACE, GAP = (rf"[ \t\r\n]{{{least},{MAX_GAP}}}" for least in (1, 0))


def skip_gap(text: str, room: int = MAX_GAP) -> tuple[str, int]:
    """Drop up to `room` leading whitespace. Also return how much the next piece may still lose."""
    rest = text[:room].lstrip(WHITESPACE) + text[room:]
    return rest, 0 if rest else room - len(text)


class Scanner:
    def __init__(self, markers: Iterable[str], *, trim: bool = False) -> None:
        """With `trim`, a gap right before a marker counts as part of it."""
        self._markers = sorted(markers)
        self._longest = max(map(len, self._markers))
        self._trim = trim
        self.held = ""

    def feed(self, text: str, *, armed: bool = True) -> tuple[str, str | None, str]:
        """Return the text that is clear, the marker that follows it if any, and what follows that.

        Markers that are completed while the scanner is not `armed` pass as text.
        """
        held, self.held = self.held, ""
        text = held + text
        if armed:
            starts = {m: text.find(m, max(0, len(held) - len(m) + 1)) for m in self._markers}
            # The first to be completed wins, as it would if the text came a character at a time.
            if found := [(at + len(m), at, m) for m, at in starts.items() if at >= 0]:
                end, start, marker = min(found)
                return self._trimmed(text[:start]), marker, text[end:]
        candidates = range(max(0, len(text) - self._longest + 1), len(text))
        start = next((i for i in candidates if self._begins_marker(text[i:])), len(text))
        clear = self._trimmed(text[:start])
        self.held = text[len(clear) :]
        return clear, None, ""

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held

    def _trimmed(self, text: str) -> str:
        return text[:-MAX_GAP] + text[-MAX_GAP:].rstrip(WHITESPACE) if self._trim else text

    def _begins_marker(self, text: str) -> bool:
        index = bisect.bisect_right(self._markers, text)
        return index < len(self._markers) and self._markers[index].startswith(text)
