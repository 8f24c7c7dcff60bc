"""The loop that threads share a tick's steps in.

Python publishes steps into a ring. Each is cut into items, which any thread may claim, and the next
step begins when all are done. Nobody waits for a thread that holds no item: one that arrives late,
or not at all, costs only its own share of the speed.
"""

import numpy as np

from callboard_runtime.backends.cpu.kernels import native
from callboard_runtime.backends.cpu.kernels.attention import attend
from callboard_runtime.backends.cpu.kernels.blocks import quantize_row
from callboard_runtime.backends.cpu.kernels.commit import COMMITS_AT_ONCE, commit_pages
from callboard_runtime.backends.cpu.kernels.keys import (
    compute_angles,
    store_keys,
)
from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    atomic_add,
    atomic_load,
    atomic_max,
    atomic_store,
    entry_point,
    inlined,
    kernel,
    pointer,
)
from callboard_runtime.backends.cpu.kernels.on_demand import call_at
from callboard_runtime.backends.cpu.kernels.products import multiply, tiles_for
from callboard_runtime.backends.cpu.kernels.records import BLOCK, BOARD, OP, STEP, TICK, Kind
from callboard_runtime.backends.cpu.kernels.rows import add_norm, copy_pages, embed, keep_output
from callboard_runtime.backends.cpu.kernels.sampler import sample
from callboard_runtime.backends.cpu.kernels.tiles import PANEL

SPACING = 16
"""Counters lie this many int64s apart, so that no two share a cache line."""
CURRENT, PUBLISHED, ITEMS_DONE, ITEMS_PUBLISHED, STOPPING = range(0, 5 * SPACING, SPACING)
COUNTERS = 5 * SPACING
MAX_ITEMS_PER_THREAD = 8
FOREVER = 2**62

_ITEM_WORK = 2**26
"""About the multiply-adds in an item. Larger ones balance worse, and smaller ones stream worse."""
_SPINS, _YIELDS = 100, 2000


