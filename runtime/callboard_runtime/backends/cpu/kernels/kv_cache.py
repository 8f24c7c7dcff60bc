"""Rotary positions (RoPE), and writing a tick's keys and values into their pages.

Keys and values lie as right-hand sides for `float_tiles`, in words of one float32 or two bfloat16s:

    page     | layer 0 | layer 1 | ...                      and a little padding
    layer    | KV head 0 | KV head 1 | ...
    KV head  | keys: [step of head_dim][16 slots] | values: [step of slots][value_width] |

Queries lie as [KV head][row][head of its group], so that a block's are contiguous.
"""

import math
from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.emitting import CACHE_LINE
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    divide,
    pointer,
    prefetch_to_write,
)
from callboard_runtime.backends.cpu.kernels.records import Precision, QueryBlock, Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.rows import Norm, rms_norm
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    load,
    load_widened,
    load_words,
    reinterpret,
    store,
)
from callboard_runtime.scheduling.plan import PAGE_SIZE

_UNITS_AHEAD = 3


class Heads(NamedTuple):
    """One layer's heads, with their places in the cache and among the tick's queries."""

    kv_heads: int
    group: int
    """The query heads of each KV head."""
    head_dim: int
    value_width: int
    """`head_dim`, padded to whole panels."""
    cache: int
    page_bytes: int
    head_bytes: int
    key_bytes: int
    queries: int
    sink_queries: int
    """The same, rotated for their distance from a window's sinks."""
    query_stride: int


@inlined
def page_of(tick: Tick, block: QueryBlock, number: int) -> int:
    """The id of one page of a block's sequence."""
    if number * PAGE_SIZE >= block.sinks:
        number -= block.skipped
    return int(pointer(tick.pages, np.int32)[block.table + number])


@inlined
def own_page(tick: Tick, block: QueryBlock) -> int:
    return page_of(tick, block, divide(block.position, PAGE_SIZE))


@inlined
def keys_at(heads: Heads, page: int, head: int) -> int:
    return heads.cache + page * heads.page_bytes + head * heads.head_bytes


@inlined
def queries_at(
    heads: Heads, tick: Tick, head: int, row: int, for_sinks: bool, precision: Precision
) -> Pointer:
    start = pointer(heads.sink_queries if for_sinks else heads.queries, precision.operand)
    return start + (head * tick.rows + row) * heads.group * heads.query_stride


class Angles(NamedTuple):
    frequencies: int
    head_dim: int
    target: int
    """For each row: cosines and sines at its position, then at its distance from the sinks."""


