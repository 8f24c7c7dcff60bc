"""Rotary positions, and writing a tick's keys and values into their pages.

For each layer and KV head, a page holds keys as [step of head_dim][slot] and then values as
[step of slot][dimension], so that both are right-hand sides for `tiles`.
"""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    prefetch_to_write,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.records import BLOCK
from callboard_runtime.backends.cpu.kernels.rows import rms_norm
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load, store
from callboard_runtime.scheduling.plan import PAGE_SIZE


@inlined
def split_unit(tick: Record, unit: int) -> tuple[int, Pointer]:
    """The KV head and the block of a unit of work. Neighbours share a head, and so often pages."""
    return unit // tick.block_count, pointer(tick.blocks, BLOCK) + unit % tick.block_count


@inlined
def head_address(op: Record, tick: Record, block: Record, head: int, page_number: int) -> int:
    """Where a KV head's keys begin, in one page of a block's sequence."""
    if page_number * PAGE_SIZE >= block.sinks:
        page_number -= block.skipped
    page = pointer(tick.pages, np.int32)[block.table + page_number]
    return int(op.cache + page * op.page_stride + head * op.head_stride)


@inlined
def queries_at(op: Record, tick: Record, start: int, head: int, row: int, like: Element) -> Pointer:
    """Queries lie as [KV head][row][head of its group], so that a block's are contiguous."""
    group = op.heads // op.kv_heads
    return pointer(start, like) + (head * tick.rows + row) * group * op.query_stride


@kernel
def compute_angles(op: Record, block: Record) -> None:
    """For each row: cosines and sines at its position, then at its distance from the sinks.

    In float64, since a float32 angle has no fraction left at the positions that windows reach.
    """
    frequencies, half = pointer(op.weight, np.float64), op.head_dim // 2
    for index in range(block.count):
        position = block.position + index
        for turn in range(2 if position >= block.budget else 1):
            angles = pointer(op.angles, np.float32) + ((block.row + index) * 2 + turn) * op.head_dim
            for i in range(half):
                angle = (block.budget - 1 if turn else position) * frequencies[i]
                angles[i], angles[half + i] = math.cos(angle), math.sin(angle)


@inlined
def _rotate(target: Pointer, x: Pointer, angles: Pointer, half: int) -> None:
    for i in range(0, half, LANES):
        left = half - i
        first, second = load(x + i, left), load(x + (half + i), left)
        cos, sin = load(angles + i, left), load(angles + (half + i), left)
        store(target + i, first * cos - second * sin, left)
        store(target + (half + i), second * cos + first * sin, left)


@inlined
def own_page(op: Record, tick: Record, block: Record, head: int) -> int:
    return head_address(op, tick, block, head, block.position // PAGE_SIZE)


@inlined
def _continues_page(tick: Record, index: int) -> bool:
    if not 0 < index < tick.block_count:
        return False
    before, block = pointer(tick.blocks, BLOCK)[index - 1], pointer(tick.blocks, BLOCK)[index]
    return bool(before.table == block.table and block.position % PAGE_SIZE)


@kernel
def store_keys(
    op: Record, tick: Record, index: int, scratch: Pointer, stored: Element, operand: Element
) -> None:
    """Prepare a block's queries, and cache its keys and values.

    Two slots' values share words, so where two blocks lie in one page the first's unit does both.
    """
    blocks = pointer(tick.blocks, BLOCK)
    if _continues_page(tick, index):
        return
    following = blocks[min(index + 1, tick.block_count - 1)]
    per_step, step_bytes = 4 // size_of(stored), 4 * op.value_width
    key_bytes, slot = op.head_dim * PAGE_SIZE * size_of(stored), following.position % PAGE_SIZE
    first, last = slot // per_step, (slot + following.count - 1) // per_step
    for head in range(op.kv_heads):
        keys = own_page(op, tick, following, head)
        for line in range(keys, keys + key_bytes, CACHE_LINE):
            prefetch_to_write(pointer(line, stored))
        for line in range(first * step_bytes, (last + 1) * step_bytes, CACHE_LINE):
            prefetch_to_write(pointer(keys + key_bytes + line, stored))
        for each in range(index, index + 1 + _continues_page(tick, index + 1)):
            _store_head(op, tick, blocks[each], head, scratch, stored, operand)


@inlined
def _store_head(
    op: Record,
    tick: Record,
    block: Record,
    head: int,
    scratch: Pointer,
    stored: Element,
    operand: Element,
) -> None:
    size, group = op.head_dim, op.heads // op.kv_heads
    per_step = 4 // size_of(stored)
    keys = pointer(own_page(op, tick, block, head), stored)
    values, rounded = keys + size * PAGE_SIZE, pointer(scratch, stored)
    for row in range(block.row, block.row + block.count):
        qkv = pointer(op.source, np.float32) + row * op.source_stride
        angles = pointer(op.angles, np.float32) + row * 2 * size
        for member in range(group):
            query = qkv + (head * group + member) * size
            if op.weight:
                rms_norm(query, query, pointer(op.weight, np.float32), size, op.eps)
            for turn in range(2 if block.position >= block.budget else 1):
                start = op.sink_queries if turn else op.queries
                target = queries_at(op, tick, start, head, row, operand) + member * op.query_stride
                _rotate(target, query, angles + turn * size, size // 2)

        key = qkv + (op.heads + head) * size
        if op.key_norm:
            rms_norm(key, key, pointer(op.key_norm, np.float32), size, op.eps)
        _rotate(rounded, key, angles, size // 2)
        slot = (block.position + row - block.row) % PAGE_SIZE
        for step in range(size // per_step):
            pointer(keys, np.int32)[step * PAGE_SIZE + slot] = pointer(rounded, np.int32)[step]

        value = qkv + (op.heads + op.kv_heads + head) * size
        for i in range(0, size, LANES):
            store(rounded + i, load(value + i, size - i))
        words = pointer(values, np.uint32) + slot // per_step * op.value_width
        if per_step == 1:
            for i in range(size):
                pointer(words, stored)[i] = rounded[i]
        elif slot % 2:
            for i in range(size):
                words[i] = (words[i] & 0xFFFF) | (np.uint32(rounded[i]) << 16)
        else:
            # This clears the odd slot, which is read with a weight of 0 and might hold a stale NaN.
            for i in range(size):
                words[i] = rounded[i]
