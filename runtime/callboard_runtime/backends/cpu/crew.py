"""The threads that replay tapes. They park when there is nothing to do."""

import threading

import numpy as np

from callboard_runtime.backends.cpu.kernels import replay
from callboard_runtime.backends.cpu.kernels.records import BOARD, STEP
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up
from callboard_runtime.backends.cpu.weights import Precision


class Crew:
    """Helpers start on whatever is published. The owner's thread joins them in `finish`."""

    def __init__(
        self, threads: int, precision: Precision, step_capacity: int, scratch_floats: int
    ) -> None:
        arena, scratch_stride = Arena(), round_up(scratch_floats, 32)
        self._counters = arena.zeros(replay.COUNTERS, np.int64)
        self._memory = [
            arena.zeros(step_capacity, STEP),
            arena.zeros(threads * replay.MAX_ITEMS_PER_THREAD * replay.SPACING, np.int64),
            arena.zeros(threads * scratch_stride, np.float32),
        ]
        steps, claims, scratch = map(address, self._memory)
        fields = (threads, steps, step_capacity, address(self._counters), claims, scratch)
        self._board = np.array([(*fields, scratch_stride)], BOARD)
        self._address = address(self._board)
        self._types = precision.stored, precision.operand
        self._alarms: list[threading.Event] = []
        self._helpers: list[threading.Thread] = []

        # Nothing is published or due yet: these calls compile the kernels, or load them.
        self.finish(self.publish(np.empty(0), 0, 0, 0))
        for thread in range(1, threads):
            alarm = threading.Event()
            helper = threading.Thread(
                target=self._help, args=(thread, alarm), name="callboard-kernels", daemon=True
            )
            helper.start()
            self._alarms.append(alarm)
            self._helpers.append(helper)

    def publish(self, ops: Array, tick: int, first_output: int, outputs: int) -> int:
        """Queue ops for a tick, and return a mark that `finish` can wait for."""
        mark = replay.publish(self._address, address(ops), len(ops), tick, first_output, outputs)
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        return mark

    def finish(self, mark: int) -> None:
        replay.work(self._address, 0, mark, *self._types)

    def close(self) -> None:
        self._counters[replay.STOPPING] = 1
        for alarm in self._alarms:
            alarm.set()
        for helper in self._helpers:
            helper.join()

    def _help(self, thread: int, alarm: threading.Event) -> None:
        while not self._counters[replay.STOPPING]:
            alarm.wait()
            alarm.clear()
            replay.work(self._address, thread, replay.FOREVER, *self._types)
