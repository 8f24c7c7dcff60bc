"""The threads that replay tapes. They park when there is nothing to do."""

import os
import threading

import numpy as np
import psutil

from callboard_runtime.backends.cpu.kernels import work_queue
from callboard_runtime.backends.cpu.kernels.native import dtype_of
from callboard_runtime.backends.cpu.kernels.work_queue import SPACING, Task, WorkQueue
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory, round_up


def default_threads() -> int:
    """One for each physical core that the process may use, or as OMP_NUM_THREADS says."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    wanted = int(asked) if asked.isdecimal() else 0
    return min(wanted or psutil.cpu_count(logical=False) or allowed or 1, allowed or 1)


class ThreadPool:
    """Helpers start on whatever is published. The owner's thread joins them in `finish`."""

    def __init__(self, threads: int, task_capacity: int, scratch_floats: int) -> None:
        arena, stride = Arena(), round_up(work_queue.SHARE_FLOATS + scratch_floats, 2 * SPACING)
        self._counters = arena.zeros(work_queue.COUNTERS, np.int64)
        tasks = arena.zeros(task_capacity, dtype_of(Task))
        claims = arena.zeros(threads * work_queue.MAX_ITEMS_PER_THREAD * SPACING, np.int64)
        scratch = arena.zeros(threads * stride, np.float32)
        queue = WorkQueue(
            threads=threads,
            tasks=address(tasks),
            task_capacity=task_capacity,
            counters=address(self._counters),
            claims=address(claims),
            scratch=address(scratch),
            scratch_stride=stride,
        )
        self._memory = [in_memory([queue]), tasks, claims, scratch]
        self._address = address(self._memory[0])
        self._wake_ups: list[threading.Event] = []
        self._helpers: list[threading.Thread] = []

        # Nothing is published or due yet: these calls compile the kernels, or load them.
        self.finish(self.publish(np.empty(0), 0, 0, 0))
        for thread in range(1, threads):
            wake_up = threading.Event()
            helper = threading.Thread(
                target=self._help, args=(thread, wake_up), name="callboard-kernels", daemon=True
            )
            helper.start()
            self._wake_ups.append(wake_up)
            self._helpers.append(helper)

    def publish(self, ops: Array, tick: int, first_output: int, outputs: int) -> int:
        """Queue ops for a tick, and return a mark that `finish` can wait for."""
        mark = work_queue.publish(
            self._address, address(ops), len(ops), tick, first_output, outputs
        )
        for wake_up in self._wake_ups:
            if not wake_up.is_set():
                wake_up.set()
        return mark

    def finish(self, mark: int) -> None:
        work_queue.work(self._address, 0, mark)

    def close(self) -> None:
        self._counters[work_queue.STOPPING] = 1
        for wake_up in self._wake_ups:
            wake_up.set()
        for helper in self._helpers:
            helper.join()

    def _help(self, thread: int, wake_up: threading.Event) -> None:
        while not self._counters[work_queue.STOPPING]:
            wake_up.wait()
            wake_up.clear()
            work_queue.work(self._address, thread, work_queue.FOREVER)
