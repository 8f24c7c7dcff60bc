"""Matmuls with quantised weights, for which rows of activations are first quantised to int8."""

from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL
from callboard_runtime.backends.cpu.kernels.matmul import (
    LEAD_BYTES,
    Matmul,
    Streams,
    finish_row,
    portion_of,
    prefetch_from,
    prefetch_target,
    stored_at,
    tiles_in,
    top_of,
)
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    address_of,
    divide,
    divide_up,
    pointer,
)
from callboard_runtime.backends.cpu.kernels.quantized_format import (
    LARGEST_VALUE,
    SLAB,
    QuantizedFormat,
)
from callboard_runtime.backends.cpu.kernels.quantized_spans import unpack_span
from callboard_runtime.backends.cpu.kernels.quantized_tiles import (
    TILE_ROWS,
    multiply_packed,
    multiply_unpacked,
)
from callboard_runtime.backends.cpu.kernels.records import Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    counting_from,
    larger_magnitude,
    largest_magnitude,
    load_widened,
    splat,
    store,
    store_words,
    swap_neighbours,
    to_nearest,
    total_of_words,
    where,
)
from callboard_runtime.models.layout import BLOCK

# A thread's scratch memory, in floats. The slab has room for sub-scales and offsets of every 16.
_SPAN_SUMS = 0
_UNPACKED = _SPAN_SUMS + TILE_ROWS * PANEL
_SUMS = _UNPACKED + (SLAB // 4 + 3 * SLAB // 16) * PANEL


def scratch_floats(max_rows: int) -> int:
    return _SUMS + max_rows * PANEL


class Quantize(NamedTuple):
    source: Rows
    target: int
    inputs: int
    depth: int
    """The inputs, padded to whole spans."""


def quantize_rows(
    op: Quantize, tick: Tick, share: Share, scratch: Pointer, format: QuantizedFormat
) -> None:
    """A unit is a row."""
    for row in range(share.first, share.end):
        x = pointer(op.source.address, format.operand) + (share.first_row + row) * op.source.stride
        for first in range(0, op.depth, BLOCK):
            slab = divide(first, SLAB)
            target = op.target + (slab * share.rows + row) * format.row_bytes
            _quantize_block(x + first, op.inputs - first, target, first - slab * SLAB, format)


@inlined
def _load_inputs(x: Pointer, first: int, inputs: int) -> Vector:
    """A buffer's padding can hold anything."""
    if first + LANES <= inputs:
        return load_widened(x + first)
    return where(counting_from(first) < inputs, load_widened(x + first), 0.0)


@inlined
def _quantize_block(x: Pointer, inputs: int, slab: int, at: int, format: QuantizedFormat) -> None:
    """The scale is not finite if one of the values is not, and so neither are the sums."""
    scales = splat(0.0)
    for i in range(0, BLOCK, LANES):
        needed = _load_inputs(x, i, inputs) * (1 / LARGEST_VALUE)
        scales = larger_magnitude(scales, needed)
        if format.limits_pairs:
            scales = larger_magnitude(scales, needed + swap_neighbours(needed))
    scale = largest_magnitude(scales)
    inverse = np.float32(1) / max(scale, np.float32(1e-37))
    pointer(slab + SLAB, np.float32)[divide(at, BLOCK)] = scale

    # `vpmaddubsw` sums a word's first two bytes in its low half, and the others in its high half.
    halves = (counting_from(0) & 2) << 3
    for first in range(0, BLOCK, format.group):
        sums = counting_from(0) & 0
        for i in range(first, first + format.group, LANES):
            values = to_nearest(_load_inputs(x, i, inputs) * inverse)
            store_words(pointer(slab + at + i, np.int8), values)
            sums = sums + (values << halves)
        both = total_of_words(sums)
        low = np.int16(both)
        high, group = (both - low) >> 16, divide(at + first, format.group)
        if format.zero:
            start = -format.zero * (low + high)
            if format.narrow_steps:
                start = (-format.zero * low & 0xFFFF) | (-format.zero * high << 16)
            pointer(slab + format.starts_at, np.int32)[group] = start
        if format.has_offsets:
            pointer(slab + format.totals_at, np.float32)[group] = scale * np.float32(low + high)


@inlined
def _unpack_slab(source: Streams, target: Streams, spans: int, format: QuantizedFormat) -> None:
    for line in range(LINES):
        packed = source.address + line * source.stride
        unpacked = target.address + line * target.stride
        for span in range(spans):
            at = unpacked + span * format.unpacked_span_bytes
            unpack_span(packed + span * format.span_bytes, at, format)


def quantized_matmul(
    op: Matmul, tick: Tick, share: Share, scratch: Pointer, format: QuantizedFormat
) -> None:
    portion, weights = portion_of(op, share, TILE_ROWS), op.weights
    unpacks = format.is_worth_unpacking and portion.tiles > 1
    span_sums, strip_bytes = scratch + _SPAN_SUMS, SLAB // format.span * format.unpacked_span_bytes
    unpacked = Streams(address_of(scratch + _UNPACKED), strip_bytes)
    for panel in range(portion.first_panel, portion.end_panel):
        low, high = tiles_in(portion, panel)
        pace = divide_up(format.span_bytes, high - low)
        x = op.source.address + portion.top * format.row_bytes
        for first in range(0, weights.depth, SLAB):
            spans = divide(min(SLAB, weights.depth - first), format.span)
            slab_bytes, is_last = spans * format.span_bytes, first + SLAB >= weights.depth
            packed = stored_at(weights, panel, divide(first, format.span))
            if unpacks:
                _unpack_slab(packed, unpacked, spans, format)
            ahead = packed.address + (slab_bytes if portion.tiles > 1 else LEAD_BYTES)
            end_row = top_of(portion, low)
            for tile in range(low, high):
                row, end_row = end_row, top_of(portion, tile + 1)
                rows, top, sums = end_row - row, portion.top + row, scratch + (_SUMS + row * PANEL)
                for i in range(0, 0 if first else rows * PANEL, LANES):
                    store(sums + i, splat(0.0))
                if is_last:
                    prefetch_target(op, panel, top, top + rows)
                left = x + row * format.row_bytes
                prefetch = prefetch_from(op, portion, ahead + (tile - low) * spans * pace, pace)
                if unpacks:
                    multiply_unpacked(
                        rows, left, unpacked, spans, sums, span_sums, prefetch, format
                    )
                else:
                    multiply_packed(rows, left, packed, spans, sums, span_sums, prefetch, format)
                for each in range(rows if is_last else 0):
                    finish_row(op, panel, top + each, sums + each * PANEL, format.operand)
            x += share.rows * format.row_bytes
