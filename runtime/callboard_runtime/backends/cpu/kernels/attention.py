"""Paged attention, with one algorithm for prompts and for single tokens.

A query meets its keys in spans that lie at fixed positions, and keeps a running softmax. Keys that
it may not see add exact zeros. So its result does not depend on which queries share its tile.

A unit of work is one block's queries for one KV head. Neighbouring rows that have a prefix in
common form a *cascade*, which reads that prefix once. A thread's scratch memory holds:

    | three lists of a span's pages | a tile's scores | their weights | softmax states | sums |
"""

import math
from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, TILE_ROWS
from callboard_runtime.backends.cpu.kernels.kv_cache import Heads, keys_at, page_of, queries_at
from callboard_runtime.backends.cpu.kernels.native import Pointer, divide, divide_up, pointer
from callboard_runtime.backends.cpu.kernels.page_tiles import multiply_keys, multiply_values
from callboard_runtime.backends.cpu.kernels.records import Precision, QueryBlock, Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.softmax import (
    SPAN,
    STATE,
    mask_scores,
    raise_maximum,
    softmax_sum,
    start_softmax,
    weigh,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, LOG2_E, load, splat, store
from callboard_runtime.scheduling.plan import PAGE_SIZE

_SPAN_PAGES = SPAN // PAGE_SIZE
_CASCADE = 4
"""Consecutive blocks that are checked for a common prefix. More would leave threads idle."""

# Pages are scattered, so the processor cannot guess which come next. A span's last tile
# prefetches the next span's pages, and the tiles before it may prefetch some others early.
_PAGES = 0
_NEXT_PAGES = _PAGES + 2 * _SPAN_PAGES
_EARLY_PAGES = _NEXT_PAGES + 2 * _SPAN_PAGES
_SCORES = _EARLY_PAGES + 2 * _SPAN_PAGES
_WEIGHTS = _SCORES + TILE_ROWS * SPAN
_STATES = _WEIGHTS + TILE_ROWS * SPAN


def scratch_floats(group: int, value_width: int) -> int:
    return _STATES + PAGE_SIZE * group * (STATE + value_width)


class Attend(NamedTuple):
    heads: Heads
    sliding_window: int
    only_outputs: bool
    target: Rows


class _Queries(NamedTuple):
    """Consecutive queries, which see what the rows of one unit's block do."""

    unit: int
    of_sinks: bool
    """Whether they are meeting a window's sinks, and not the keys in it."""
    first: int
    """The index of their first softmax state."""
    length: int


class _Tile(NamedTuple):
    """A few queries, and the keys of a span that any of them sees."""

    first: int
    rows: int
    low: int
    high: int
    ahead: Pointer
    """The pages that it prefetches."""


def attend(op: Attend, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    for unit in range(share.first, share.end):
        index = unit % tick.blocks.length
        place = index % _CASCADE
        members = min(_CASCADE, tick.blocks.length - index + place)
        shared_end = _shared_end(op, tick, unit - place, members)
        if shared_end:
            if place == 0:
                _attend_cascade(op, tick, unit, members, shared_end, scratch, precision)
        elif _block_of(tick, unit).has_outputs or not op.only_outputs:
            _attend_block(op, tick, unit, scratch, precision)


@inlined
def _block_of(tick: Tick, unit: int) -> QueryBlock:
    """Neighbouring units share a head, and so often pages."""
    block: QueryBlock = pointer(tick.blocks.address, QueryBlock)[unit % tick.blocks.length]
    return block


@inlined
def _head_of(tick: Tick, unit: int) -> int:
    return int(divide(unit, tick.blocks.length))


@inlined
def _shared_end(op: Attend, tick: Tick, first_unit: int, members: int) -> int:
    """Where the spans end that some lone rows all see whole, in the very same pages."""
    leader, pages = _block_of(tick, first_unit), pointer(tick.pages, np.int32)
    end = leader.position
    for unit in range(first_unit, first_unit + members):
        block = _block_of(tick, unit)
        if block.rows > 1 or block.position >= min(block.budget, op.sliding_window):
            return 0
        end = min(end, block.position) & -SPAN
        # To share a page is to share all that came before it.
        last = divide(end, PAGE_SIZE) - 1
        while last > 0 and pages[block.table + last] != pages[leader.table + last]:
            end, last = end - SPAN, last - _SPAN_PAGES
    return end if members > 1 else 0


@inlined
def _attend_block(
    op: Attend, tick: Tick, unit: int, scratch: Pointer, precision: Precision
) -> None:
    block = _block_of(tick, unit)
    count = block.rows * op.heads.group
    _start(op, count, scratch)
    if block.position >= block.budget:
        _attend_from(op, tick, _Queries(unit, True, 0, count), 0, scratch, precision)
    _attend_from(op, tick, _Queries(unit, False, 0, count), 0, scratch, precision)
    _write_rows(op, tick, unit, block.rows, scratch, precision)


@inlined
def _attend_cascade(
    op: Attend,
    tick: Tick,
    leader: int,
    members: int,
    shared_end: int,
    scratch: Pointer,
    precision: Precision,
) -> None:
    group = op.heads.group
    together = _Queries(leader, False, 0, members * group)
    _start(op, together.length, scratch)
    for span in range(0, shared_end, SPAN):
        _list_pages(scratch + _PAGES, op, tick, leader, False, span)
        _list_pages(scratch + _NEXT_PAGES, op, tick, leader, False, span + SPAN)
        # Shared spans are in the cache already, which leaves time to fetch a row's own.
        member = leader + divide(span, SPAN) % members
        _list_pages(scratch + _EARLY_PAGES, op, tick, member, False, shared_end)
        _spread_out(pointer(scratch + _EARLY_PAGES, np.int64))
        _attend_span(op, tick, together, span, _EARLY_PAGES, scratch, precision)
    for member in range(members):
        alone = _Queries(leader + member, False, member * group, group)
        _attend_from(op, tick, alone, shared_end, scratch, precision)
    _write_rows(op, tick, leader, members, scratch, precision)


@inlined
def _sums_of(op: Attend, query: int, scratch: Pointer) -> Pointer:
    return scratch + (_STATES + PAGE_SIZE * op.heads.group * STATE + query * op.heads.value_width)


@kernel
def _start(op: Attend, queries: int, scratch: Pointer) -> None:
    for query in range(queries):
        start_softmax(scratch + (_STATES + query * STATE))
    sums = _sums_of(op, 0, scratch)
    for i in range(0, queries * op.heads.value_width, LANES):
        store(sums + i, splat(0.0))


@kernel
def _write_rows(
    op: Attend, tick: Tick, unit: int, rows: int, scratch: Pointer, precision: Precision
) -> None:
    group, size = op.heads.group, op.heads.head_dim
    start = pointer(op.target.address, precision.operand) + _head_of(tick, unit) * group * size
    start += _block_of(tick, unit).row * op.target.stride
    for row in range(rows):
        for member in range(group):
            query, target = row * group + member, start + (row * op.target.stride + member * size)
            sums = _sums_of(op, query, scratch)
            reciprocal = 1 / softmax_sum(scratch + (_STATES + query * STATE))
            for i in range(0, size, LANES):
                store(target + i, load(sums + i) * reciprocal, size - i)


@inlined
def _visible(op: Attend, block: QueryBlock, row: int, of_sinks: bool) -> tuple[int, int]:
    """The positions that a block's row sees, either among the sinks or in its window."""
    if of_sinks:
        return max(0, block.budget - op.sliding_window), block.sinks
    end, reach = block.position + row + 1, op.sliding_window
    if block.position >= block.budget:
        reach = min(reach, block.budget - block.sinks)
    return max(0, end - reach), end


@inlined
def _visible_to_any(
    op: Attend, block: QueryBlock, first_row: int, last_row: int, of_sinks: bool
) -> tuple[int, int]:
    return _visible(op, block, first_row, of_sinks)[0], _visible(op, block, last_row, of_sinks)[1]


@kernel
def _list_pages(
    pages: Pointer, op: Attend, tick: Tick, unit: int, of_sinks: bool, position: int
) -> None:
    """Find the pages of the first span from `position` on. Visible ones stand in for others."""
    block, head = _block_of(tick, unit), _head_of(tick, unit)
    first, end = _visible_to_any(op, block, 0, block.rows - 1, of_sinks)
    start = divide(max(position, first), SPAN) * _SPAN_PAGES
    for i in range(_SPAN_PAGES):
        number = min(max(start + i, divide(first, PAGE_SIZE)), divide(end - 1, PAGE_SIZE))
        pointer(pages, np.int64)[i] = keys_at(op.heads, page_of(tick, block, number), head)


@inlined
def _spread_out(pages: Pointer) -> None:
    """Transpose a span's pages as a square, so that a few at its start are not fetched at once."""
    for i in range(LINES):
        for j in range(i):
            pages[i * LINES + j], pages[j * LINES + i] = pages[j * LINES + i], pages[i * LINES + j]


@kernel
def _attend_from(
    op: Attend, tick: Tick, queries: _Queries, start: int, scratch: Pointer, precision: Precision
) -> None:
    """Meet all the keys from position `start` on that some queries see."""
    block, units = _block_of(tick, queries.unit), tick.blocks.length * op.heads.kv_heads
    first, end = _visible_to_any(op, block, 0, block.rows - 1, queries.of_sinks)
    if first >= end:
        return
    for span in range(max(first, start) & -SPAN, end, SPAN):
        _list_pages(scratch + _PAGES, op, tick, queries.unit, queries.of_sinks, span)
        following, keys_left = (queries.unit + 1) % units, end - span - SPAN
        if keys_left > 0 or queries.of_sinks:
            _list_pages(scratch + _NEXT_PAGES, op, tick, queries.unit, False, span + SPAN)
        else:
            _list_pages(scratch + _NEXT_PAGES, op, tick, following, False, start)
        if 0 < keys_left < SPAN:
            # A short last span prefetches only as many pages as it has, so this one does the rest.
            _list_pages(scratch + _EARLY_PAGES, op, tick, following, False, start)
            for i in range(divide_up(keys_left, PAGE_SIZE), _SPAN_PAGES):
                early = pointer(scratch + _EARLY_PAGES, np.int64)[i]
                pointer(scratch + _NEXT_PAGES, np.int64)[i] = early
        _attend_span(op, tick, queries, span, _PAGES, scratch, precision)


@kernel
def _attend_span(
    op: Attend,
    tick: Tick,
    queries: _Queries,
    span: int,
    early_list: int,
    scratch: Pointer,
    precision: Precision,
) -> None:
    """Take each tile of the queries through the listed pages."""
    block, heads, of_sinks = _block_of(tick, queries.unit), op.heads, queries.of_sinks
    vectors = queries_at(heads, tick, _head_of(tick, queries.unit), block.row, of_sinks, precision)
    # Away from the edges of what the block sees, there is nothing to mask.
    seen_from, seen_to = _visible_to_any(op, block, block.rows - 1, 0, of_sinks)
    is_whole = seen_from <= span and seen_to >= span + SPAN
    tiles, end = divide_up(queries.length, TILE_ROWS), 0
    for index in range(tiles):
        first, end = end, divide(queries.length * (index + 1), tiles)
        low, high = span, span + SPAN
        if not is_whole:
            first_row, last_row = divide(first, heads.group), divide(end - 1, heads.group)
            low, high = _visible_to_any(op, block, first_row, last_row, of_sinks)
        ahead = pointer(scratch + (_NEXT_PAGES if index + 1 == tiles else early_list), np.int64)
        tile = _Tile(
            queries.first + first, end - first, max(0, low - span), min(SPAN, high - span), ahead
        )
        if tile.low >= tile.high:
            continue
        _score(heads, tile, vectors + first * heads.query_stride, scratch, precision)
        for row in range(0 if is_whole else tile.rows):
            low, high = _visible(op, block, divide(first + row, heads.group), of_sinks)
            mask_scores(
                scratch + (_SCORES + row * SPAN), tile.low, tile.high, low - span, high - span
            )
        _weigh_scores(op, tile, scratch, precision)
        _add_values(op, tile, scratch, precision)


@inlined
def _score(
    heads: Heads, tile: _Tile, queries: Pointer, scratch: Pointer, precision: Precision
) -> None:
    pages, steps = (
        pointer(scratch + _PAGES, np.int64),
        divide(heads.head_dim, precision.stored_per_word),
    )
    for key in range(tile.low & -PANEL, tile.high, PANEL):
        page, scores = divide(key, PAGE_SIZE), scratch + (_SCORES + key)
        now, ahead = pages + page, tile.ahead + page
        multiply_keys(
            tile.rows, queries, heads.query_stride, now, ahead, steps, scores, SPAN, precision
        )


@inlined
def _weigh_scores(op: Attend, tile: _Tile, scratch: Pointer, precision: Precision) -> None:
    """All the maxima come first, so that the latencies of their reductions overlap."""
    scale, low, high = LOG2_E / math.sqrt(op.heads.head_dim), tile.low, tile.high
    states, scores = scratch + (_STATES + tile.first * STATE), scratch + _SCORES
    weights, width = pointer(scratch + _WEIGHTS, precision.operand), op.heads.value_width
    for row in range(tile.rows):
        sums = _sums_of(op, tile.first + row, scratch)
        raise_maximum(states + row * STATE, scores + row * SPAN, low, high, scale, sums, width)
    for row in range(tile.rows):
        weigh(states + row * STATE, scores + row * SPAN, low, high, scale, weights + row * SPAN)


@inlined
def _add_values(op: Attend, tile: _Tile, scratch: Pointer, precision: Precision) -> None:
    pages, weights = (
        pointer(scratch + _PAGES, np.int64),
        pointer(scratch + _WEIGHTS, precision.operand),
    )
    first = divide(tile.low, precision.stored_per_word)
    end, width = divide_up(tile.high, precision.stored_per_word), op.heads.value_width
    for column in range(0, width, PANEL):
        offset, sums = op.heads.key_bytes + 4 * column, _sums_of(op, tile.first, scratch) + column
        multiply_values(
            tile.rows, weights, SPAN, pages, tile.ahead, offset, first, end, sums, width, precision
        )
