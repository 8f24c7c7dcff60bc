"""Attention's two matmuls, whose right-hand sides are scattered over pages.

Each takes a list of the addresses of `pages`, and prefetches the same lines of those `ahead`.
"""

from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.emitting import CACHE_LINE, I64, Address, Builder, Ir
from callboard_runtime.backends.cpu.kernels.float_tiles import FloatTile, Lines
from callboard_runtime.backends.cpu.kernels.native import Value, primitive
from callboard_runtime.scheduling.plan import PAGE_SIZE


def _page(table: Value, index: Ir) -> Address:
    return Address(table.builder, table.address.plus(index, 8).load(cgutils.voidptr_t))


@primitive(types.void)
def multiply_keys(
    builder: Builder,
    rows: Value,
    queries: Value,
    query_stride: Value,
    pages: Value,
    ahead: Value,
    steps: Value,
    scores: Value,
    score_stride: Value,
    spec: Value,
) -> None:
    """Score queries against four pages of keys. Each page is one line of a step."""

    def start_pass(first: Ir, count: int) -> Lines:
        indices = [builder.add(first, I64(line)) for line in range(count)]
        now, later = ([_page(table, index) for index in indices] for table in (pages, ahead))

        def lines_at(step: Ir) -> list[Address]:
            for page in later:
                page.plus(step, CACHE_LINE).prefetch(level=2)
            return [page.plus(step, CACHE_LINE) for page in now]

        return lines_at

    tile = FloatTile.of(spec, queries, query_stride, scores, score_stride)
    tile.emit(rows.integer, (I64(0), steps.integer), cgutils.false_bit, start_pass)


@primitive(types.void)
def multiply_values(
    builder: Builder,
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
    spec: Value,
) -> None:
    """Add weighted values to 64 columns of sums. They lie `offset` bytes into each page."""
    steps_per_page = I64(PAGE_SIZE // spec.spec.stored_per_word)
    step_bytes = builder.mul(width.integer, I64(4))

    def start_pass(first: Ir, count: int) -> Lines:
        start = builder.add(offset.integer, builder.mul(first, I64(CACHE_LINE)))

        def lines_at(step: Ir) -> list[Address]:
            index, slot = builder.udiv(step, steps_per_page), builder.urem(step, steps_per_page)
            inside = builder.add(start, builder.mul(slot, step_bytes))
            now, later = (_page(table, index) + inside for table in (pages, ahead))
            for line in range(count):
                (later + line * CACHE_LINE).prefetch(level=2)
            return [now + line * CACHE_LINE for line in range(count)]

        return lines_at

    tile = FloatTile.of(spec, weights, weight_stride, sums, width)
    tile.emit(rows.integer, (first_step.integer, end_step.integer), cgutils.true_bit, start_pass)
