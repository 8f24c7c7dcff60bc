"""Attention's two products, whose right-hand sides are scattered over pages."""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Value,
    emit_prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.tiles import LINES, Tile, emit_offset
from callboard_runtime.scheduling.plan import PAGE_SIZE


def _prefetching(builder: Any, line: Callable[[Any, int], Any]) -> Callable[[Any, int], None]:
    return lambda step, j: emit_prefetch(builder, line(step, j), level=2)


@primitive(types.void)
def multiply_keys(
    builder: Any,
    rows: Value,
    queries: Value,
    query_stride: Value,
    pages: Value,
    ahead: Value,
    steps: Value,
    scores: Value,
    score_stride: Value,
    stored: Value,
) -> None:
    """Score queries against four `pages` of keys, and prefetch those of four pages `ahead`."""

    def lines_of(table: Value) -> Callable[[Any, int], Any]:
        starts = [builder.load(builder.gep(table.ir, [I64(j)])) for j in range(LINES)]
        return lambda step, j: emit_offset(builder, starts[j], step, I64(CACHE_LINE))

    tile = Tile(
        builder, (queries, query_stride), (scores, score_stride), stored.kind == types.uint16
    )
    every_step = I64(0), steps.integer(builder)
    prefetch = _prefetching(builder, lines_of(ahead))
    tile.emit(rows, every_step, cgutils.false_bit, lines_of(pages), prefetch)


@primitive(types.void)
def multiply_values(
    builder: Any,
    rows: Value,
    weights: Value,
    weight_stride: Value,
    pages: Value,
    ahead: Value,
    offset: Value,
    first_step: Value,
    end_step: Value,
    sums: Value,
    width: Value,
    stored: Value,
) -> None:
    """Add weighted values to 64 columns of sums. They lie `offset` bytes into each of `pages`."""
    is_bfloat = stored.kind == types.uint16
    steps_per_page = I64(PAGE_SIZE // 2 if is_bfloat else PAGE_SIZE)
    step_bytes = builder.mul(width.integer(builder), I64(4))

    def lines_of(table: Value) -> Callable[[Any, int], Any]:
        def line(step: Any, j: int) -> Any:
            page = builder.load(builder.gep(table.ir, [builder.udiv(step, steps_per_page)]))
            start = builder.add(page, offset.integer(builder))
            slot = builder.urem(step, steps_per_page)
            return emit_offset(builder, start, slot, step_bytes, j * CACHE_LINE)

        return line

    tile = Tile(builder, (weights, weight_stride), (sums, width), is_bfloat)
    steps = first_step.integer(builder), end_step.integer(builder)
    tile.emit(
        rows, steps, cgutils.true_bit, lines_of(pages), _prefetching(builder, lines_of(ahead))
    )
