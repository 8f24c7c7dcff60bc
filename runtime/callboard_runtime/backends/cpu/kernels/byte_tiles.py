"""The inner loop of quantised products: up to 6 rows of int8 times 64 columns of codes.

A line holds four consecutive codes for each of 16 columns. A group's products are summed exactly,
as integers, and then scaled and added to the float32 sums, group after group.
"""

from typing import Any

import attrs
from llvmlite import ir
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.machine import BYTE_DOT_LANES
from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I8,
    I16,
    I32,
    I64,
    Value,
    call,
    emit_prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.tiles import (
    LINES,
    PANEL,
    STEP_BYTES,
    TILE_ROWS,
    emit_for_each_row_count,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    FLOATS,
    LANES,
    WORDS,
    constant,
    emit_fma,
    emit_splat,
)

GROUP_WORDS = 3
"""After a quantised row's codes come, for each group: its scale, the integer that its sums start
from (which stands for the weights' zero), and the total of its values (for their offsets)."""
NIBBLE_ROWS = 2
"""Up to this many rows are quicker from packed 4-bit codes than from bytes written out first."""


@attrs.frozen
class _ByteTile:
    """All but the first two are 64-bit integers: addresses, strides in bytes, and counts."""

    builder: Any
    bits: int
    x: Any
    x_groups: Any
    x_stride: Any
    codes: Any
    group_stride: Any
    scales: Any
    groups: Any
    group_size: Any
    sums: Any
    sums_stride: Any
    ahead: Any
    pace: Any

    def emit(self, rows: int, lines: range) -> None:
        builder, per_word = self.builder, 8 // self.bits
        cells = {
            (row, j): cgutils.alloca_once(builder, WORDS) for row in range(rows) for j in lines
        }
        words = builder.udiv(self.group_size, I64(4 * per_word))
        builder.assume(builder.icmp_signed(">", words, I64(0)))
        ahead = cgutils.alloca_once_value(builder, self.ahead)
        with cgutils.for_range(builder, self.groups) as groups:
            group = groups.index
            about = self._at(self.x_groups, (group, 4 * GROUP_WORDS))
            x = self._at(self.x, (group, self.group_size))
            codes = self._at(self.codes, (group, self.group_stride))
            for (row, _), cell in cells.items():
                builder.store(self._of_row(self._at(about, (1, 4)), row, I32), cell)
            with cgutils.for_range(builder, words) as loop:
                packed = {}
                for j in lines:
                    at = self._at(codes, (loop.index, STEP_BYTES), (j, CACHE_LINE))
                    packed[j] = self._load(at, WORDS)
                    emit_prefetch(builder, self._at(builder.load(ahead), (j, self.pace)), level=1)
                builder.store(self._at(builder.load(ahead), (LINES, self.pace)), ahead)
                for part in range(per_word):
                    right = {j: self._part(word, part) for j, word in packed.items()}
                    at = self._at(x, (loop.index, 4 * per_word), (part, 4))
                    for (row, j), cell in cells.items():
                        left = self._of_row(at, row, I32)
                        builder.store(_dot_bytes(builder, right[j], left, builder.load(cell)), cell)
            self._add_to_sums(cells, group, about)

    def _add_to_sums(self, cells: dict[tuple[int, int], Any], group: Any, about: Any) -> None:
        builder = self.builder
        scales = {
            j: self._load(self._at(self.scales, (group, 4 * PANEL), (j, CACHE_LINE)), FLOATS)
            for row, j in cells
            if row == 0
        }
        x_scales: dict[int, Any] = {}
        totals = []
        for (row, j), cell in cells.items():
            if row not in x_scales:
                x_scales[row] = self._of_row(about, row, ir.FloatType())
            at = self._at(self.sums, (row, self.sums_stride), (j, CACHE_LINE))
            scaled = builder.fmul(builder.sitofp(builder.load(cell), FLOATS), scales[j])
            totals.append((emit_fma(builder, scaled, x_scales[row], self._load(at, FLOATS)), at))
        # All loads come first, since one that follows a store may have to wait for it.
        for total, at in totals:
            builder.store(total, builder.inttoptr(at, FLOATS.as_pointer()), align=4)

    def _part(self, word: Any, part: int) -> Any:
        if self.bits == 8:
            return word
        mask = constant((2**self.bits - 1) * 0x01010101)
        return self.builder.and_(self.builder.lshr(word, constant(part * self.bits)), mask)

    def _of_row(self, address: Any, row: int, kind: Any) -> Any:
        return emit_splat(self.builder, self._load(self._at(address, (row, self.x_stride)), kind))

    def _load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=4)

    def _at(self, address: Any, *terms: tuple[Any, Any]) -> Any:
        for term in terms:
            factors = (I64(factor) if isinstance(factor, int) else factor for factor in term)
            address = self.builder.add(address, self.builder.mul(*factors))
        return address


def _dot_bytes(builder: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
    if not BYTE_DOT_LANES:
        return _dot_bytes_portably(builder, unsigned, signed, sums)
    words, name = ir.VectorType(I32, BYTE_DOT_LANES), "llvm.x86.avx512.vpdpbusd"
    results = []
    for first in range(0, LANES, BYTE_DOT_LANES):
        lanes = words(list(range(first, first + BYTE_DOT_LANES)))
        parts = (builder.shuffle_vector(whole, whole, lanes) for whole in (sums, unsigned, signed))
        results.append(call(builder, f"{name}.{32 * BYTE_DOT_LANES}", words, *parts))
    return builder.shuffle_vector(results[0], results[-1], WORDS(list(range(LANES))))


def _dot_bytes_portably(builder: Any, unsigned: Any, signed: Any, sums: Any) -> Any:
    """Written as sums of pairs of 16-bit products, for which most processors have instructions."""
    halves, wide = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, 2 * LANES)
    eight = halves([I8.width] * 2 * LANES)
    unsigned, signed = builder.bitcast(unsigned, halves), builder.bitcast(signed, halves)
    even = builder.lshr(builder.shl(unsigned, eight), eight), builder.shl(signed, eight)
    for codes, raised in (even, (builder.lshr(unsigned, eight), signed)):
        values = builder.ashr(raised, eight)
        products = builder.mul(builder.sext(codes, wide), builder.sext(values, wide))
        first, second = (
            builder.shuffle_vector(products, products, WORDS(list(range(start, 2 * LANES, 2))))
            for start in (0, 1)
        )
        sums = builder.add(sums, builder.add(first, second))
    return sums


def _tile_primitive(bits: int, most_rows: int) -> Any:
    def multiply_codes(builder: Any, rows: Value, *arguments: Value) -> None:
        """Takes `_ByteTile`'s integers, and prefetches `pace` more bytes for each line read."""
        tile = _ByteTile(builder, bits, *(argument.integer(builder) for argument in arguments))
        emit_for_each_row_count(builder, rows, most_rows, tile.emit)

    return primitive(types.void)(multiply_codes)


multiply_bytes = _tile_primitive(8, TILE_ROWS)
multiply_nibbles = _tile_primitive(4, NIBBLE_ROWS)
