"""Vectors of 16 lanes as Numba values, with operators. LLVM fits them to the processor's registers.

Each operation rounds as written. Nothing is reordered or fused behind a kernel's back.
"""

import math
import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from callboard_runtime.backends.cpu.kernels.machine import HAS_BF16_DOT, HAS_FMA, HAS_HALF_FLOATS
from callboard_runtime.backends.cpu.kernels.native import (
    I8,
    I16,
    I32,
    Value,
    call,
    inlined,
    overload_operator,
    primitive,
)

Vector: TypeAlias = Any

LANES = 16
LOG2_E = math.log2(math.e)


class _BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


BFLOAT = _BFloatType()
FLOATS, WORDS, HALVES, BYTES, BITS = (
    ir.VectorType(lane, LANES) for lane in (ir.FloatType(), I32, I16, I8, ir.IntType(1))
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


def emit_splat(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(None)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, WORDS(None))


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    if HAS_FMA:
        return call(builder, "llvm.fma.v16f32", FLOATS, a, b, c)
    return builder.fadd(builder.fmul(a, b), c)


def constant(value: int) -> Any:
    return WORDS([value] * LANES)


def _spread(builder: Any, value: Value, kind: VectorType = floats) -> Any:
    """A vector as it is, and a number in every lane."""
    if isinstance(value.kind, VectorType):
        return value.ir
    return emit_splat(builder, value.to(builder, kind.lane))


def _overload(function: Any, on_floats: str | None, on_words: str, compares: bool = False) -> None:
    def typer(left: Any, right: Any) -> Any:
        if isinstance(left, VectorType) and (right == left or isinstance(right, types.Number)):
            return bits if compares else left
        return None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = signature.args[0]
        right = _spread(builder, Value(context, arguments[1], signature.args[1]), kind)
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
def splat(builder: Any, number: Value) -> Any:
    return _spread(builder, number)


@primitive(words)
def counting_from(builder: Any, first: Value) -> Any:
    return builder.add(_spread(builder, first, words), WORDS(list(range(LANES))))


@primitive(bits)
def unpack_bits(builder: Any, half_word: Value) -> Any:
    return builder.bitcast(half_word.ir, BITS)


@primitive(lambda vector: words if vector == floats else floats)
def reinterpret(builder: Any, vector: Value) -> Any:
    return builder.bitcast(vector.ir, WORDS if vector.kind == floats else FLOATS)


@primitive(floats)
def to_floats(builder: Any, vector: Value) -> Any:
    return builder.sitofp(vector.ir, FLOATS)


@inlined
def to_nearest(x: Vector) -> Vector:
    """Integers, for x within 2**22. Unlike a conversion, it is defined for NaN."""
    return reinterpret(x + 1.5 * 2**23) - 0x4B400000


# Memory


def _first_lanes(builder: Any, count: Value) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), _spread(builder, count, words))


@primitive(floats)
def load(builder: Any, source: Value, count: Value | None = None) -> Any:
    """Read 16 float32s, or only the first `count` and zeros after them."""
    at = builder.bitcast(source.ir, FLOATS.as_pointer())
    if count is None:
        return builder.load(at, align=4)
    lanes = _first_lanes(builder, count)
    return call(builder, "llvm.masked.load.v16f32.p0", FLOATS, at, I32(4), lanes, FLOATS(None))


@primitive(floats)
def load_widened(builder: Any, source: Value) -> Any:
    """Read 16 float32s or bfloat16s."""
    if not source.points_to_bfloat:
        return builder.load(builder.bitcast(source.ir, FLOATS.as_pointer()), align=4)
    halves = builder.load(builder.bitcast(source.ir, HALVES.as_pointer()), align=2)
    return builder.bitcast(builder.shl(builder.zext(halves, WORDS), constant(16)), FLOATS)


@primitive(floats)
def load_halves(builder: Any, address: Value) -> Any:
    """Read 16 float16s."""
    halves = builder.load(builder.inttoptr(address.integer(builder), HALVES.as_pointer()), align=2)
    if HAS_HALF_FLOATS:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
    # Multiplying corrects the exponent's bias, also for subnormal numbers.
    moved = builder.shl(builder.sext(halves, WORDS), constant(13))
    small = builder.bitcast(builder.and_(moved, constant(~0x70000000)), FLOATS)
    return builder.fmul(small, FLOATS([2.0**112] * LANES))


