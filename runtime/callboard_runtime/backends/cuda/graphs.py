"""Keeps one graph for each kind of tape, made when that kind is first needed."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable

from callboard_runtime.backends.cuda.lane import Lane
from callboard_runtime.backends.cuda.tape import Tape

CAPTURE_ATTEMPTS = 3


class Graphs:
    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._replays: dict[Hashable, Callable[[], None]] = {}
        self._failures: Counter[Hashable] = Counter()

    def run(self, key: Hashable, record: Callable[[], Tape]) -> None:
        """Queue the tape that `record` gives, which must be the same for the same key."""
        if replay := self._replays.get(key):
            replay()
            return
        tape = record()
        # This does the tick's work, and loads the kernels, which a capture must not have to do.
        self._lane.run(tape)
        if replay := self._lane.capture(tape):
            self._replays[key] = replay
            return
        self._failures[key] += 1
        if self._failures[key] >= CAPTURE_ATTEMPTS:
            self._replays[key] = lambda: self._lane.run(tape)
            message = f"no CUDA graph could be captured for {key}, so such ticks will be slow"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def clear(self) -> None:
        """Wait for the device and forget every graph, as is due before a buffer moves."""
        self._replays.clear()
        self._lane.drop_captures()
