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
    Ir,
    call,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import (
    LINES,
    PANEL,
    TILE_ROWS,
    FloatTile,
    Lines,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.matmul import (
    LEAD_BYTES,
    Matmul,
    Panels,
    Portion,
    Streams,
    emit_stream,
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
    Value,
    address_of,
    divide,
    divide_up,
    pointer,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.records import Precision, Share, Tick
from callboard_runtime.backends.cpu.kernels.single_row import multiply_row
from callboard_runtime.backends.cpu.kernels.twelve_bit import (
    emit_unpack_step,
    first_outlier,
    flip_outliers,
    unpack_step,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load_halves, store

_SLAB_STEPS = 288
"""A slab stays in the L2 cache for all its tiles."""
_SHORT_SLAB_STEPS, _FEW_TILES = 16, 3
"""So few tiles do not hide the traffic to the L2 cache, and take slabs that fit the L1."""
_GATED_SUMS = 2 * _SLAB_STEPS * PANEL


def scratch_floats(max_rows: int) -> int:
    return _GATED_SUMS + max_rows * PANEL


class _Slab(NamedTuple):
    plain: Streams
    first_step: int
    steps: int
    ahead: int
    """Where prefetching starts while it is multiplied."""
    next_packed: Streams
    next_plain: Streams
    next_steps: int
    """The steps to unpack meanwhile, from and to these places."""


class _Unpacking(NamedTuple):
    """What a tile unpacks: step `first` at step `due` of its own, then one every `period`."""

    first: int
    due: int
    period: int


def matmul(op: Matmul, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    portion = portion_of(op, share, TILE_ROWS)
    x = pointer(op.source.address, precision.operand)
    x += (share.first_row + portion.top) * op.source.stride
    if share.rows == 1 and op.weights.outliers:
        multiply_row(op, portion, x, scratch, precision)
    else:
        _multiply_rows(op, portion, x, scratch, precision)


@inlined
def _multiply_rows(
    op: Matmul, portion: Portion, x: Pointer, scratch: Pointer, precision: Precision
) -> None:
    weights, steps = op.weights, divide(op.weights.depth, precision.stored_per_word)
    longest = _SLAB_STEPS if portion.tiles > _FEW_TILES else portion.tiles * _SHORT_SLAB_STEPS
    # Slabs are about equal, so that each takes long enough to prepare the next.
    length = divide_up(steps, divide_up(steps, longest))
    buffer = Streams(address_of(scratch), length * CACHE_LINE)
    other_buffer = Streams(address_of(scratch + length * PANEL), length * CACHE_LINE)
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
            following = stored_at(weights, panel, step + count)
            unpacked = 0
            if weights.outliers and following.address < portion.weights_end:
                left_in_panel = steps - step - count
                unpacked = min(count, left_in_panel) if left_in_panel else count
            ahead = following.address + LEAD_BYTES
            slab = _Slab(plain, step, count, ahead, following, other_buffer, unpacked)
            _multiply_slab(op, portion, panel, slab, x, sums, stride, precision)
            buffer, other_buffer = other_buffer, buffer
        if op.bias or op.is_gated:
            low, high = tiles_in(portion, panel)
            for row in range(top_of(portion, low), top_of(portion, high)):
                finish_row(op, panel, portion.top + row, sums + row * stride, precision.operand)


@kernel
def read_slab(
    weights: Panels,
    panel: int,
    first: int,
    count: int,
    unpacked: int,
    outlier: int,
    buffer: Streams,
) -> tuple[Streams, int]:
    """Where some plain steps are: in place, or in `buffer`, which has some `unpacked` already.

    Takes the next of the panel's outliers, and returns the one after this slab's too.
    """
    stored = stored_at(weights, panel, first)
    if weights.outliers:
        for step in range(unpacked, count):
            unpack_step(stored, buffer, step)
        return buffer, flip_outliers(weights, panel, first, count, outlier, buffer)
    if weights.step_bytes == CACHE_LINE:
        return stored, outlier
    for i in range(0, count * LANES, LANES):
        for line in range(LINES):
            halves = load_halves(stored.address + line * stored.stride + 2 * i)
            store(pointer(buffer.address + line * buffer.stride, np.float32) + i, halves)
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
    pace = divide_up(op.weights.step_bytes, high - low)
    per_tile, unpacked = divide_up(slab.next_steps, high - low), 0
    x += slab.first_step * precision.stored_per_word
    end_row = top_of(portion, low)
    for tile in range(low, high):
        row, end_row = end_row, top_of(portion, tile + 1)
        if slab.first_step == 0:
            prefetch_target(op, panel, portion.top + row, portion.top + end_row)
        to_unpack = min(per_tile, slab.next_steps - unpacked)
        period = divide(slab.steps, max(to_unpack, 1))
        _multiply_tile(
            end_row - row,
            x + row * op.source.stride,
            op.source.stride,
            slab,
            sums + row * stride,
            stride,
            prefetch_from(op, portion, slab.ahead + (tile - low) * slab.steps * pace, pace),
            _Unpacking(unpacked, slab.steps - to_unpack * period, period),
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
    pace, last_stream = (prefetching.field(name).integer for name in ("pace", "last_stream"))
    due, next_step = (
        cgutils.alloca_once_value(builder, unpacking.field(name).integer)
        for name in ("due", "first")
    )

    def unpack_if_due(step: Ir) -> None:
        with builder.if_then(builder.icmp_signed("==", step, builder.load(due))):
            unpacked = builder.load(next_step)
            emit_unpack_step(builder, slab.field("next_packed"), slab.field("next_plain"), unpacked)
            builder.store(builder.add(unpacked, I64(1)), next_step)
            builder.store(builder.add(step, unpacking.field("period").integer), due)

    def start_pass(first: Ir, count: int) -> Lines:
        """A pass prefetches the streams that have its own lines' numbers."""
        numbers = [builder.add(first, I64(line)) for line in range(count)]
        lines = [emit_stream(slab.field("plain"), number) for number in numbers]
        streams = (call(builder, "llvm.umin.i64", I64, number, last_stream) for number in numbers)
        ahead = [emit_stream(prefetching.field("start"), stream) for stream in streams]

        def lines_at(step: Ir) -> list[Address]:
            if ISA.packs_12_bits and precision.stored_per_word == 2:
                unpack_if_due(step)
            for stream in ahead:
                stream.plus(step, pace).prefetch(level=1)
            return [line.plus(step, CACHE_LINE) for line in lines]

        return lines_at

    accumulate = builder.icmp_signed(">", slab.field("first_step").integer, I64(0))
    tile = FloatTile.of(spec, x, x_stride, sums, sums_stride)
    tile.emit(rows.integer, (I64(0), slab.field("steps").integer), accumulate, start_pass)
