"""Matmuls with float weights: float32, float16, bfloat16, or bfloat16 in 12 bits.

Tiles read plain steps. So while they work on one slab, they unpack the next from its 12 bits into
the other of two buffers, and prefetch the one after that:

    memory    ... | multiplied | unpacked now | prefetched now | ...
    scratch   | buffer 0 | buffer 1 | sums of a gated panel |
"""

from typing import NamedTuple

import numpy as np
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    I64,
    Address,
    Builder,
    Cursor,
    Ir,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import (
    LINES,
    PANEL,
    STEP_BYTES,
    TILE_ROWS,
    FloatTile,
    Lines,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.matmul import (
    Matmul,
    Panels,
    Portion,
    Prefetch,
    finish_row,
    portion_of,
    prefetch_target,
    tiles_in,
    top_of,
    upcoming,
)
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    Value,
    address_of,
    divide,
    divide_up,
    pointer,
    prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.records import Precision, Share, Tick
from callboard_runtime.backends.cpu.kernels.twelve_bit import (
    PACKED_STEP_BYTES,
    emit_unpack_step,
    first_outlier,
    restore_outliers,
    unpack_step,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load_halves, store

_SLAB_STEPS = 288
"""A slab stays in the L2 cache for all its tiles."""
_SHORT_SLAB_STEPS, _FEW_TILES = 16, 3
"""So few tiles do not hide the traffic to the L2 cache, and take slabs that fit the L1."""
_LEAD_BYTES, _MARGIN_BYTES = 12288, 4096
"""Prefetching keeps at least so far ahead of multiplying, and so far ahead of unpacking."""
_GATED_SUMS = 2 * _SLAB_STEPS * PANEL


def scratch_floats(max_rows: int) -> int:
    return _GATED_SUMS + max_rows * PANEL


class _Slab(NamedTuple):
    plain: int
    """The address of its plain steps."""
    first_step: int
    steps: int
    ahead: int
    """Where prefetching starts while it is multiplied."""
    next_packed: int
    next_plain: int
    next_steps: int
    """The steps to unpack meanwhile, from and to these addresses."""


class _Unpacking(NamedTuple):
    """What a tile unpacks: a step at step `due` of its own, and then one every `period`."""

    source: int
    target: int
    due: int
    period: int


def matmul(op: Matmul, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    portion, weights = portion_of(op, share, TILE_ROWS), op.weights
    x = pointer(op.source.address, precision.operand)
    x += (share.first_row + portion.top) * op.source.stride
    steps = divide(weights.depth, precision.stored_per_word)
    longest = _SLAB_STEPS if portion.tiles > _FEW_TILES else portion.tiles * _SHORT_SLAB_STEPS
    # Slabs are about equal, so that each takes long enough to prepare the next.
    length = divide_up(steps, divide_up(steps, longest))
    lead = max(length * weights.step_bytes + _MARGIN_BYTES, _LEAD_BYTES)
    buffer, other_buffer = address_of(scratch), address_of(scratch + length * PANEL)
    unpacked = 0
    for panel in range(portion.first_panel, portion.end_panel):
        sums, stride = scratch + _GATED_SUMS, PANEL
        if not op.is_gated:
            stride = op.target.stride
            sums = pointer(op.target.address, np.float32) + (portion.top * stride + panel * PANEL)
        outlier = first_outlier(weights, panel) if weights.outliers else 0
        for step in range(0, steps, length):
            count = min(length, steps - step)
            plain, outlier = read_slab(weights, panel, step, count, unpacked, outlier, buffer)
            start = weights.address + panel * weights.panel_bytes + step * weights.step_bytes
            end = start + count * weights.step_bytes
            unpacked = 0
            if weights.outliers and end < portion.weights_end:
                left_in_panel = steps - step - count
                unpacked = min(count, left_in_panel) if left_in_panel else count
            ahead = upcoming(portion, start + lead)
            slab = _Slab(plain, step, count, ahead, end, other_buffer, unpacked)
            _multiply_slab(op, portion, panel, slab, x, sums, stride, precision)
            buffer, other_buffer = other_buffer, buffer
        if op.bias or op.is_gated:
            low, high = tiles_in(portion, panel)
            for row in range(top_of(portion, low), top_of(portion, high)):
                finish_row(op, panel, portion.top + row, sums + row * stride, precision.operand)


@kernel
def read_slab(
    weights: Panels, panel: int, first: int, count: int, unpacked: int, outlier: int, buffer: int
) -> tuple[int, int]:
    """The address of some plain steps: in place, or in `buffer`, where some are `unpacked`.

    Takes the next of the panel's outliers, and returns the one after this slab's too.
    """
    start = weights.address + panel * weights.panel_bytes + first * weights.step_bytes
    if weights.step_bytes == STEP_BYTES:
        return start, outlier
    if weights.outliers:
        for step in range(unpacked, count):
            unpack_step(start + step * PACKED_STEP_BYTES, buffer + step * STEP_BYTES)
        return buffer, restore_outliers(weights, panel, first, count, outlier, buffer)
    for i in range(0, count * PANEL, LANES):
        prefetch(start + 2 * i + _MARGIN_BYTES)
        store(pointer(buffer, np.float32) + i, load_halves(start + 2 * i))
    return buffer, outlier


@inlined
def _multiply_slab(
    op: Matmul,
    portion: Portion,
    panel: int,
    slab: _Slab,
    x: Pointer,
    sums: Pointer,
    stride: int,
    precision: Precision,
) -> None:
    """Each tile does an even part of the prefetching and of the unpacking."""
    low, high = tiles_in(portion, panel)
    pace = divide_up(op.weights.step_bytes, LINES * (high - low))
    per_tile, unpacked = divide_up(slab.next_steps, high - low), 0
    x += slab.first_step * precision.stored_per_word
    end_row = top_of(portion, low)
    for tile in range(low, high):
        row, end_row = end_row, top_of(portion, tile + 1)
        if slab.first_step == 0:
            prefetch_target(op, panel, portion.top + row, portion.top + end_row)
        to_unpack = min(per_tile, slab.next_steps - unpacked)
        period = divide(slab.steps, max(to_unpack, 1))
        unpacking = _Unpacking(
            slab.next_packed + unpacked * PACKED_STEP_BYTES,
            slab.next_plain + unpacked * STEP_BYTES,
            slab.steps - to_unpack * period,
            period,
        )
        _multiply_tile(
            end_row - row,
            x + row * op.source.stride,
            op.source.stride,
            slab,
            sums + row * stride,
            stride,
            Prefetch(slab.ahead + (tile - low) * slab.steps * LINES * pace, pace),
            unpacking,
            precision,
        )
        unpacked += to_unpack


@primitive(types.void)
def _multiply_tile(
    builder: Builder,
    rows: Value,
    x: Value,
    x_stride: Value,
    slab: Value,
    sums: Value,
    sums_stride: Value,
    prefetching: Value,
    unpacking: Value,
    spec: Value,
) -> None:
    precision: Precision = spec.spec
    ahead, pace = Cursor.at(prefetching.field("address").address), prefetching.field("pace").integer
    source, target = (Cursor.at(unpacking.field(name).address) for name in ("source", "target"))
    due = cgutils.alloca_once_value(builder, unpacking.field("due").integer)

    def unpack_if_due(step: Ir) -> None:
        with builder.if_then(builder.icmp_signed("==", step, builder.load(due))):
            emit_unpack_step(builder, source.advance(PACKED_STEP_BYTES), target.advance(STEP_BYTES))
            builder.store(builder.add(step, unpacking.field("period").integer), due)

    def start_pass(first: Ir, count: int) -> Lines:
        start = slab.field("plain").address.plus(first, CACHE_LINE)

        def lines_at(step: Ir) -> list[Address]:
            if ISA.packs_12_bits and precision.stored_per_word == 2:
                unpack_if_due(step)
            for _ in range(count):
                ahead.advance(pace).prefetch(level=1)
            return [start.plus(step, STEP_BYTES) + line * CACHE_LINE for line in range(count)]

        return lines_at

    accumulate = builder.icmp_signed(">", slab.field("first_step").integer, I64(0))
    tile = FloatTile.of(spec, x, x_stride, sums, sums_stride)
    tile.emit(rows.integer, (I64(0), slab.field("steps").integer), accumulate, start_pass)
