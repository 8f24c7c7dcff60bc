"""Keeps a busy event loop from starving our threads of the GIL.

CPython takes the GIL away from a thread only after it has held it for 5 ms on end. A loop that
always has work lets go of it at every poll, for less time than another thread needs to wake up. So
it is never asked to yield, and the other thread can wait for seconds.
"""

import time

_IDLE_PERIOD = 0.02
_BUSY_PERIOD = 0.0005
_BUSY_SHARE = 0.4
_NAP = 0.00002
"""Long enough, with the timer's slack, for a waiting thread to wake."""
_NAPS = 3


class Courtesy:
    """While it waits for a thread, a task calls `give_way` every `period` seconds."""

    def __init__(self) -> None:
        self.period = _IDLE_PERIOD
        self._since = time.monotonic(), time.thread_time()

    def give_way(self) -> None:
        now = time.monotonic(), time.thread_time()
        elapsed, worked = now[0] - self._since[0], now[1] - self._since[1]
        if elapsed >= _IDLE_PERIOD:
            self._since = now
            self.period = _BUSY_PERIOD if worked > _BUSY_SHARE * elapsed else _IDLE_PERIOD
        if self.period == _BUSY_PERIOD:
            # A nap lets the other thread take the GIL once, and a tick needs it several times.
            for _ in range(_NAPS):
                time.sleep(_NAP)
