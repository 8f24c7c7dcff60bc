"""Turns a checkpoint's rows into panels, while a model loads.

Each function takes a table with the address of a row for every column of some panels. It writes
them from `target` on in the first stream, and in others that are `stream_bytes` apart.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.compiling import entry_point, inlined
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    I32,
    Address,
    Builder,
    shuffle,
)
from callboard_runtime.backends.cpu.kernels.float_matmul import read_slab
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, STRIP
from callboard_runtime.backends.cpu.kernels.matmul import Panels, Streams
from callboard_runtime.backends.cpu.kernels.native import Pointer, Value, divide, pointer, primitive
from callboard_runtime.backends.cpu.kernels.twelve_bit import (
    first_outlier,
    pack_step,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    counting_from,
    load_words,
    store_words,
)

_SCRATCH_STRIDE = 129 * CACHE_LINE
"""Enough for a strip's span in any encoding."""
SCRATCH_BYTES = LINES * _SCRATCH_STRIDE
_STEPS_AT_ONCE = 16


class Move(NamedTuple):
    """Takes some bits from a word of a stored span to their place in a word of ours."""

    word: int
    left: int
    right: int
    """The two shifts, of which one is 0."""
    mask: int


class Field(NamedTuple):
    """A word of a packed span, or one of the float16s that it starts with."""

    end_move: int
    flips: int
    size: int


@primitive(types.void)
def _transpose_square(builder: Builder, rows: Value, start: Value, target: Value) -> None:
    """Write 8 words of 8 rows into 8 steps."""
    starts = [(rows.address + 8 * row).load(cgutils.voidptr_t) for row in range(8)]
    square = [(Address(builder, row) + start.integer).load(ir.VectorType(I32, 8)) for row in starts]
    for size in (1, 2, 4):  # Each round swaps the off-diagonal blocks of this size.
        upper = [8 + lane - size if lane & size else lane for lane in range(8)]
        for row in (row for row in range(8) if not row & size):
            pair = square[row], square[row + size]
            square[row] = shuffle(builder, *pair, upper)
            square[row + size] = shuffle(builder, *pair, [lane + size for lane in upper])
    for step, words in enumerate(square):
        (target.address + step * CACHE_LINE).store(words)


@inlined
def _transpose(rows: Pointer, start: int, steps: int, target: Streams) -> None:
    """Write `steps` words from byte `start` of 64 rows as so many steps."""
    whole = steps & -8
    for column in range(0, PANEL, 8):
        first = target.address + divide(column, STRIP) * target.stride + 4 * (column % STRIP)
        for step in range(0, whole, 8):
            _transpose_square(rows + column, start + 4 * step, first + step * CACHE_LINE)
        for step in range(whole, steps):
            words = pointer(first + step * CACHE_LINE, np.int32)
            for i in range(8):
                words[i] = pointer(rows[column + i] + start, np.int32)[step]


@entry_point(release_gil=True)
def pack_words(rows: int, panels: int, steps: int, target: int, stream_bytes: int) -> None:
    for panel in range(panels):
        table = pointer(rows, np.int64) + panel * PANEL
        for step in range(0, steps, _STEPS_AT_ONCE):
            lines = Streams(target + (panel * steps + step) * CACHE_LINE, stream_bytes)
            _transpose(table, 4 * step, min(_STEPS_AT_ONCE, steps - step), lines)


@entry_point(release_gil=True)
def pack_halves(rows: int, panels: int, steps: int, target: int, stream_bytes: int) -> None:
    for column in range(panels * PANEL):
        row = pointer(pointer(rows, np.int64)[column], np.uint16)
        stream = pointer(target + column // STRIP % LINES * stream_bytes, np.uint16)
        halves = stream + (column // PANEL * steps * STRIP + column % STRIP)
        for step in range(steps):
            halves[step * STRIP] = row[step]


@entry_point(release_gil=True)
def pack_twelve_bits(
    rows: int,
    panels: int,
    steps: int,
    target: int,
    stream_bytes: int,
    scratch: int,
    counts: int,
    outliers: int,
) -> int:
    """Also list the outliers, and how many each panel has. Return how many there are."""
    count = 0
    for panel in range(panels):
        table, before = pointer(rows, np.int64) + panel * PANEL, count
        packed = Streams(target + panel * steps * CACHE_LINE, stream_bytes)
        for first in range(0, steps, _STEPS_AT_ONCE):
            end = min(first + _STEPS_AT_ONCE, steps)
            _transpose(table, 4 * first, end - first, Streams(scratch, _SCRATCH_STRIDE))
            plain = Streams(scratch - first * CACHE_LINE, _SCRATCH_STRIDE)
            for step in range(first, end):
                count = pack_step(plain, packed, step, outliers, count)
        pointer(counts, np.int64)[panel] = count - before
    return count


@entry_point(release_gil=True)
def unpack_twelve_bits(weights_address: int, target: int, stream_bytes: int) -> None:
    weights = pointer(weights_address, Panels)[0]
    steps = weights.depth // 2
    for panel in range(weights.panels):
        plain = Streams(target + panel * steps * CACHE_LINE, stream_bytes)
        read_slab(weights, panel, 0, steps, 0, first_outlier(weights, panel), plain)


@entry_point(release_gil=True)
def pack_spans(
    rows: int,
    panels: int,
    spans: int,
    target: int,
    stream_bytes: int,
    scratch: int,
    stored_bytes: int,
    fields: int,
    field_count: int,
    moves: int,
) -> None:
    """Each span is `stored_bytes` of its row. Up to 31 bytes after a row are read, and not used."""
    stored_words = (stored_bytes + 31) >> 5 << 3
    for panel in range(panels):
        table = pointer(rows, np.int64) + panel * PANEL
        for span in range(spans):
            _transpose(table, span * stored_bytes, stored_words, Streams(scratch, _SCRATCH_STRIDE))
            first_move = 0
            for index in range(field_count):
                field, lines = pointer(fields, Field)[index], Streams(target, stream_bytes)
                _write_field(field, pointer(moves, Move), first_move, scratch, lines)
                first_move, target = field.end_move, target + field.size * STRIP


@inlined
def _write_field(
    field: Field, moves: Pointer, first_move: int, stored: int, target: Streams
) -> None:
    a = b = c = d = (counting_from(0) & 0) ^ field.flips
    for index in range(first_move, field.end_move):
        move = moves[index]
        words = stored + move.word * CACHE_LINE
        left, right, mask = move.left, move.right, move.mask
        a = a ^ (load_words(words) << left >> right & mask)
        b = b ^ (load_words(words + _SCRATCH_STRIDE) << left >> right & mask)
        c = c ^ (load_words(words + 2 * _SCRATCH_STRIDE) << left >> right & mask)
        d = d ^ (load_words(words + 3 * _SCRATCH_STRIDE) << left >> right & mask)
    for line, bits in enumerate((a, b, c, d)):
        if field.size == 2:
            store_words(pointer(target.address + line * target.stride, np.int16), bits)
        else:
            store_words(pointer(target.address + line * target.stride, np.int32), bits)
