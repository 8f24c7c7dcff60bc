"""The inner loop of float matmuls and of attention: a few rows times 64 columns.

The right-hand side is packed so that a 64-byte line holds one *step* of the depth for 16 columns,
a word for each. A word is one float32, or two consecutive bfloat16s:

                             step 0           step 1
    line 0, columns  0..15  | c0  c1  .. c15 | c0  c1  .. c15 | ...
    line 1, columns 16..31  | c16 c17 .. c31 | c16 c17 .. c31 | ...
    line 2, ...               depth 0 (and 1)  depth 1 (2 and 3)

A *pass* takes as many lines as leave its sums in registers. A sum takes its steps in order, and so
does not depend on how many rows share its tile.
"""

from collections.abc import Callable
from typing import TypeAlias

import attrs
from numba.core import cgutils

from callboard_runtime.backends.cpu.kernels.emitting import (
    BFLOAT,
    CACHE_LINE,
    F32,
    I32,
    I64,
    REGISTER_BYTES,
    Address,
    Builder,
    Cell,
    Ir,
    call,
    emit_fma,
    emit_for_each_count,
    emit_outer_product,
    filled,
    loop,
    register_of,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.native import Value
from callboard_runtime.backends.cpu.kernels.records import Precision

TILE_ROWS = ISA.float_tile[0]
STRIP, LINES = 16, 4
"""The columns of a line, and the lines of a panel's step."""
PANEL = STRIP * LINES
VECTORS_PER_LINE = CACHE_LINE // REGISTER_BYTES
FLOAT_REGISTER, WORD_REGISTER = register_of(F32), register_of(I32)

Lines: TypeAlias = Callable[[Ir], list[Address]]
"""Gives the addresses of a pass's lines at a step, and emits what else is to be done there."""


def lines_per_pass(rows: int, tile: tuple[int, int]) -> int:
    registers = tile[0] * tile[1]
    return max(lines for lines in (1, 2, 4) if rows * lines * VECTORS_PER_LINE <= registers)


@attrs.frozen
class FloatTile:
    """Emits `sums += left @ right`. Strides count bytes."""

    builder: Builder
    precision: Precision
    left: Address
    left_stride: Ir
    sums: Address
    sums_stride: Ir

    @classmethod
    def of(
        cls, spec: Value, left: Value, left_stride: Value, sums: Value, sums_stride: Value
    ) -> "FloatTile":
        """From a primitive's arguments, whose strides count elements."""
        builder = spec.builder
        left_bytes = builder.mul(left_stride.integer, I64(spec.spec.operand.itemsize))
        sums_bytes = builder.mul(sums_stride.integer, I64(4))
        return cls(builder, spec.spec, left.address, left_bytes, sums.address, sums_bytes)

    def emit(
        self, rows: Ir, steps: tuple[Ir, Ir], accumulate: Ir, start_pass: Callable[[Ir, int], Lines]
    ) -> None:
        """There must be a step. `start_pass` takes a pass's first line and how many it has."""

        def emit_passes(count: int) -> None:
            lines = lines_per_pass(count, ISA.float_tile)
            with loop(self.builder, 0, LINES, lines) as first:
                sums = self.sums.plus(first, CACHE_LINE)
                places = {
                    (row, vector): sums.plus(row, self.sums_stride) + vector * REGISTER_BYTES
                    for row in range(count)
                    for vector in range(lines * VECTORS_PER_LINE)
                }
                self._emit_pass(places, steps, accumulate, start_pass(first, lines))

        emit_for_each_count(self.builder, rows, range(1, TILE_ROWS + 1), emit_passes)

    def _emit_pass(
        self, places: dict[Cell, Address], steps: tuple[Ir, Ir], accumulate: Ir, lines_at: Lines
    ) -> None:
        builder = self.builder
        variables = {
            cell: cgutils.alloca_once_value(builder, FLOAT_REGISTER(None)) for cell in places
        }
        with builder.if_then(accumulate):
            for cell, place in places.items():
                builder.store(place.load(FLOAT_REGISTER), variables[cell])
        with loop(builder, *steps) as step:
            lines = lines_at(step)
            sums = {cell: builder.load(variable) for cell, variable in variables.items()}
            words = self.precision.stored_per_word // self.precision.operands_per_word
            for word in range(words):
                self._emit_word(sums, self.left.plus(step, 4 * words) + 4 * word, lines, word)
            for cell, variable in variables.items():
                builder.store(sums[cell], variable)
        for cell, place in places.items():
            place.store(builder.load(variables[cell]))

    def _emit_word(
        self, sums: dict[Cell, Ir], left: Address, lines: list[Address], half: int
    ) -> None:
        """Take one word of each row. Without a bfloat16 dot product, that is `half` of a step."""
        builder, precision = self.builder, self.precision

        def right(vector: int) -> Ir:
            line, place = divmod(vector, VECTORS_PER_LINE)
            words = (lines[line] + place * REGISTER_BYTES).load(WORD_REGISTER)
            return emit_operand(builder, precision, words, half)

        emit_outer_product(
            builder,
            sums,
            lambda row: left.plus(row, self.left_stride).load_broadcast(F32),
            right,
            lambda *operands: emit_multiply_add(builder, precision, *operands),
        )


def emit_operand(builder: Builder, precision: Precision, words: Ir, half: int) -> Ir:
    """Stored words as they are, or one half of each where bfloat16s have to be widened."""
    if precision.stored == precision.operand:
        return words
    if half:
        return builder.and_(words, filled(WORD_REGISTER, -0x10000))
    return builder.shl(words, filled(WORD_REGISTER, 16))


def emit_multiply_add(builder: Builder, precision: Precision, left: Ir, right: Ir, sums: Ir) -> Ir:
    """Add the products of two registers of operands to one of float32s."""
    if ISA.bfloat_dot and precision.operands_per_word == 2:
        pairs = (builder.bitcast(side, register_of(BFLOAT)) for side in (right, left))
        return call(builder, ISA.bfloat_dot, FLOAT_REGISTER, sums, *pairs)
    left, right = (builder.bitcast(side, FLOAT_REGISTER) for side in (left, right))
    return emit_fma(builder, left, right, sums)