def compute_angles(op: Angles, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    """A unit is a block. A float32 angle has no fraction left at positions that windows reach."""
    frequencies, half = pointer(op.frequencies, np.float64), op.head_dim // 2
    for unit in range(share.first, share.end):
        block = pointer(tick.blocks.address, QueryBlock)[unit]
        for index in range(block.rows):
            angles = pointer(op.target, np.float32) + (block.row + index) * 2 * op.head_dim
            for for_sinks in range(2 if block.position >= block.budget else 1):
                position = block.budget - 1 if for_sinks else block.position + index
                for i in range(half):
                    angle = position * frequencies[i]
                    angles[i], angles[half + i] = math.cos(angle), math.sin(angle)
                angles += op.head_dim


class StoreKeys(NamedTuple):
    qkv: Rows
    heads: Heads
    angles: int
    query_norm: Norm
    key_norm: Norm
    """Their weights are 0 if the model has none."""


def store_keys(
    op: StoreKeys, tick: Tick, share: Share, scratch: Pointer, precision: Precision
) -> None:
    """Prepare queries, and cache keys and values. A unit is a KV head of a block.

    Two slots' values share words, so where two blocks lie in one page the first's unit does both.
    """
    blocks, kv_heads = pointer(tick.blocks.address, QueryBlock), op.heads.kv_heads
    for unit in range(share.first, share.end):
        index, head = divide(unit, kv_heads), unit % kv_heads
        if _continues_page(tick, index):
            continue
        following = min(unit + min(kv_heads, _UNITS_AHEAD), share.end - 1)
        _prefetch_slots(
            op.heads, tick, blocks[divide(following, kv_heads)], following % kv_heads, precision
        )
        for each in range(index, index + 1 + _continues_page(tick, index + 1)):
            for row in range(blocks[each].rows):
                _store_row(op, tick, blocks[each], row, head, scratch, precision)


@inlined
def _continues_page(tick: Tick, index: int) -> bool:
    if not 0 < index < tick.blocks.length:
        return False
    blocks = pointer(tick.blocks.address, QueryBlock)
    return bool(
        blocks[index - 1].table == blocks[index].table and blocks[index].position % PAGE_SIZE
    )


@inlined
def _prefetch_slots(
    heads: Heads, tick: Tick, block: QueryBlock, head: int, precision: Precision
) -> None:
    keys, step_bytes = keys_at(heads, own_page(tick, block), head), 4 * heads.value_width
    for line in range(0, heads.key_bytes, CACHE_LINE):
        prefetch_to_write(keys + line)
    slot = block.position % PAGE_SIZE
    first = divide(slot, precision.stored_per_word)
    last = divide(slot + block.rows - 1, precision.stored_per_word)
    for line in range(first * step_bytes, (last + 1) * step_bytes, CACHE_LINE):
        prefetch_to_write(keys + heads.key_bytes + line)


@inlined
def _store_row(
    op: StoreKeys,
    tick: Tick,
    block: QueryBlock,
    index: int,
    head: int,
    scratch: Pointer,
    precision: Precision,
) -> None:
    heads, row = op.heads, block.row + index
    size, query_heads = heads.head_dim, heads.kv_heads * heads.group
    qkv = pointer(op.qkv.address, np.float32) + row * op.qkv.stride
    angles = pointer(op.angles, np.float32) + row * 2 * size
    for member in range(heads.group):
        query = qkv + (head * heads.group + member) * size
        if op.query_norm.weight:
            rms_norm(query, query, op.query_norm)
        for for_sinks in range(2 if block.position >= block.budget else 1):
            target = queries_at(heads, tick, head, row, for_sinks == 1, precision)
            _rotate(target + member * heads.query_stride, query, angles + for_sinks * size, size)

    keys, slot = keys_at(heads, own_page(tick, block), head), (block.position + index) % PAGE_SIZE
    key, rounded = qkv + (query_heads + head) * size, pointer(scratch, precision.stored)
    if op.key_norm.weight:
        rms_norm(key, key, op.key_norm)
    _rotate(rounded, key, angles, size)
    for step in range(divide(size, precision.stored_per_word)):
        pointer(keys, np.int32)[step * PAGE_SIZE + slot] = pointer(rounded, np.int32)[step]

    value = qkv + (query_heads + heads.kv_heads + head) * size
    step = divide(slot, precision.stored_per_word)
    words = pointer(keys + heads.key_bytes, np.float32) + step * heads.value_width
    for i in range(0, size, LANES):
        store(rounded + i, load(value + i, size - i))
        bits = reinterpret(load_widened(rounded + i))
        if precision.stored_per_word == 2:
            # An even slot clears the odd one, which is read with a weight of 0 and may hold NaN.
            bits = bits ^ (load_words(words + i) & 0xFFFF) if slot % 2 else bits >> 16
        store(words + i, reinterpret(bits))


@kernel
def _rotate(target: Pointer, x: Pointer, angles: Pointer, size: int) -> None:
    half = size >> 1
    for i in range(0, half, LANES):
        left = half - i
        first, second = load(x + i, left), load(x + (half + i), left)
        cos, sin = load(angles + i, left), load(angles + (half + i), left)
        store(target + i, first * cos - second * sin, left)
        store(target + (half + i), second * cos + first * sin, left)
