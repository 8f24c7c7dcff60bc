"""Stores bfloat16 weights in 12 bits each, losing nothing. One request is bound by reading them.

Nearly all trained weights lie between 2**-15 and 2, where the exponent's upper 4 bits are 0111:

    a weight    high byte  s 0 1 1 1 e e e      low byte  e m m m m m m m

So a step's 128 weights take three lines. Two hold low bytes, and one the rest of both:

    | 64 low bytes | 64 more low bytes | 64 bytes of  s e'e'e's'e e e |    ' is the second line's

Bytes are in the order in which one instruction interleaves them into weights. The few weights with
other exponents are listed as *outliers*: an index in the panel, and below it the 4 bits to flip.
"""

import numpy as np
from llvmlite import ir
from numba.core import types

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    I8,
    REGISTER_BYTES,
    Address,
    Builder,
    Ir,
    call,
    filled,
    register_of,
    shuffle,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL, STEP_BYTES, WORD_REGISTER
from callboard_runtime.backends.cpu.kernels.matmul import Panels
from callboard_runtime.backends.cpu.kernels.native import (
    Value,
    address_of,
    pointer,
    prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, count_true, load_words

PACKED_STEP_BYTES = 3 * CACHE_LINE
DROPPED, USUAL = 0x7800, 0x3800
"""The bits of a weight that are not stored, and what they are unless it is an outlier."""
_DROPPED_SHIFT = 11
_KEPT_HIGH = 0x87 * 0x01010101 - 2**32
_BYTE_REGISTER = register_of(I8)
_INTERLEAVED = [
    lane + half + byte + side
    for half in (0, 8)
    for lane in range(0, REGISTER_BYTES, 16)
    for byte in range(8)
    for side in (0, REGISTER_BYTES)
]
"""For each byte of two registers of weights, its place in one of low bytes and one of high."""
_SEPARATED = sorted(range(2 * REGISTER_BYTES), key=_INTERLEAVED.__getitem__)


def _rotate_left(builder: Builder, words: Ir, bits: int) -> Ir:
    name = f"llvm.fshl.v{WORD_REGISTER.count}i32"
    return call(builder, name, WORD_REGISTER, words, words, filled(WORD_REGISTER, bits))


def _kept(builder: Builder, high: Ir) -> Ir:
    return builder.and_(builder.bitcast(high, WORD_REGISTER), filled(WORD_REGISTER, _KEPT_HIGH))


def emit_unpack_step(builder: Builder, source: Address, target: Address) -> None:
    """Write out one step, but for its outliers."""
    usual = filled(WORD_REGISTER, (USUAL >> 8) * 0x01010101)
    for at in range(0, CACHE_LINE, REGISTER_BYTES):
        both = (source + (2 * CACHE_LINE + at)).load(WORD_REGISTER)
        for line, rest in enumerate((both, _rotate_left(builder, both, 4))):
            low = (source + (line * CACHE_LINE + at)).load(_BYTE_REGISTER)
            high = builder.bitcast(builder.or_(_kept(builder, rest), usual), _BYTE_REGISTER)
            for start in (0, REGISTER_BYTES):
                weights = shuffle(builder, low, high, _INTERLEAVED[start:][:REGISTER_BYTES])
                (target + (2 * (line * CACHE_LINE + at) + start)).store(weights)


@primitive(types.void)
def unpack_step(builder: Builder, source: Value, target: Value) -> None:
    emit_unpack_step(builder, source.address, target.address)


@primitive(types.void)
def _pack_step(builder: Builder, source: Value, target: Value) -> None:
    for at in range(0, CACHE_LINE, REGISTER_BYTES):
        highs = []
        for line in range(2):
            pair = ir.VectorType(I8, 2 * REGISTER_BYTES)
            weights = (source.address + 2 * (line * CACHE_LINE + at)).load(pair)
            low = shuffle(builder, weights, weights, _SEPARATED[:REGISTER_BYTES])
            (target.address + (line * CACHE_LINE + at)).store(low)
            highs.append(shuffle(builder, weights, weights, _SEPARATED[REGISTER_BYTES:]))
        first, second = (_kept(builder, high) for high in highs)
        both = builder.or_(first, _rotate_left(builder, second, 32 - 4))
        (target.address + (2 * CACHE_LINE + at)).store(both)


@inlined
def pack_step(source: int, step: int, panel: int, outliers: int, count: int) -> int:
    """Pack a panel's step, adding its outliers to the `count` so far. Return the new count."""
    _pack_step(source, panel + step * PACKED_STEP_BYTES)
    weights, both = pointer(source, np.uint16), 0x0001_0001
    for first in range(0, 2 * PANEL, 2 * LANES):
        if count_true((load_words(weights + first) & DROPPED * both) == USUAL * both) == LANES:
            continue
        for i in range(first, first + 2 * LANES):
            flips = ((weights[i] & DROPPED) ^ USUAL) >> _DROPPED_SHIFT
            if flips:
                pointer(outliers, np.uint32)[count] = (step * 2 * PANEL + i) << 4 | flips
                count += 1
    return count


@inlined
def first_outlier(weights: Panels, panel: int) -> int:
    edges = pointer(weights.outlier_edges, np.int64) + panel
    prefetch(edges + 8)
    return int(edges[0])


@inlined
def restore_outliers(
    weights: Panels, panel: int, first_step: int, steps: int, outlier: int, slab: int
) -> int:
    """Put right some unpacked steps. Takes and returns the next of the panel's outliers."""
    outliers = pointer(weights.outliers, np.uint32)
    last = pointer(weights.outlier_edges, np.int64)[panel + 1]
    unpacked, end = (
        pointer(slab - first_step * STEP_BYTES, np.uint16),
        (first_step + steps) * 2 * PANEL,
    )
    prefetch(address_of(outliers + (outlier + 2 * LANES)))
    while outlier < last and outliers[outlier] >> 4 < end:
        unpacked[outliers[outlier] >> 4] ^= (outliers[outlier] & 15) << _DROPPED_SHIFT
        outlier += 1
    return outlier
