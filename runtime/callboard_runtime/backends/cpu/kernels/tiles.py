"""The inner loop of every product: up to 6 rows (or 5, with fewer registers) times 64 columns.

The right-hand side is always packed so that one 64-byte line holds a *step* for 16 columns: one
float32 of each, or two consecutive bfloat16s of each. A sum stays in a register and takes its steps
in order, and so does not depend on how many rows share its tile.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from callboard_runtime.backends.cpu.kernels.machine import ACCUMULATORS, HAS_AVX512
from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Value,
    call,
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

TILE_ROWS = 6 if HAS_AVX512 else 5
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


class Tile:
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
                beside(step, j)
                at = builder.inttoptr(line(step, j), WORDS.as_pointer())
                right[j] = builder.load(at, align=CACHE_LINE)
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
            for row in range(len(cells) // len(vectors)):
                start = builder.gep(self._left.ir, [builder.mul(self._left_stride, I64(row))])
                at = builder.gep(builder.bitcast(start, WORDS.element.as_pointer()), [word])
                left = _pinned(builder, emit_splat(builder, builder.load(at)))
                for j, vector in vectors.items():
                    sums = multiply_add(builder, left, vector, builder.load(cells[row, j]))
                    builder.store(_pinned(builder, sums), cells[row, j])

    def _sum_at(self, row: int, j: int) -> Any:
        builder = self._builder
        offset = builder.add(builder.mul(self._sums_stride, I64(row)), I64(j * LANES))
        return builder.bitcast(builder.gep(self._sums, [offset]), FLOATS.as_pointer())


def _pinned(builder: Any, vector: Any) -> Any:
    """The same vector, computed in its turn. LLVM may otherwise load all rows first, and spill."""
    if not HAS_AVX512:  # It spans several registers, so only the loads can be kept in order.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return vector
    kind = ir.FunctionType(vector.type, [vector.type])
    return builder.asm(kind, "", "=v,0", [vector], side_effect=True)


def emit_dot_pairs(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    pairs = (builder.bitcast(side, ir.VectorType(BFLOAT, 2 * LANES)) for side in (right, left))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)


def emit_multiply_add(builder: Any, left: Any, right: Any, sums: Any) -> Any:
    return emit_fma(builder, builder.bitcast(left, FLOATS), builder.bitcast(right, FLOATS), sums)


def emit_offset(builder: Any, base: Any, index: Any, stride: Any, extra: int = 0) -> Any:
    return builder.add(builder.add(base, builder.mul(index, stride)), I64(extra))
