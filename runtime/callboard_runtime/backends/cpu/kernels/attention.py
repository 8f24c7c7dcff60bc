"""Paged attention, with one algorithm for prompts and for single tokens.

A query meets its keys in spans that lie at fixed positions, and keeps a running softmax. Keys that
it may not see add exact zeros. So its result does not depend on which queries share its tile.
"""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.keys import head_address, queries_at
from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    prefetch,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.tiles import (
    LINES,
    PANEL,
    TILE_ROWS,
    multiply_keys,
    multiply_values,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    at_least,
    counting_from,
    exp2,
    fma,
    largest,
    load,
    splat,
    store,
    total,
    where,
)
from callboard_runtime.scheduling.plan import PAGE_SIZE

SPAN = 256
_SPAN_PAGES = SPAN // PAGE_SIZE
_TABLE_FLOATS = 2 * (_SPAN_PAGES + 2 * LINES)
_LOWEST = -1e30


def scratch_floats(group: int, value_width: int) -> int:
    return _TABLE_FLOATS + 2 * TILE_ROWS * SPAN + PAGE_SIZE * group * (value_width + 2 * LANES)


@inlined
def _visible(op: Record, block: Record, index: int, of_sinks: bool) -> tuple[int, int]:
    """The positions that a block's row sees, either among the sinks or in its window."""
    if of_sinks:
        return max(0, block.budget - op.sliding_window), block.sinks
    end = block.position + index + 1
    reach = op.sliding_window
    if block.position >= block.budget:
        reach = min(reach, block.budget - block.sinks)
    return max(0, end - reach), end


@kernel
def attend(
    op: Record,
    tick: Record,
    block: Record,
    head: int,
    scratch: Pointer,
    stored: Element,
    operand: Element,
) -> None:
    """Attend with all of a block's queries that share one KV head."""
    group, width = op.heads // op.kv_heads, op.value_width
    count = block.count * group
    pages = pointer(scratch, np.int64)
    scores = scratch + _TABLE_FLOATS
    weights = pointer(scores + TILE_ROWS * SPAN, operand)
    states = scores + 2 * TILE_ROWS * SPAN  # for each query, its lane-wise peak and mass
    sums = states + count * 2 * LANES
    for query in range(count):
        store(states + query * 2 * LANES, splat(_LOWEST))
        store(states + (query * 2 + 1) * LANES, splat(0.0))
    for i in range(0, count * width, LANES):
        store(sums + i, splat(0.0))
    scale = LOG2_E / math.sqrt(op.head_dim)
    per_step = 4 // size_of(stored)
    key_bytes = op.head_dim * PAGE_SIZE * size_of(stored)

    for part in range(0 if block.position >= block.budget else 1, 2):
        of_sinks = part == 0
        start = op.sink_queries if of_sinks else op.queries
        queries = queries_at(op, tick, start, head, block.row, operand)
        first, end = (
            _visible(op, block, 0, of_sinks)[0],
            _visible(op, block, block.count - 1, of_sinks)[1],
        )
        if first >= end:
            continue
        for span in range(first // SPAN * SPAN, end, SPAN):
            # Pages are scored four at a time. A visible one stands in for any that is missing.
            for i in range(_SPAN_PAGES + LINES):
                number = min(max(span // PAGE_SIZE + i, first // PAGE_SIZE), (end - 1) // PAGE_SIZE)
                pages[i] = head_address(op, tick, block, head, number)
            for tile in range(0, count, TILE_ROWS):
                rows = min(TILE_ROWS, count - tile)
                low = max(0, _visible(op, block, tile // group, of_sinks)[0] - span)
                high = min(
                    SPAN, _visible(op, block, (tile + rows - 1) // group, of_sinks)[1] - span
                )
                if low >= high:
                    continue
                for key in range(low // PANEL * PANEL, high, PANEL):
                    four = pages + key // PAGE_SIZE
                    if tile == 0:
                        _prefetch_pages(four, key_bytes, op.head_stride)
                    multiply_keys(
                        rows,
                        queries + tile * op.query_stride,
                        op.query_stride,
                        four,
                        op.head_dim // per_step,
                        scores + key,
                        SPAN,
                        stored,
                    )
                for row in range(rows):
                    seen_from, seen_to = _visible(op, block, (tile + row) // group, of_sinks)
                    _hide(scores + row * SPAN, low, high, seen_from - span, seen_to - span)
                _weigh(
                    rows,
                    scores,
                    weights,
                    low,
                    high,
                    scale,
                    states + tile * 2 * LANES,
                    sums + tile * width,
                    width,
                )
                for column in range(0, width, PANEL):
                    multiply_values(
                        rows,
                        weights,
                        SPAN,
                        pages,
                        key_bytes + column * 4,
                        low // per_step,
                        (high + per_step - 1) // per_step,
                        sums + (tile * width + column),
                        width,
                        stored,
                    )

    for query in range(count):
        row, member = block.row + query // group, head * group + query % group
        target = pointer(op.target, operand) + (row * op.target_stride + member * op.head_dim)
        reciprocal = 1 / total(load(states + (query * 2 + 1) * LANES))
        for i in range(0, op.head_dim, LANES):
            store(target + i, load(sums + (query * width + i)) * reciprocal, op.head_dim - i)


@inlined
def _prefetch_pages(pages: Pointer, key_bytes: int, head_bytes: int) -> None:
    """Ask for the values of four pages and the keys of the next four. Pages are scattered."""
    for i in range(LINES):
        for offset in range(key_bytes, head_bytes, CACHE_LINE):
            prefetch(pages[i] + offset)
        for offset in range(0, key_bytes, CACHE_LINE):
            prefetch(pages[LINES + i] + offset)


@inlined
def _hide(scores: Pointer, low: int, high: int, seen_from: int, seen_to: int) -> None:
    """Blank the scores at both ends of a tile's range that one of its queries may not see."""
    for key in range(low // LANES * LANES, min(seen_from, high), LANES):
        store(scores + key, where(counting_from(key) >= seen_from, load(scores + key), -math.inf))
    for key in range(max(seen_to, low) // LANES * LANES, high, LANES):
        store(scores + key, where(counting_from(key) < seen_to, load(scores + key), -math.inf))


@inlined
def _weigh(
    rows: int,
    scores: Pointer,
    weights: Pointer,
    low: int,
    high: int,
    scale: float,
    states: Pointer,
    sums: Pointer,
    width: int,
) -> None:
    """Turn a span's scores into weights, and rescale what came before to their new peak."""
    low = low // LANES * LANES
    for row in range(rows):
        state, highest = states + row * 2 * LANES, splat(-math.inf)
        for key in range(row * SPAN + low, row * SPAN + high, LANES):
            highest = at_least(highest, load(scores + key))
        peak = at_least(load(state), splat(largest(highest)) * scale)
        decay = exp2(load(state) - peak)
        store(state, peak)
        store(state + LANES, load(state + LANES) * decay)
        for i in range(row * width, (row + 1) * width, LANES):
            store(sums + i, load(sums + i) * decay)
    for row in range(rows):
        state = states + row * 2 * LANES
        offset, mass = load(state) * -1.0, load(state + LANES)
        for key in range(row * SPAN + low, row * SPAN + high, LANES):
            weight = exp2(fma(load(scores + key), scale, offset))
            mass = mass + weight
            store(weights + key, weight)
        store(state + LANES, mass)
