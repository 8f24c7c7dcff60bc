"""Rotary positions, and the writing of keys and values into the cache.

A row has *slid* once its position has reached its window's budget. It then needs a second query,
turned as if nothing had been evicted, to meet the sinks with.
"""

import math

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import (
    BLOCK_WORDS,
    BUDGET,
    END_QUERY,
    FIRST_ROW,
    PAGE_SIZE,
    SKIPPED,
    START,
    TABLE,
)

_TAU = tl.constexpr(math.tau)


@kernel
def locate(
    row_blocks: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    turns_per_position: tl.tensor,
    places: tl.tensor,
    rotations: tl.tensor,
    rows: tl.int32,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Work out, once for all layers, where each row goes in the cache and how it is turned.

    `places` is [rows, 3]: the page or else -1, the slot in it, and whether the row has slid.
    `rotations` is [rows, 4, HALF]: cosines and sines, for the row and then for its sink query.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    block = blocks + tl.load(row_blocks + row, row < rows, other=0) * BLOCK_WORDS
    live = tl.load(block + END_QUERY) > 0
    position = tl.load(block + START) + (row - tl.load(block + FIRST_ROW))
    budget = tl.load(block + BUDGET)
    entry = tl.load(block + TABLE) + (position // PAGE_SIZE - tl.load(block + SKIPPED))
    tl.store(places + row * 3, tl.load(pages + entry, live, other=-1), row < rows)
    tl.store(places + row * 3 + 1, position % PAGE_SIZE, row < rows)
    tl.store(places + row * 3 + 2, (live & (position >= budget)).to(tl.int32), row < rows)

    pair = tl.arange(0, PAIRS)[None, :]
    rate = tl.load(turns_per_position + pair, pair < HALF, other=0.0)
    for for_sinks in tl.static_range(2):
        # Whole turns are dropped in float64. What is left is small enough for float32.
        turns = (budget - 1 if for_sinks else position).to(tl.float64) * rate
        angle = (turns - tl.floor(turns + 0.5)).to(tl.float32) * _TAU
        at = rotations + (row * 4 + for_sinks * 2) * HALF + pair
        tl.store(at, tl.cos(angle), live & (pair < HALF))
        tl.store(at + HALF, tl.sin(angle), live & (pair < HALF))


@kernel
def rotate_and_store(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    places: tl.tensor,
    rotations: tl.tensor,
    queries: tl.tensor,
    sink_queries: tl.tensor,
    cache: tl.tensor,
    rows: tl.int32,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    VECTORS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """A program takes VECTORS heads of `qkv`, of any kind and row. The norms may be None.

    `cache` is one layer's: [pages, 2 * KV_HEADS, PAGE_SIZE, 2 * HALF], keys before values.
    """
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vector // (HEADS + 2 * KV_HEADS), vector % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    pair = tl.arange(0, PAIRS)[None, :]
    inside = (row < rows) & (pair < HALF)
    page = tl.load(places + row * 3, row < rows, other=-1)
    slot = tl.load(places + row * 3 + 1, row < rows, other=0)
    has_slid = tl.load(places + row * 3 + 2, row < rows, other=0) != 0

    source = qkv + vector.to(tl.int64) * (2 * HALF) + pair
    first = tl.load(source, inside, other=0.0).to(tl.float32)
    second = tl.load(source + HALF, inside, other=0.0).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / (2 * HALF) + EPS)[:, None]
        first_gain = _gain(query_norm + pair, key_norm + pair, is_query, pair < HALF)
        second_gain = _gain(query_norm + HALF + pair, key_norm + HALF + pair, is_query, pair < HALF)
        first = tl.where(is_value, first, first * scale * first_gain)
        second = tl.where(is_value, second, second * scale * second_gain)

    rotation = rotations + row * (4 * HALF) + pair
    query_at = (row * HEADS + head).to(tl.int64) * (2 * HALF) + pair
    meets_sinks = inside & is_query & has_slid
    new_first, new_second = _turn(first, second, rotation + 2 * HALF, meets_sinks, HALF)
    _store_halves(sink_queries + query_at, new_first, new_second, meets_sinks, HALF)

    new_first, new_second = _turn(first, second, rotation, inside, HALF)
    first, second = tl.where(is_value, first, new_first), tl.where(is_value, second, new_second)
    _store_halves(queries + query_at, first, second, inside & is_query, HALF)
    line = (page.to(tl.int64) * (2 * KV_HEADS) + (head - HEADS)) * PAGE_SIZE + slot
    is_cached = inside & (head >= HEADS) & (page >= 0)
    _store_halves(cache + line * (2 * HALF) + pair, first, second, is_cached, HALF)


@kernel
def _gain(query: tl.tensor, key: tl.tensor, is_query: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_query, tl.load(query, mask), tl.load(key, mask)).to(tl.float32)


@kernel
def _turn(
    first: tl.tensor, second: tl.tensor, rotation: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    cos, sin = tl.load(rotation, mask), tl.load(rotation + HALF, mask)
    return first * cos - second * sin, second * cos + first * sin


@kernel
def _store_halves(
    at: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(at, first.to(at.dtype.element_ty), mask)
    tl.store(at + HALF, second.to(at.dtype.element_ty), mask)
