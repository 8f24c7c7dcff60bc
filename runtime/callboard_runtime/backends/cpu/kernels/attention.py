"""Paged attention, with one algorithm for prompts and for single tokens.

A query meets its keys in spans that lie at fixed positions, and keeps a running softmax. Keys that
it may not see add exact zeros. So its result does not depend on which queries share its tile.
"""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.keys import head_address, queries_at, split_unit
from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.page_tiles import multiply_keys, multiply_values
from callboard_runtime.backends.cpu.kernels.tiles import (
    LINES,
    PANEL,
    TILE_ROWS,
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
_LOWEST = -1e30
_COMPANY = 4
"""Consecutive blocks that are checked for a common prefix. More would leave threads idle."""

# A thread's scratch memory, in floats. After it come each query's state, and then each one's sums.
_PAGES = 0
_PAGES_AHEAD = _PAGES + 2 * _SPAN_PAGES
_PAGES_BESIDE = _PAGES_AHEAD + 2 * _SPAN_PAGES
_SCORES = _PAGES_BESIDE + 2 * _SPAN_PAGES
_WEIGHTS = _SCORES + TILE_ROWS * SPAN
_STATES = _WEIGHTS + TILE_ROWS * SPAN
_STATE = 2 * LANES  # the running peak in every lane, then the running mass of each lane


def scratch_floats(group: int, value_width: int) -> int:
    return _STATES + PAGE_SIZE * group * (_STATE + value_width)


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


@inlined
def _visible_to_any(op: Record, block: Record, of_sinks: bool) -> tuple[int, int]:
    return _visible(op, block, 0, of_sinks)[0], _visible(op, block, block.count - 1, of_sinks)[1]


@kernel
def _list_pages(
    pages: Pointer, op: Record, tick: Record, unit: int, of_sinks: bool, position: int
) -> None:
    """Find the pages of the first span from `position` on. Visible ones stand in for others."""
    head, found = split_unit(tick, unit)
    block = found[0]
    first, end = _visible_to_any(op, block, of_sinks)
    start = max(position, first) // SPAN * _SPAN_PAGES
    for i in range(_SPAN_PAGES):
        number = min(max(start + i, first // PAGE_SIZE), (end - 1) // PAGE_SIZE)
        pointer(pages, np.int64)[i] = head_address(op, tick, block, head, number)


@inlined
def _spread_out(pages: Pointer) -> None:
    """Transpose a span's pages as a square, so that a few at its start are not fetched at once."""
    for i in range(LINES):
        for j in range(i):
            pages[i * LINES + j], pages[j * LINES + i] = pages[j * LINES + i], pages[i * LINES + j]


@kernel
def _shared_end(op: Record, tick: Record, company: Pointer, members: int) -> int:
    """Where the spans end that some lone rows all see whole, in the very same pages."""
    end, pages = company[0].position, pointer(tick.pages, np.int32)
    for member in range(members):
        block = company[member]
        if block.count > 1 or block.position >= min(block.budget, op.sliding_window):
            return 0
        end = min(end, block.position) // SPAN * SPAN
        # To share a page is to share all that came before it.
        last = end // PAGE_SIZE - 1
        while last > 0 and pages[block.table + last] != pages[company[0].table + last]:
            end, last = end - SPAN, last - _SPAN_PAGES
    return int(end)


@kernel
def attend(
    op: Record, tick: Record, unit: int, scratch: Pointer, stored: Element, operand: Element
) -> None:
    """Attend with all of a block's queries that share one KV head.

    Where a company of rows has a prefix in common, its first unit does them all.
    """
    head, found = split_unit(tick, unit)
    place = unit % tick.block_count % _COMPANY
    members = min(_COMPANY, tick.block_count - unit % tick.block_count + place)
    shared = _shared_end(op, tick, found + -place, members)
    is_needed = found[0].has_outputs or not op.on_outputs
    if (shared and place) or not (shared or is_needed):
        return
    group, width = op.heads // op.kv_heads, op.value_width
    first_row, rows = found[0].row, members if shared else found[0].count
    states, sums = scratch + _STATES, scratch + (_STATES + PAGE_SIZE * group * _STATE)
    for query in range(rows * group):
        store(states + query * _STATE, splat(_LOWEST))
        store(states + (query * _STATE + LANES), splat(0.0))
    for i in range(0, rows * group * width, LANES):
        store(sums + i, splat(0.0))

    # First the sinks or the shared spans, for all rows at once. Then what each block sees itself.
    for turn in range(1 + (members if shared else 1)):
        member = max(0, turn - 1)
        block, of_sinks = found[member], turn == 0 and not shared
        if of_sinks and block.position < block.budget:
            continue
        first, end = _visible_to_any(op, block, of_sinks)
        first, end = (max(first, shared), end) if turn else (first, shared or end)
        start = op.sink_queries if of_sinks else op.queries
        queries = queries_at(op, tick, start, head, block.row, operand)
        count = (block.count if turn else rows) * group
        for span in range(first // SPAN * SPAN, end if first < end else 0, SPAN):
            _list_pages(scratch + _PAGES, op, tick, unit + member, of_sinks, span)
            # Pages are scattered, so the processor cannot guess which come next.
            if span + SPAN < end or not turn:
                _list_pages(scratch + _PAGES_AHEAD, op, tick, unit + member, False, span + SPAN)
            else:
                following = (unit + member + 1) % (tick.block_count * op.kv_heads)
                _list_pages(scratch + _PAGES_AHEAD, op, tick, following, False, shared)
            beside = scratch + _PAGES
            if shared and not turn:
                # Shared spans are in the cache already, which leaves time to fetch a row's own.
                beside, own = scratch + _PAGES_BESIDE, unit + span // SPAN % members
                _list_pages(beside, op, tick, own, False, shared)
                _spread_out(pointer(beside, np.int64))
            rest = member * group, count, pointer(beside, np.int64), scratch, stored
            _attend_span(op, block, of_sinks, span, queries, *rest)

    for index in range(rows):
        row = pointer(op.target, operand) + (first_row + index) * op.target_stride
        for member in range(group):
            query, target = index * group + member, row + (head * group + member) * op.head_dim
            reciprocal = 1 / total(load(states + (query * _STATE + LANES)))
            for i in range(0, op.head_dim, LANES):
                store(target + i, load(sums + (query * width + i)) * reciprocal, op.head_dim - i)


@inlined
def _attend_span(
    op: Record,
    block: Record,
    of_sinks: bool,
    span: int,
    queries: Pointer,
    first_query: int,
    count: int,
    beside: Pointer,
    scratch: Pointer,
    stored: Element,
) -> None:
    """The last tile prefetches the pages listed as ahead, and the others those `beside`."""
    group, width, per_step = op.heads // op.kv_heads, op.value_width, 4 // size_of(stored)
    pages, ahead = pointer(scratch + _PAGES, np.int64), pointer(scratch + _PAGES_AHEAD, np.int64)
    scores, weights = scratch + _SCORES, pointer(scratch + _WEIGHTS, queries)
    key_bytes = op.head_dim * PAGE_SIZE * size_of(stored)
    scale = LOG2_E / math.sqrt(op.head_dim)
    # Away from the edges of what the block sees, there is nothing to hide.
    is_whole = (
        _visible(op, block, block.count - 1, of_sinks)[0] <= span
        and _visible(op, block, 0, of_sinks)[1] >= span + SPAN
    )
    for tile in range(0, count, TILE_ROWS):
        rows, low, high = min(TILE_ROWS, count - tile), 0, SPAN
        if not is_whole:
            low = max(0, _visible(op, block, tile // group, of_sinks)[0] - span)
            high = min(SPAN, _visible(op, block, (tile + rows - 1) // group, of_sinks)[1] - span)
            if low >= high:
                continue
        upcoming = ahead if tile + rows == count else beside
        for key in range(low // PANEL * PANEL, high, PANEL):
            multiply_keys(
                rows,
                queries + tile * op.query_stride,
                op.query_stride,
                pages + key // PAGE_SIZE,
                upcoming + key // PAGE_SIZE,
                op.head_dim // per_step,
                scores + key,
                SPAN,
                stored,
            )
        for row in range(0 if is_whole else rows):
            seen_from, seen_to = _visible(op, block, (tile + row) // group, of_sinks)
            _hide(scores + row * SPAN, low, high, seen_from - span, seen_to - span)
        states = scratch + (_STATES + (first_query + tile) * _STATE)
        sums = scratch + (_STATES + PAGE_SIZE * group * _STATE + (first_query + tile) * width)
        _weigh(rows, scores, weights, low, high, scale, states, sums, width)
        first_step, end_step = low // per_step, (high + per_step - 1) // per_step
        for column in range(0, width, PANEL):
            offset = key_bytes + column * 4
            multiply_values(
                rows,
                weights,
                SPAN,
                pages,
                upcoming,
                offset,
                first_step,
                end_step,
                sums + column,
                width,
                stored,
            )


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
        state, highest = states + row * _STATE, splat(-math.inf)
        for key in range(row * SPAN + low, row * SPAN + high, LANES):
            highest = at_least(highest, load(scores + key))
        peak = at_least(load(state), splat(largest(highest)) * scale)
        decay = exp2(load(state) - peak)
        store(state, peak)
        store(state + LANES, load(state + LANES) * decay)
        for i in range(row * width, (row + 1) * width, LANES):
            store(sums + i, load(sums + i) * decay)
    for row in range(rows):
        state = states + row * _STATE
        offset, mass = load(state) * -1.0, load(state + LANES)
        for key in range(row * SPAN + low, row * SPAN + high, LANES):
            weight = exp2(fma(load(scores + key), scale, offset))
            mass = mass + weight
            store(weights + key, weight)
        store(state + LANES, mass)