@primitive(floats)
def load_bytes(builder: Any, address: Value) -> Any:
    """Read 16 int8s."""
    at = builder.inttoptr(address.integer(builder), BYTES.as_pointer())
    return builder.sitofp(builder.load(at, align=1), FLOATS)


@primitive(types.void)
def store_bytes(builder: Any, target: Value, vector: Value) -> None:
    at = builder.bitcast(target.ir, BYTES.as_pointer())
    builder.store(builder.trunc(vector.ir, BYTES), at, align=1)


@primitive(types.void)
def store(builder: Any, target: Value, vector: Value, count: Value | None = None) -> None:
    """Write 16 numbers, or only the first `count`, rounded to the target's type."""
    value = _round_to_bfloat(builder, vector.ir) if target.points_to_bfloat else vector.ir
    at = builder.bitcast(target.ir, value.type.as_pointer())
    if count is None:
        builder.store(value, at, align=2)
    else:
        name = f"llvm.masked.store.v16{'i16' if target.points_to_bfloat else 'f32'}.p0"
        call(builder, name, ir.VoidType(), value, at, I32(2), _first_lanes(builder, count))


def _round_to_bfloat(builder: Any, vector: Any) -> Any:
    if HAS_BF16_DOT:
        name, kind = "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFLOAT, LANES)
        return builder.bitcast(call(builder, name, kind, vector), HALVES)
    raw = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(raw, constant(16)), constant(1))
    nearest_even = builder.add(raw, builder.add(odd, constant(0x7FFF)))
    return builder.trunc(builder.lshr(nearest_even, constant(16)), HALVES)


@primitive(types.float32)
def widen(builder: Any, stored: Value) -> Any:
    """One stored number as a float32."""
    if stored.kind != types.uint16:
        return stored.ir
    return builder.bitcast(builder.shl(builder.zext(stored.ir, I32), I32(16)), ir.FloatType())


# Arithmetic


@primitive(floats)
def fma(builder: Any, a: Value, b: Value, c: Value) -> Any:
    """`a * b + c`."""
    return emit_fma(builder, *(_spread(builder, value) for value in (a, b, c)))


@primitive(lambda condition, chosen, other: chosen)
def where(builder: Any, condition: Value, chosen: Value, other: Value) -> Any:
    return builder.select(condition.ir, chosen.ir, _spread(builder, other, chosen.kind))


@primitive(floats)
def at_least(builder: Any, vector: Value, floor: Value) -> Any:
    """The larger of each pair. A NaN in `vector` stays, and one in `floor` is ignored."""
    low = _spread(builder, floor)
    return builder.select(builder.fcmp_ordered(">", low, vector.ir), low, vector.ir)


@primitive(floats)
def at_most(builder: Any, vector: Value, ceiling: Value) -> Any:
    high = _spread(builder, ceiling)
    return builder.select(builder.fcmp_ordered("<", high, vector.ir), high, vector.ir)


def _fold(builder: Any, vector: Any, combine: Any) -> Any:
    for distance in (8, 4, 2, 1):
        partners = WORDS([lane ^ distance for lane in range(LANES)])
        vector = combine(vector, builder.shuffle_vector(vector, vector, partners))
    return builder.extract_element(vector, I32(0))


@primitive(types.float32)
def total(builder: Any, vector: Value) -> Any:
    return _fold(builder, vector.ir, builder.fadd)


@primitive(types.float32)
def largest(builder: Any, vector: Value) -> Any:
    return _fold(
        builder, vector.ir, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
    )


@primitive(types.float32)
def largest_magnitude(builder: Any, *vectors: Value) -> Any:
    """Compared as integers, so that a NaN wins."""
    pair = (builder.and_(builder.bitcast(v.ir, WORDS), constant(2**31 - 1)) for v in vectors)
    larger = call(builder, "llvm.umax.v16i32", WORDS, *pair)
    largest = call(builder, "llvm.vector.reduce.umax.v16i32", I32, larger)
    return builder.bitcast(largest, ir.FloatType())


@primitive(types.int32)
def total_of_words(builder: Any, vector: Value) -> Any:
    return call(builder, "llvm.vector.reduce.add.v16i32", I32, vector.ir)


@primitive(types.int64)
def count_true(builder: Any, lanes: Value) -> Any:
    return builder.zext(builder.ctpop(builder.bitcast(lanes.ir, I16)), ir.IntType(64))


@primitive(types.int64)
def first_true(builder: Any, lanes: Value) -> Any:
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
