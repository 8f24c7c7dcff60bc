"""Vectors of 16 lanes as Numba values, with operators. LLVM fits them to the processor's registers.

Each operation rounds as written. Nothing is reordered or fused behind a kernel's back.
"""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import models, register_model

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.emitting import (
    BFLOAT,
    F32,
    I8,
    I16,
    I32,
    Builder,
    Ir,
    broadcast,
    call,
    emit_fma,
    filled,
    shuffle,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.native import Value, overload_operator, primitive

Vector: TypeAlias = Any

LANES = 16
LOG2_E = math.log2(math.e)
FLOATS, WORDS, HALVES, BYTES, BITS = (
    ir.VectorType(lane, LANES) for lane in (F32, I32, I16, I8, ir.IntType(1))
)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lane: Any) -> None:
        self.lane = lane
        super().__init__(f"vector({lane})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        lane = manager.lookup(kind.lane).get_value_type()
        super().__init__(manager, kind, ir.VectorType(lane, LANES))


floats, words, bits = VectorType(types.float32), VectorType(types.int32), VectorType(types.boolean)


def _constant(value: int) -> Ir:
    return filled(WORDS, value)


def _spread(builder: Builder, value: Value, kind: VectorType = floats) -> Ir:
    """A vector as it is, and a number in every lane."""
    if isinstance(value.kind, VectorType):
        return value.ir
    return broadcast(builder, value.to(kind.lane), LANES)


def _overload(function: Any, on_floats: str | None, on_words: str, compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and (right == left or isinstance(right, types.Number)):
            return bits if compares else left
        return None

    def lower(context: Any, builder: Builder, signature: Any, arguments: Any) -> Any:
        kind = signature.args[0]
        right = _spread(builder, Value(context, builder, arguments[1], signature.args[1]), kind)
        if compares:
            compare = builder.fcmp_ordered if kind == floats else builder.icmp_signed
            return compare(on_words, arguments[0], right)
        return getattr(builder, (kind == floats and on_floats) or on_words)(arguments[0], right)

    overload_operator(function, typer, [VectorType, types.Any], lower)


_overload(operator.add, "fadd", "add")
_overload(operator.sub, "fsub", "sub")
_overload(operator.mul, "fmul", "mul")
_overload(operator.truediv, "fdiv", "sdiv")
_overload(operator.and_, None, "and_")
_overload(operator.xor, None, "xor")
_overload(operator.lshift, None, "shl")
_overload(operator.rshift, None, "lshr")
for _function, _symbol in (
    (operator.lt, "<"),
    (operator.gt, ">"),
    (operator.ge, ">="),
    (operator.eq, "=="),
):
    _overload(_function, None, _symbol, compares=True)


# Making and converting


@primitive(floats)
def splat(builder: Builder, number: Value) -> Ir:
    return _spread(builder, number)


@primitive(words)
def counting_from(builder: Builder, first: Value) -> Ir:
    return builder.add(_spread(builder, first, words), WORDS(list(range(LANES))))


@primitive(bits)
def unpack_bits(builder: Builder, half_word: Value) -> Ir:
    return builder.bitcast(half_word.ir, BITS)


@primitive(lambda vector: words if vector == floats else floats)
def reinterpret(builder: Builder, vector: Value) -> Ir:
    return builder.bitcast(vector.ir, WORDS if vector.kind == floats else FLOATS)


@primitive(floats)
def to_floats(builder: Builder, vector: Value) -> Ir:
    return builder.sitofp(vector.ir, FLOATS)


@inlined
def to_nearest(x: Vector) -> Vector:
    """Integers, for x within 2**22. Unlike a conversion, it is defined for NaN."""
    return reinterpret(x + 1.5 * 2**23) - 0x4B400000


# Memory


def _first_lanes(builder: Builder, count: Value) -> Ir:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), _spread(builder, count, words))


def _is_whole(builder: Builder, count: Value) -> Ir:
    """Masked loads and stores are many times slower than whole ones on most processors."""
    return builder.icmp_signed(">=", count.integer, count.integer.type(LANES))


