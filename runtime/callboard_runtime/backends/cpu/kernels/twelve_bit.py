"""Stores bfloat16 weights in 12 bits each, losing nothing. One request is bound by reading them.

Nearly all trained weights lie between 2**-15 and 2, where the exponent's upper 4 bits are 0111:

    a weight    high byte  s 0 1 1 1 e e e      low byte  e m m m m m m m

So a step's 128 weights take three lines, each in its own stream. Two hold low bytes, and one holds
the rest of both:

    | 64 low bytes | 64 more low bytes | 64 bytes of  s e'e'e's'e e e |    ' is the second line's

Bytes are in the order in which one instruction interleaves them into weights. The few weights with
other exponents are listed as *outliers*: an index in the panel, and below it the 4 bits to flip.
"""

from collections.abc import Iterator

import numpy as np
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
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, WORD_REGISTER
from callboard_runtime.backends.cpu.kernels.matmul import Panels, Streams, emit_stream
from callboard_runtime.backends.cpu.kernels.native import (
    Value,
    address_of,
    divide,
    pointer,
    prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, count_true, load_words

PACKED_STREAMS = 3
DROPPED, USUAL = 0x7800, 0x3800
"""The bits of a weight that are not stored, and what they are unless it is an outlier."""
_DROPPED_SHIFT = 11
_LINE_WEIGHTS = CACHE_LINE // 2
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


def _lines_of(streams: Value, step: Ir) -> list[Address]:
    return [emit_stream(streams, line).plus(step, CACHE_LINE) for line in range(LINES)]


def _places_of(low_line: int, at: int) -> list[int]:
    """Where in a plain step the weights lie whose low bytes are one register of a packed line."""
    return [2 * (low_line * CACHE_LINE + at) + start for start in (0, REGISTER_BYTES)]


def _in_step(lines: list[Address], place: int) -> Address:
    return lines[place // CACHE_LINE] + place % CACHE_LINE


def emit_kept_bits(
    builder: Builder, source: Value, step: Ir, dropped: int = 0
) -> Iterator[tuple[int, Ir]]:
    """Yield a step's registers of weights, which all get the same `dropped` bits, by place."""
    packed = _lines_of(source, step)
    for at in range(0, CACHE_LINE, REGISTER_BYTES):
        both = (packed[2] + at).load(WORD_REGISTER)
        for line, rest in enumerate((both, _rotate_left(builder, both, 4))):
            low = (packed[line] + at).load(_BYTE_REGISTER)
            high = builder.bitcast(_kept(builder, rest), _BYTE_REGISTER)
            high = builder.or_(high, filled(_BYTE_REGISTER, dropped >> 8))
            for half, place in enumerate(_places_of(line, at)):
                order = _INTERLEAVED[half * REGISTER_BYTES :][:REGISTER_BYTES]
                yield place, builder.bitcast(shuffle(builder, low, high, order), WORD_REGISTER)


def emit_unpack_step(builder: Builder, source: Value, target: Value, step: Ir) -> None:
    """Write out one step, but for its outliers. `source` and `target` are `Streams`."""
    plain = _lines_of(target, step)
    for place, words in emit_kept_bits(builder, source, step, USUAL):
        _in_step(plain, place).store(words)


@primitive(types.void)
def unpack_step(builder: Builder, source: Value, target: Value, step: Value) -> None:
    emit_unpack_step(builder, source, target, step.integer)


@primitive(types.void)
def _pack_step(builder: Builder, source: Value, target: Value, step: Value) -> None:
    plain, packed = _lines_of(source, step.integer), _lines_of(target, step.integer)
    for at in range(0, CACHE_LINE, REGISTER_BYTES):
        highs = []
        for line in range(2):
            a, b = (_in_step(plain, place).load(_BYTE_REGISTER) for place in _places_of(line, at))
            (packed[line] + at).store(shuffle(builder, a, b, _SEPARATED[:REGISTER_BYTES]))
            highs.append(shuffle(builder, a, b, _SEPARATED[REGISTER_BYTES:]))
        first, second = (_kept(builder, high) for high in highs)
        (packed[2] + at).store(builder.or_(first, _rotate_left(builder, second, 32 - 4)))


@inlined
def pack_step(plain: Streams, packed: Streams, step: int, outliers: int, count: int) -> int:
    """Pack a panel's step, adding its outliers to the `count` so far. Return the new count."""
    _pack_step(plain, packed, step)
    both = 0x0001_0001
    for line in range(LINES):
        weights = pointer(plain.address + line * plain.stride + step * CACHE_LINE, np.uint16)
        if count_true((load_words(weights) & DROPPED * both) == USUAL * both) == LANES:
            continue
        for i in range(_LINE_WEIGHTS):
            flips = ((weights[i] & DROPPED) ^ USUAL) >> _DROPPED_SHIFT
            if flips:
                index = (step * LINES + line) * _LINE_WEIGHTS + i
                pointer(outliers, np.uint32)[count] = index << 4 | flips
                count += 1
    return count


@inlined
def first_outlier(weights: Panels, panel: int) -> int:
    edges = pointer(weights.outlier_edges, np.int64) + panel
    prefetch(edges + 8)
    return int(edges[0])


@inlined
def flip_outliers(
    weights: Panels, panel: int, first_step: int, steps: int, outlier: int, slab: Streams
) -> int:
    """Flip them in some plain steps. Takes and returns the next of the panel's outliers."""
    outliers = pointer(weights.outliers, np.uint32)
    last = pointer(weights.outlier_edges, np.int64)[panel + 1]
    end = (first_step + steps) * 2 * PANEL
    prefetch(address_of(outliers + (outlier + 2 * LANES)))
    while outlier < last and outliers[outlier] >> 4 < end:
        index = np.int64(outliers[outlier] >> 4)
        step, line = divide(index, 2 * PANEL) - first_step, divide(index, _LINE_WEIGHTS) % LINES
        unpacked = pointer(slab.address + line * slab.stride + step * CACHE_LINE, np.uint16)
        unpacked[index % _LINE_WEIGHTS] ^= (outliers[outlier] & 15) << _DROPPED_SHIFT
        outlier += 1
    return outlier
