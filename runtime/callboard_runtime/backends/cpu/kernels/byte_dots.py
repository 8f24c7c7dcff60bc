"""Exact sums of products of bytes, in the way that suits each instruction set.

A *step* is four consecutive inputs: a word of codes for each column, and one of values for a row.
"""

from collections.abc import Callable
from functools import partial

import attrs
from llvmlite import ir

from callboard_runtime.backends.cpu.kernels.emitting import (
    I8,
    I16,
    I32,
    I64,
    Address,
    Builder,
    Cell,
    Ir,
    call,
    emit_outer_product,
    filled,
    pinned,
    register_of,
    shuffle,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import WORD_REGISTER
from callboard_runtime.backends.cpu.kernels.isa import ISA, ByteDot

BYTE_REGISTER, HALF_REGISTER = register_of(I8), register_of(I16)
_X86_NAMES = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


@attrs.frozen
class Operands:
    values: Callable[[int, int], Address]
    """By row and step."""
    codes: Callable[[int, int], Ir]
    """By step and register of columns."""


def emit_sums(builder: Builder, sums: dict[Cell, Ir], operands: Operands, steps: range) -> None:
    """Add some steps' products to int32 sums."""
    if ISA.byte_dot is ByteDot.SMMLA:
        paired_rows = len({row for row, _ in sums}) // 2 * 2
        paired = {cell: each for cell, each in sums.items() if cell[0] < paired_rows}
        rest = {cell: each for cell, each in sums.items() if cell not in paired}
        if paired:
            _emit_smmla(builder, paired, operands, steps)
        if rest:
            _emit_steps(builder, rest, operands, steps, _sdot)
        sums |= paired | rest
    else:
        _emit_steps(builder, sums, operands, steps, _DOTS[ISA.byte_dot])


def emit_narrow_sums(
    builder: Builder, sums: dict[Cell, Ir], operands: Operands, steps: range
) -> None:
    """Add to pairs of int16 sums, for `emit_widen`. It takes two instructions a step, not three."""

    def add_pairs(builder: Builder, values: Ir, codes: Ir, sums: Ir) -> Ir:
        halves = builder.add(builder.bitcast(sums, HALF_REGISTER), _maddubs(builder, codes, values))
        return builder.bitcast(halves, WORD_REGISTER)

    _emit_steps(builder, sums, operands, steps, add_pairs)


def emit_widen(builder: Builder, pairs: Ir, factors: Ir | None = None) -> Ir:
    """Add each pair of int16s into an int32, after multiplying them with int16 `factors`."""
    factors = filled(HALF_REGISTER, 1) if factors is None else factors
    halves = (builder.bitcast(each, HALF_REGISTER) for each in (pairs, factors))
    return call(builder, _X86_NAMES[ISA.lanes][1], WORD_REGISTER, *halves)


def _emit_steps(
    builder: Builder, sums: dict[Cell, Ir], operands: Operands, steps: range, dot: Callable[..., Ir]
) -> None:
    def values(step: int, row: int) -> Ir:
        return operands.values(row, step).load_broadcast(I32)

    for step in steps:
        left, right = partial(values, step), partial(operands.codes, step)
        emit_outer_product(builder, sums, left, right, partial(dot, builder))


def _as_bytes(builder: Builder, *registers: Ir) -> list[Ir]:
    return [builder.bitcast(register, BYTE_REGISTER) for register in registers]


def _maddubs(builder: Builder, codes: Ir, values: Ir) -> Ir:
    return call(
        builder, _X86_NAMES[ISA.lanes][0], HALF_REGISTER, *_as_bytes(builder, codes, values)
    )


def _widened_maddubs(builder: Builder, values: Ir, codes: Ir, sums: Ir) -> Ir:
    return builder.add(sums, emit_widen(builder, _maddubs(builder, codes, values)))


def _vpdpbusd(builder: Builder, values: Ir, codes: Ir, sums: Ir) -> Ir:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * ISA.lanes}"
    return call(builder, name, WORD_REGISTER, sums, codes, values)


def _sdot(builder: Builder, values: Ir, codes: Ir, sums: Ir) -> Ir:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return call(builder, name, WORD_REGISTER, sums, *_as_bytes(builder, codes, values))


def _portable_dot(builder: Builder, values: Ir, codes: Ir, sums: Ir) -> Ir:
    """Written as sums of pairs of 16-bit products, for which most processors have instructions."""
    count = HALF_REGISTER.count
    wide, eight = ir.VectorType(I32, count), filled(HALF_REGISTER, 8)
    codes, values = builder.bitcast(codes, HALF_REGISTER), builder.bitcast(values, HALF_REGISTER)
    even = builder.shl(codes, eight), builder.shl(values, eight)
    for raised_codes, raised_values in (even, (codes, values)):
        products = builder.mul(
            builder.sext(builder.lshr(raised_codes, eight), wide),
            builder.sext(builder.ashr(raised_values, eight), wide),
        )
        pairs = (
            shuffle(builder, products, products, [*range(start, count, 2)]) for start in (0, 1)
        )
        sums = builder.add(sums, builder.add(*pairs))
    return sums


_DOTS = {
    ByteDot.PORTABLE: _portable_dot,
    ByteDot.MADDUBS: _widened_maddubs,
    ByteDot.VNNI: _vpdpbusd,
    ByteDot.SDOT: _sdot,
}


def _emit_smmla(builder: Builder, sums: dict[Cell, Ir], operands: Operands, steps: range) -> None:
    """`smmla` takes two rows, two columns and two steps, and its register is a square of sums.

    So two rows' registers are exchanged for two squares, and back at the end.
    """
    corners = [cell for cell in sums if cell[0] % 2 == 0]

    def exchange() -> None:
        for row, vector in corners:
            pair = sums[row, vector], sums[row + 1, vector]
            sums[row, vector] = shuffle(builder, *pair, [0, 1, 4, 5])
            sums[row + 1, vector] = shuffle(builder, *pair, [2, 3, 6, 7])

    def two_rows(step: int, row: int) -> Ir:
        both = register_of(I64)(None)
        for half in range(2):
            values = operands.values(row + half, step).load(I64)
            both = builder.insert_element(both, values, I32(half))
        return both

    name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
    exchange()
    for step in steps[::2]:
        lefts = {row: two_rows(step, row) for row, vector in corners if vector == 0}
        for vector in sorted({vector for _, vector in corners}):
            codes = operands.codes(step, vector), operands.codes(step + 1, vector)
            for half, order in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                columns = shuffle(builder, *codes, order)
                for row, left in lefts.items():
                    square = sums[row + half, vector]
                    square = call(
                        builder, name, WORD_REGISTER, square, *_as_bytes(builder, left, columns)
                    )
                    sums[row + half, vector] = pinned(builder, square)
    exchange()
