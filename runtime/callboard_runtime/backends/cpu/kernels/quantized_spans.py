"""Reads a span's weights into registers, from where they are packed or from an unpacked slab.

Both readers give the same numbers, so a row's result does not depend on which one its tile has.
"""

import attrs
from numba.core import types

from callboard_runtime.backends.cpu.kernels.byte_dots import BYTE_REGISTER, HALF_REGISTER
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    I64,
    REGISTER_BYTES,
    Address,
    Builder,
    Ir,
    filled,
    loop,
    shuffle,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import (
    FLOAT_REGISTER,
    STRIP,
    VECTORS_PER_LINE,
    WORD_REGISTER,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.native import Value, primitive
from callboard_runtime.backends.cpu.kernels.quantized_format import QuantizedFormat
from callboard_runtime.models.layout import BLOCK, PLANES

BLOCK_STEPS = BLOCK // 4
"""Loops run over blocks of 32 inputs, within which every shift is a constant."""


def _in_each_byte(byte: int) -> Ir:
    return filled(WORD_REGISTER, int.from_bytes([byte] * 4, signed=True))


@attrs.frozen
class _Span:
    """A span of some strips. `vector` counts registers of columns through them."""

    builder: Builder
    format: QuantizedFormat
    strips: list[Address]

    def _words(self, at: int, vector: int, lane_bytes: int = 4) -> Address:
        strip, place = divmod(vector, VECTORS_PER_LINE)
        return self.strips[strip] + (at + place * ISA.lanes * lane_bytes)


class PackedSpan(_Span):
    def codes(self, block: Ir, step: int, vector: int) -> Ir:
        builder, format = self.builder, self.format
        low_bits, high_bits = PLANES[format.layout.bits]
        codes = self._plane(format.codes_at, low_bits, block, step, vector, 0)
        if high_bits:
            high_at = format.codes_at + low_bits * CACHE_LINE
            high = self._plane(high_at, high_bits, block, step, vector, low_bits)
            codes = builder.or_(codes, high)
        return builder.xor(codes, _in_each_byte(format.code_bias))

    def scales(self, vector: int) -> Ir:
        return self._halves(0, vector)

    def sub_scales(self, group: Ir, vector: int) -> Ir:
        """As int32s, or twice each as int16s where sums are narrow."""
        words = self._byte_of(self.format.sub_scales_at, group, vector)
        if not self.format.narrow_steps:
            return self._lowest_bytes(words)
        builder, as_bytes = self.builder, self.builder.bitcast(words, BYTE_REGISTER)
        copies = shuffle(builder, as_bytes, as_bytes, [i // 4 * 4 for i in range(REGISTER_BYTES)])
        halves = builder.ashr(builder.bitcast(copies, HALF_REGISTER), filled(HALF_REGISTER, 8))
        return builder.bitcast(halves, WORD_REGISTER)

    def offsets(self, group: Ir, vector: int) -> Ir:
        offsets, builder = self._halves(2 * STRIP, vector), self.builder
        if not self.format.has_sub_scales:
            return offsets
        steps = self._lowest_bytes(self._byte_of(self.format.sub_offsets_at, group, vector))
        return builder.fmul(offsets, builder.sitofp(steps, FLOAT_REGISTER))

    def _halves(self, at: int, vector: int) -> Ir:
        return self._words(at, vector, lane_bytes=2).load_halves(ISA.lanes)

    def _plane(self, at: int, bits: int, block: Ir, step: int, vector: int, to_bit: int) -> Ir:
        builder, (word, shift) = self.builder, divmod(step * bits, 8)
        block_bytes = self.format.layout.bits * CACHE_LINE
        address = self._words(at + word * CACHE_LINE, vector).plus(block, block_bytes)
        move = builder.lshr if shift > to_bit else builder.shl
        moved = move(address.load(WORD_REGISTER), filled(WORD_REGISTER, abs(shift - to_bit)))
        return builder.and_(moved, _in_each_byte((2**bits - 1) << to_bit))

    def _byte_of(self, at: int, group: Ir, vector: int) -> Ir:
        """Words whose lowest bytes are a group's. Reading off the words' edges saves a shift."""
        word, byte = self.builder.udiv(group, I64(4)), self.builder.urem(group, I64(4))
        return (self._words(at, vector).plus(word, CACHE_LINE) + byte).load(WORD_REGISTER)

    def _lowest_bytes(self, words: Ir) -> Ir:
        distance = filled(WORD_REGISTER, 24)
        return self.builder.ashr(self.builder.shl(words, distance), distance)


class UnpackedSpan(_Span):
    def codes(self, block: Ir, step: int, vector: int) -> Ir:
        return self._codes_at(block, step, vector).load(WORD_REGISTER)

    def scales(self, vector: int) -> Ir:
        return self._words(0, vector).load(FLOAT_REGISTER)

    def sub_scales(self, group: Ir, vector: int) -> Ir:
        return self._sub_scales_at(group, vector).load(WORD_REGISTER)

    def offsets(self, group: Ir, vector: int) -> Ir:
        return self._offsets_at(group, vector).load(FLOAT_REGISTER)

    def write(self, packed: PackedSpan) -> None:
        """Emit the unpacking of one strip."""
        format, vectors = self.format, VECTORS_PER_LINE
        for vector in range(vectors):
            self._words(0, vector).store(packed.scales(vector))
        with loop(self.builder, 0, format.groups) as group:
            for vector in range(vectors):
                if format.has_sub_scales:
                    self._sub_scales_at(group, vector).store(packed.sub_scales(group, vector))
                if format.has_offsets:
                    self._offsets_at(group, vector).store(packed.offsets(group, vector))
        with loop(self.builder, 0, format.span // BLOCK) as block:
            for vector in range(vectors):
                steps = [packed.codes(block, step, vector) for step in range(BLOCK_STEPS)]
                for step, codes in enumerate(steps):
                    self._codes_at(block, step, vector).store(codes)

    def _codes_at(self, block: Ir, step: int, vector: int) -> Address:
        at = self.format.unpacked_codes_at + step * CACHE_LINE
        return self._words(at, vector).plus(block, BLOCK_STEPS * CACHE_LINE)

    def _sub_scales_at(self, group: Ir, vector: int) -> Address:
        return self._words(CACHE_LINE, vector).plus(group, CACHE_LINE)

    def _offsets_at(self, group: Ir, vector: int) -> Address:
        return self._words(self.format.unpacked_offsets_at, vector).plus(group, CACHE_LINE)


@primitive(types.void)
def unpack_span(builder: Builder, source: Value, target: Value, spec: Value) -> None:
    """Of one strip."""
    packed = PackedSpan(builder, spec.spec, [source.address])
    UnpackedSpan(builder, spec.spec, [target.address]).write(packed)
