"""The inner loop of every product: up to 6 rows times 64 columns, summed in registers.

The right-hand side is always packed so that one 64-byte line holds a *step* for 16 columns: one
float32 of each, or two consecutive bfloat16s of each. A sum takes its steps in order, and so does
not depend on how many rows share its tile.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.machine import ACCUMULATORS
from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Value,
    call,
    emit_prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    BFLOAT,
    FLOATS,
    LANES,
    WORDS,
    constant,
    emit_fma,
    emit_splat,
)
from callboard_runtime.scheduling.plan import PAGE_SIZE

TILE_ROWS = 6
LINES = 4
PANEL = LINES * LANES
STEP_BYTES = LINES * CACHE_LINE


def emit_for_each_row_count(
    builder: Any, rows: Value, most: int, loop: Callable[[int, range], None]
) -> None:
    """A loop for each number of rows, since sums have to be registers, over the lines that fit."""
    done = builder.append_basic_block("done")
    cases = builder.switch(rows.integer(builder), done)
    for count in range(1, most + 1):
        block = builder.append_basic_block(f"rows{count}")
        cases.add_case(I64(count), block)
        builder.position_at_end(block)
        at_once = max(n for n in (1, 2, 4) if n * count <= ACCUMULATORS)
        for first in range(0, LINES, at_once):
            loop(count, range(first, first + at_once))
        builder.branch(done)
    builder.position_at_end(done)


class _Tile:
    """Emits `sums += left @ right`, where `line(step, j)` is the address of the right's lines."""

    def __init__(
        self,
        builder: Any,
        left: tuple[Value, Value],
        sums: tuple[Value, Value],
        right_is_bfloat: bool,
    ) -> None:
        self._builder = builder
        self._left, self._left_stride = left[0], left[1].integer(builder)
        self._sums, self._sums_stride = sums[0].ir, sums[1].integer(builder)
        self._right_is_bfloat = right_is_bfloat

    def emit(
        self,
        rows: Value,
        steps: tuple[Any, Any],
        accumulate: Any,
        line: Callable[[Any, int], Any],
        beside: Callable[[Any, int], None],
    ) -> None:
        def loop(count: int, lines: range) -> None:
            self._loop(count, lines, steps, accumulate, line, beside)

        emit_for_each_row_count(self._builder, rows, TILE_ROWS, loop)

    def _loop(
        self,
        rows: int,
        lines: range,
        steps: tuple[Any, Any],
        accumulate: Any,
        line: Any,
        beside: Any,
    ) -> None:
        builder = self._builder
        cells = {
            (row, j): cgutils.alloca_once_value(builder, FLOATS(None))
            for row in range(rows)
            for j in lines
        }
        with builder.if_then(accumulate):
            for (row, j), cell in cells.items():
                builder.store(builder.load(self._sum_at(row, j), align=4), cell)
        with cgutils.for_range_slice(builder, *steps, I64(1)) as (step, _):
            right = {}
            for j in lines:
                at = builder.inttoptr(line(step, j), WORDS.as_pointer())
                right[j] = builder.load(at, align=CACHE_LINE)
                beside(step, j)
            self._step(cells, step, right)
        for (row, j), cell in cells.items():
            builder.store(builder.load(cell), self._sum_at(row, j), align=4)

    def _step(self, cells: dict[tuple[int, int], Any], step: Any, right: dict[int, Any]) -> None:
        builder = self._builder
        if self._left.points_to_bfloat:
            parts, multiply_add = [right], emit_dot_pairs
        elif self._right_is_bfloat:
            even = {j: builder.shl(pairs, constant(16)) for j, pairs in right.items()}
            odd = {j: builder.and_(pairs, constant(-0x10000)) for j, pairs in right.items()}
            parts, multiply_add = [even, odd], emit_multiply_add
        else:
            parts, multiply_add = [right], emit_multiply_add
        for part, vectors in enumerate(parts):
            word = builder.add(builder.mul(step, I64(len(parts))), I64(part))
            for (row, j), cell in cells.items():
                start = builder.gep(self._left.ir, [builder.mul(self._left_stride, I64(row))])
                at = builder.gep(builder.bitcast(start, WORDS.element.as_pointer()), [word])
                left = emit_splat(builder, builder.load(at))
                builder.store(multiply_add(builder, left, vectors[j], builder.load(cell)), cell)

    def _sum_at(self, row: int, j: int) -> Any:
        builder = self._builder
        offset = builder.add(builder.mul(self._sums_stride, I64(row)), I64(j * LANES))
        return builder.bitcast(builder.gep(self._sums, [offset]), FLOATS.as_pointer())


def emit_dot_pairs(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    pairs = (builder.bitcast(side, ir.VectorType(BFLOAT, 2 * LANES)) for side in (right, left))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def emit_multiply_add(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    return emit_fma(builder, builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS), sums)


def _offset(builder: Any, base: Any, index: Any, stride: Any, extra: int = 0) -> Any:
    return builder.add(builder.add(base, builder.mul(index, stride)), I64(extra))


@primitive(types.void)
def multiply_panel(
    builder: Any,
    rows: Value,
    x: Value,
    x_stride: Value,
    panel: Value,
    steps: Value,
    sums: Value,
    sums_stride: Value,
    accumulate: Value,
    ahead: Value,
    ahead_stride: Value,
) -> None:
    """Multiply rows with a panel, and prefetch `ahead_stride` more bytes for each line read."""
    start, stride = builder.ptrtoint(panel.ir, I64), ahead_stride.integer(builder)

    def line(step: Any, j: int) -> Any:
        return _offset(builder, start, step, I64(STEP_BYTES), j * CACHE_LINE)

    def prefetch(step: Any, j: int) -> None:
        lines_read = _offset(builder, I64(j), step, I64(LINES))
        emit_prefetch(
            builder, _offset(builder, ahead.integer(builder), lines_read, stride), level=1
        )

    _Tile(builder, (x, x_stride), (sums, sums_stride), panel.points_to_bfloat).emit(
        rows, (I64(0), steps.integer(builder)), accumulate.ir, line, prefetch
    )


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
        return lambda step, j: _offset(builder, starts[j], step, I64(CACHE_LINE))

    tile = _Tile(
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
            return _offset(builder, start, slot, step_bytes, j * CACHE_LINE)

        return line

    tile = _Tile(builder, (weights, weight_stride), (sums, width), is_bfloat)
    steps = first_step.integer(builder), end_step.integer(builder)
    tile.emit(
        rows, steps, cgutils.true_bit, lines_of(pages), _prefetching(builder, lines_of(ahead))
    )