@primitive(floats)
def load(builder: Builder, source: Value, count: Value | None = None) -> Ir:
    """Read 16 float32s, or only the first `count` and zeros after them."""
    at = source.address
    if count is None:
        return at.load(FLOATS)
    result = cgutils.alloca_once(builder, FLOATS)
    with builder.if_else(_is_whole(builder, count), likely=True) as (whole, partial):
        with whole:
            builder.store(at.load(FLOATS), result)
        with partial:
            arguments = at.pointer, I32(4), _first_lanes(builder, count), FLOATS(None)
            builder.store(call(builder, "llvm.masked.load.v16f32.p0", FLOATS, *arguments), result)
    return builder.load(result)


@primitive(floats)
def load_widened(builder: Builder, source: Value) -> Ir:
    """Read 16 float32s or bfloat16s."""
    if not source.points_to_bfloat:
        return source.address.load(FLOATS)
    halves = builder.zext(source.address.load(HALVES), WORDS)
    return builder.bitcast(builder.shl(halves, _constant(16)), FLOATS)


@primitive(floats)
def load_halves(builder: Builder, source: Value) -> Ir:
    """Read 16 float16s."""
    return source.address.load_halves(LANES)


@primitive(words)
def load_words(builder: Builder, source: Value) -> Ir:
    return source.address.load(WORDS)


@primitive(types.void)
def store_words(builder: Builder, target: Value, vector: Value) -> None:
    """Write 16 integers, cut to the target's width."""
    lane = target.context.get_value_type(target.kind.element)
    target.address.store(builder.trunc(vector.ir, ir.VectorType(lane, LANES)))


@primitive(types.void)
def store(builder: Builder, target: Value, vector: Value, count: Value | None = None) -> None:
    """Write 16 numbers, or only the first `count`, rounded to the target's type."""
    value = _round_to_bfloat(builder, vector.ir) if target.points_to_bfloat else vector.ir
    at = target.address
    if count is None:
        at.store(value)
        return
    name = f"llvm.masked.store.v16{'i16' if target.points_to_bfloat else 'f32'}.p0"
    with builder.if_else(_is_whole(builder, count), likely=True) as (whole, partial):
        with whole:
            at.store(value)
        with partial:
            lanes = _first_lanes(builder, count)
            call(builder, name, ir.VoidType(), value, at.pointer, I32(2), lanes)


def _round_to_bfloat(builder: Builder, vector: Ir) -> Ir:
    if "avx512bf16" in ISA.features:
        name, kind = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES)
        return builder.bitcast(call(builder, name, kind, vector), HALVES)
    raw = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(raw, _constant(16)), _constant(1))
    nearest_even = builder.add(raw, builder.add(odd, _constant(0x7FFF)))
    return builder.trunc(builder.lshr(nearest_even, _constant(16)), HALVES)


@primitive(types.float32)
def widen(builder: Builder, stored: Value) -> Ir:
    """One stored number as a float32."""
    if stored.kind != types.uint16:
        return stored.ir
    return builder.bitcast(builder.shl(builder.zext(stored.ir, I32), I32(16)), F32)


# Arithmetic


@primitive(floats)
def fma(builder: Builder, a: Value, b: Value, c: Value) -> Ir:
    """`a * b + c`."""
    return emit_fma(builder, *(_spread(builder, value) for value in (a, b, c)))


@primitive(lambda condition, chosen, other: chosen)
def where(builder: Builder, condition: Value, chosen: Value, other: Value) -> Ir:
    return builder.select(condition.ir, chosen.ir, _spread(builder, other, chosen.kind))


@primitive(floats)
def at_least(builder: Builder, vector: Value, floor: Value) -> Ir:
    """The larger of each pair. A NaN in `vector` stays, and one in `floor` is ignored."""
    low = _spread(builder, floor)
    return builder.select(builder.fcmp_ordered(">", low, vector.ir), low, vector.ir)


