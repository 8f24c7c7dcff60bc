"""Turns a checkpoint's rows into panels, while a model loads.

Each function takes a table with the address of a row for every column of some panels.
"""

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.compiling import entry_point, inlined
from callboard_runtime.backends.cpu.kernels.emitting import I32, Address, Builder, shuffle
from callboard_runtime.backends.cpu.kernels.float_matmul import read_slab
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL, STEP_BYTES
from callboard_runtime.backends.cpu.kernels.matmul import Panels
from callboard_runtime.backends.cpu.kernels.native import Pointer, Value, pointer, primitive
from callboard_runtime.backends.cpu.kernels.twelve_bit import (
    PACKED_STEP_BYTES,
    first_outlier,
    pack_step,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    counting_from,
    load_words,
    store_words,
)

SCRATCH_BYTES = 128 * STEP_BYTES
"""Enough for one span of any encoding."""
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
        (target.address + step * STEP_BYTES).store(words)


@inlined
def _transpose(rows: Pointer, start: int, steps: int, target: int) -> None:
    """Write `steps` words from byte `start` of 64 rows as so many steps."""
    whole = steps & -8
    for column in range(0, PANEL, 8):
        for step in range(0, whole, 8):
            at = target + step * STEP_BYTES + 4 * column
            _transpose_square(rows + column, start + 4 * step, at)
    for step in range(whole, steps):
        words = pointer(target + step * STEP_BYTES, np.int32)
        for column in range(PANEL):
            words[column] = pointer(rows[column] + start, np.int32)[step]


@entry_point(release_gil=True)
def pack_words(rows: int, panels: int, steps: int, target: int) -> None:
    for panel in range(panels):
        table = pointer(rows, np.int64) + panel * PANEL
        for step in range(0, steps, _STEPS_AT_ONCE):
            count = min(_STEPS_AT_ONCE, steps - step)
            _transpose(table, 4 * step, count, target + (panel * steps + step) * STEP_BYTES)


@entry_point(release_gil=True)
def pack_halves(rows: int, panels: int, steps: int, target: int) -> None:
    for column in range(panels * PANEL):
        row = pointer(pointer(rows, np.int64)[column], np.uint16)
        halves = pointer(target, np.uint16) + (column // PANEL * steps * PANEL + column % PANEL)
        for step in range(steps):
            halves[step * PANEL] = row[step]


@entry_point(release_gil=True)
def pack_twelve_bits(
    rows: int, panels: int, steps: int, target: int, scratch: int, counts: int, outliers: int
) -> int:
    """Also list the outliers, and how many each panel has. Return how many there are."""
    count = 0
    for panel in range(panels):
        table, before = pointer(rows, np.int64) + panel * PANEL, count
        packed = target + panel * steps * PACKED_STEP_BYTES
        for first in range(0, steps, _STEPS_AT_ONCE):
            end = min(first + _STEPS_AT_ONCE, steps)
            _transpose(table, 4 * first, end - first, scratch)
            for step in range(first, end):
                plain = scratch + (step - first) * STEP_BYTES
                count = pack_step(plain, step, packed, outliers, count)
        pointer(counts, np.int64)[panel] = count - before
    return count


@entry_point(release_gil=True)
def unpack_twelve_bits(weights_address: int, target: int) -> None:
    weights = pointer(weights_address, Panels)[0]
    steps = weights.depth // 2
    for panel in range(weights.panels):
        plain = target + panel * steps * STEP_BYTES
        read_slab(weights, panel, 0, steps, 0, first_outlier(weights, panel), plain)


@entry_point(release_gil=True)
def pack_spans(
    rows: int,
    panels: int,
    spans: int,
    target: int,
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
            _transpose(table, span * stored_bytes, stored_words, scratch)
            first_move = 0
            for index in range(field_count):
                field = pointer(fields, Field)[index]
                _write_field(field, pointer(moves, Move), first_move, scratch, target)
                first_move, target = field.end_move, target + field.size * PANEL


@inlined
def _write_field(field: Field, moves: Pointer, first_move: int, stored: int, target: int) -> None:
    a = b = c = d = (counting_from(0) & 0) ^ field.flips
    for index in range(first_move, field.end_move):
        move = moves[index]
        words = pointer(stored + move.word * STEP_BYTES, np.int32)
        left, right, mask = move.left, move.right, move.mask
        a = a ^ (load_words(words) << left >> right & mask)
        b = b ^ (load_words(words + LANES) << left >> right & mask)
        c = c ^ (load_words(words + 2 * LANES) << left >> right & mask)
        d = d ^ (load_words(words + 3 * LANES) << left >> right & mask)
    for line, bits in enumerate((a, b, c, d)):
        if field.size == 2:
            store_words(pointer(target, np.int16) + line * LANES, bits)
        else:
            store_words(pointer(target, np.int32) + line * LANES, bits)
