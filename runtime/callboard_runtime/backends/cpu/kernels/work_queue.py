"""The loop in which threads share a tick's work.

Python publishes tasks into a ring, one for each operation of a tape. A task is cut into items,
which any thread may claim, and the next task begins when all are done. Nobody waits for a thread
that holds no item: one that arrives late, or not at all, costs only its own share of the speed.
"""

import enum
from typing import Annotated, NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels import native
from callboard_runtime.backends.cpu.kernels.compiling import (
    call_operation,
    entry_point,
    inlined,
    kernel,
)
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    address_of,
    atomic_add,
    atomic_load,
    atomic_max,
    atomic_store,
    divide,
    pointer,
)
from callboard_runtime.backends.cpu.kernels.records import Share, Tick

SPACING = 16
"""Counters lie this many int64s apart, so that no two share a cache line, even one of 128 bytes."""
CURRENT, PUBLISHED, ITEMS_DONE, ITEMS_PUBLISHED, STOPPING = range(0, 5 * SPACING, SPACING)
COUNTERS = 5 * SPACING
MAX_ITEMS_PER_THREAD = 8
SHARE_FLOATS = 2 * SPACING
"""A thread's memory starts with the `Share` that it is working on."""
FOREVER = 2**62

_ITEM_WORK = 2**26
"""About the multiply-adds in an item. Larger ones balance worse, and smaller ones stream worse."""
_ROWS_PER_READ = 8
"""Reading a weight from memory takes about as long as multiplying so many rows with it."""
_SPINS, _YIELDS = 100, 2000


class Per(enum.IntEnum):
    """What in a tick an operation's work grows with."""

    TICK = enum.auto()
    ROW = enum.auto()
    QUERY_BLOCK = enum.auto()
    RUN = enum.auto()
    ADAPTER_GROUP = enum.auto()
    TICK_WITH_PAGE_COPIES = enum.auto()
    TICK_WITH_STATE_COPIES = enum.auto()


class Split(NamedTuple):
    """How an operation's work is cut up: it has `units` that can be done apart, `per` something."""

    per: Annotated[Per, "i8"] = Per.ROW
    units: int = 1
    items_per_thread: int = 1
    """More suit units that differ widely in cost."""
    weights: int = 0
    """Of a matmul, whose items grow in number with its work."""


class Op(NamedTuple):
    """One operation of a tape."""

    kernel: int
    record: int
    on_outputs: bool
    """Whether its rows are only those that need logits."""
    split: Split


class Task(NamedTuple):
    """An op that is due for some of a tick's rows."""

    op: int
    tick: int
    first_row: int
    rows: int
    units: int
    items: int
    items_done: int
    """What ITEMS_DONE will be once it is finished."""


class WorkQueue(NamedTuple):
    threads: int
    tasks: int
    task_capacity: int
    counters: int
    claims: int
    """For each item, one more than the number of the last task in which it was taken."""
    scratch: int
    scratch_stride: int


@inlined
def _count(op: Op, tick: Tick, rows: int) -> int:
    per = op.split.per
    if per == Per.ROW:
        return rows
    if per == Per.QUERY_BLOCK:
        return tick.blocks.length
    if per == Per.RUN:
        return tick.runs.length
    if per == Per.ADAPTER_GROUP:
        return tick.output_adapter_groups.length if op.on_outputs else tick.adapter_groups.length
    if per == Per.TICK_WITH_PAGE_COPIES:
        return min(tick.page_copies.length, 1)
    if per == Per.TICK_WITH_STATE_COPIES:
        return min(tick.state_copies.length, 1)
    return 1


@entry_point(release_gil=False)
def publish(
    queue_address: int, ops: int, op_count: int, tick_address: int, first: int, outputs: int
) -> int:
    """Queue ops for a tick's rows, or for some of its outputs. Return the task after them."""
    queue, tick = pointer(queue_address, WorkQueue)[0], pointer(tick_address, Tick)[0]
    counters = pointer(queue.counters, np.int64)
    number = counters[PUBLISHED]
    for index in range(op_count):
        op = pointer(ops, Op)[index]
        rows = outputs if op.on_outputs else tick.rows
        units = op.split.units * _count(op, tick, rows)
        work = op.split.weights * (rows + _ROWS_PER_READ)
        per_thread = op.split.items_per_thread + divide(work, queue.threads * _ITEM_WORK)
        items = min(units, queue.threads * min(per_thread, MAX_ITEMS_PER_THREAD))
        if items:
            counters[ITEMS_PUBLISHED] += items
            task = pointer(queue.tasks, Task)[number % queue.task_capacity]
            task.op, task.tick = address_of(pointer(ops, Op) + index), tick_address
            task.first_row, task.rows, task.units = first, rows, units
            task.items, task.items_done = items, counters[ITEMS_PUBLISHED]
            number += 1
    atomic_store(counters + PUBLISHED, number)
    return int(number)


@inlined
def _run(task: Task, item: int, threads: int, memory: Pointer) -> None:
    op, share = pointer(task.op, Op)[0], pointer(memory, Share)[0]
    share.first = divide(task.units * item, task.items)
    share.end = divide(task.units * (item + 1), task.items)
    share.item, share.items, share.threads = item, task.items, threads
    share.first_row, share.rows = task.first_row, task.rows
    call_operation(op.kernel, op.record, task.tick, memory, memory + SHARE_FLOATS)


@kernel
def _wait_while(counter: Pointer, value: int, stopping: Pointer, patient: bool) -> bool:
    """Wait for a counter to change, ever more politely. Return whether it did."""
    attempts = 0
    while atomic_load(counter) == value:
        attempts += 1
        if attempts < _SPINS:
            native.spin()
        elif atomic_load(stopping):
            return False
        elif attempts < _YIELDS:
            native.yield_core()
        elif patient:
            native.sleep(50)
        else:
            return False
    return True


@entry_point(release_gil=True)
def work(queue_address: int, thread: int, until: int) -> None:
    """Help until task `until` is reached, or no task has come for about a millisecond."""
    queue = pointer(queue_address, WorkQueue)[0]
    counters, claims = pointer(queue.counters, np.int64), pointer(queue.claims, np.int64)
    current, stopping = counters + CURRENT, counters + STOPPING
    memory = pointer(queue.scratch, np.float32) + thread * queue.scratch_stride
    if thread == 0 and queue.threads > 1:
        # The event loop may be queued on this core. If it had to take the core in the middle of
        # an item, every other thread would wait for that item.
        native.yield_core()
    while not atomic_load(stopping):
        number = atomic_load(current)
        if number >= until or not _wait_while(counters + PUBLISHED, number, stopping, False):
            return
        task = pointer(queue.tasks, Task)[number % queue.task_capacity]
        items, items_done, done = task.items, task.items_done, 0
        # This thread may have slept since it looked, while the ring moved on.
        if atomic_add(current, 0) != number:
            continue
        for attempt in range(items):
            # Each thread starts at its own share, whose weights it has been prefetching.
            item = (divide(items * thread, queue.threads) + attempt) % items
            claim = claims + item * SPACING
            if atomic_load(claim) <= number and atomic_max(claim, number + 1) <= number:
                _run(task, item, queue.threads, memory)
                done += 1
        if done and atomic_add(counters + ITEMS_DONE, done) == items_done:
            atomic_store(current, number + 1)
        else:
            _wait_while(current, number, stopping, True)