@primitive(floats)
def at_most(builder: Builder, vector: Value, ceiling: Value) -> Ir:
    high = _spread(builder, ceiling)
    return builder.select(builder.fcmp_ordered("<", high, vector.ir), high, vector.ir)


def _partners(builder: Builder, vector: Ir, distance: int) -> Ir:
    return shuffle(builder, vector, vector, [lane ^ distance for lane in range(LANES)])


@primitive(floats)
def swap_neighbours(builder: Builder, vector: Value) -> Ir:
    return _partners(builder, vector.ir, 1)


def _fold(builder: Builder, vector: Ir, combine: Any) -> Ir:
    for distance in (8, 4, 2, 1):
        vector = combine(vector, _partners(builder, vector, distance))
    return builder.extract_element(vector, I32(0))


@primitive(types.float32)
def total(builder: Builder, vector: Value) -> Ir:
    return _fold(builder, vector.ir, builder.fadd)


@primitive(types.float32)
def largest(builder: Builder, vector: Value) -> Ir:
    return _fold(
        builder, vector.ir, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@primitive(floats)
def larger_magnitude(builder: Builder, magnitudes: Value, vector: Value) -> Ir:
    """Compared as integers, so that a NaN wins."""
    unsigned = builder.and_(builder.bitcast(vector.ir, WORDS), _constant(2**31 - 1))
    so_far = builder.bitcast(magnitudes.ir, WORDS)
    return builder.bitcast(call(builder, "llvm.smax.v16i32", WORDS, so_far, unsigned), FLOATS)


@primitive(types.float32)
def largest_magnitude(builder: Builder, magnitudes: Value) -> Ir:
    as_words = builder.bitcast(magnitudes.ir, WORDS)
    return builder.bitcast(call(builder, "llvm.vector.reduce.smax.v16i32", I32, as_words), F32)


@primitive(types.int32)
def total_of_words(builder: Builder, vector: Value) -> Ir:
    return call(builder, "llvm.vector.reduce.add.v16i32", I32, vector.ir)


@primitive(types.int64)
def count_true(builder: Builder, lanes: Value) -> Ir:
    return builder.zext(builder.ctpop(builder.bitcast(lanes.ir, I16)), ir.IntType(64))


@primitive(types.int64)
def first_true(builder: Builder, lanes: Value) -> Ir:
    """16 if there is none."""
    index = builder.cttz(builder.bitcast(lanes.ir, I16), ir.IntType(1)(0))
    return builder.zext(index, ir.IntType(64))


_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves a biased exponent in the low bits.


@inlined
def exp2(x: Vector) -> Vector:
    """For x up to 127, within 3e-7. Exactly 1 at 0, exactly 0 from -127 down, and NaN at NaN."""
    x = at_least(x, -127.0)
    shifted = x + _ROUNDER
    f = x - (shifted - _ROUNDER)
    series = fma(fma(f, 1.3266971e-3, 9.6754598e-3), f, 5.5507426e-2)
    series = fma(fma(fma(series, f, 2.4022122e-1), f, 6.9314694e-1), f, 1.0)
    return series * reinterpret(reinterpret(shifted) << 23)


@inlined
def times_sigmoid(value: Vector, logit: Vector) -> Vector:
    return value / (exp2(at_most(logit * -LOG2_E, 127.0)) + 1.0)


_SQRT_HALF_BITS = 0x3F3504F3


@inlined
def log2(x: Vector) -> Vector:
    """For positive, normal x."""
    raised = reinterpret(x) + (0x3F800000 - _SQRT_HALF_BITS)
    mantissa = reinterpret((raised & 0x7FFFFF) + _SQRT_HALF_BITS)  # from 1/sqrt(2) to sqrt(2)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    atanh = s * fma(fma(fma(square, 1 / 7, 1 / 5), square, 1 / 3), square, 1.0)
    return fma(atanh, 2 * LOG2_E, to_floats((raised >> 23) - 127))