@inlined
def _units(op: Record, tick: Record, count: int) -> int:
    """How many pieces of work a step has that can be done apart."""
    if op.kind == Kind.COPY_PAGES:
        return int(op.page_stride if tick.copy_count else 0)
    if op.kind == Kind.COMMIT_PAGES:
        return COMMITS_AT_ONCE
    if op.kind == Kind.COPY_STATES:
        return int(op.page_stride if tick.state_copy_count else 0)
    if op.kind == Kind.ADAPT:
        return int(op.parts * (tick.output_group_count if op.on_outputs else tick.group_count))
    if op.kind == Kind.RECUR:
        return int(op.heads * tick.run_count)
    if op.kind == Kind.ANGLES or op.kind == Kind.STORE_KEYS:
        return int(tick.block_count)
    if op.kind == Kind.ATTEND:
        return int(tick.block_count * op.kv_heads)
    if op.kind == Kind.LINEAR or op.kind == Kind.GATED_LINEAR:
        return int(op.width // PANEL * tiles_for(count))
    return count


@inlined
def _items(op: Record, tick: Record, count: int, threads: int) -> int:
    per_thread = 1
    if op.kind == Kind.ATTEND or op.kind == Kind.SAMPLE or op.kind == Kind.RECUR:
        # Their units differ widely in cost.
        per_thread = MAX_ITEMS_PER_THREAD
    elif op.kind == Kind.LINEAR or op.kind == Kind.GATED_LINEAR:
        work = op.width * op.depth * (count + 8) // threads
        per_thread = min(1 + work // _ITEM_WORK, MAX_ITEMS_PER_THREAD)
    return min(_units(op, tick, count), threads * per_thread)


@inlined
def _run(
    step: Record, item: int, threads: int, scratch: Pointer, stored: Element, operand: Element
) -> None:
    op, tick = pointer(step.op, OP)[0], pointer(step.tick, TICK)[0]
    if op.kind == Kind.LINEAR or op.kind == Kind.GATED_LINEAR:
        multiply(op, step, item, threads, scratch, stored, operand)
        return
    units = _units(op, tick, step.count)
    first, end = units * item // step.items, units * (item + 1) // step.items
    if op.kind == Kind.COPY_PAGES:
        copy_pages(op, tick.copies, tick.copy_count, first, end)
        return
    if op.kind == Kind.COPY_STATES:
        copy_pages(op, tick.state_copies, tick.state_copy_count, first, end)
        return
    for unit in range(first, end):
        if op.kind == Kind.ADD_NORM:
            add_norm(op, unit, operand)
        elif op.kind == Kind.QUANTIZE:
            quantize_row(op, step.first + unit, operand)
        elif op.kind == Kind.STORE_KEYS:
            store_keys(op, tick, unit, scratch, stored, operand)
        elif op.kind == Kind.ATTEND:
            attend(op, tick, unit, scratch, stored, operand)
        elif op.function:
            call_at(op.function, step.op, step.tick, unit, native.address_of(scratch), operand)
        elif op.kind == Kind.COMMIT_PAGES:
            commit_pages(op, tick, unit)
        elif op.kind == Kind.EMBED:
            embed(op, tick, unit, scratch, stored)
        elif op.kind == Kind.ANGLES:
            compute_angles(op, pointer(tick.blocks, BLOCK)[unit])
        elif op.kind == Kind.KEEP_OUTPUTS:
            keep_output(op, tick, unit)
        else:
            sample(op, tick, step.first, unit, scratch)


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


@entry_point(release_gil=False)
def publish(
    board_address: int, ops: int, op_count: int, tick_address: int, first: int, outputs: int
) -> int:
    """Queue ops for a tick's rows, or for some of its outputs. Return the step after them."""
    board, tick = pointer(board_address, BOARD)[0], pointer(tick_address, TICK)[0]
    counters = pointer(board.counters, np.int64)
    number = counters[PUBLISHED]
    for index in range(op_count):
        op = pointer(ops, OP)[index]
        count = outputs if op.on_outputs else tick.rows
        items = _items(op, tick, count, board.threads)
        if items:
            counters[ITEMS_PUBLISHED] += items
            step = pointer(board.steps, STEP)[number % board.step_capacity]
            step.op, step.tick = native.address_of(pointer(ops, OP) + index), tick_address
            step.first, step.count = first, count
            step.items, step.items_done = items, counters[ITEMS_PUBLISHED]
            number += 1
    atomic_store(counters + PUBLISHED, number)
    return int(number)


@entry_point(release_gil=True)
def work(board_address: int, thread: int, until: int, stored: Element, operand: Element) -> None:
    """Help until step `until` is reached, or no step has come for about a millisecond."""
    board = pointer(board_address, BOARD)[0]
    counters, claims = pointer(board.counters, np.int64), pointer(board.claims, np.int64)
    current, stopping = counters + CURRENT, counters + STOPPING
    scratch = pointer(board.scratch, np.float32) + thread * board.scratch_stride
    if thread == 0 and board.threads > 1:
        # The event loop may be queued on this core. If it had to take the core in the middle of
        # an item, every other thread would wait for that item.
        native.yield_core()
    while not atomic_load(stopping):
        number = atomic_load(current)
        if number >= until or not _wait_while(counters + PUBLISHED, number, stopping, False):
            return
        step = pointer(board.steps, STEP)[number % board.step_capacity]
        items, items_done, done = step.items, step.items_done, 0
        # This thread may have slept since it looked, while the ring moved on.
        if atomic_add(current, 0) != number:
            continue
        for turn in range(items):
            # Each thread starts at its own share, whose weights it has been prefetching.
            item = (items * thread // board.threads + turn) % items
            claim = claims + item * SPACING
            if atomic_load(claim) <= number and atomic_max(claim, number + 1) <= number:
                _run(step, item, board.threads, scratch, stored, operand)
                done += 1
        if done and atomic_add(counters + ITEMS_DONE, done) == items_done:
            atomic_store(current, number + 1)
        else:
            _wait_while(current, number, stopping, True)
