"""Multiplies rows with one panel of floats, a slab of its steps at a time.

Dot products leave some of a core's vector units idle. So while the tiles work on one slab, they
expand the next from its 12 bits, and prefetch the one after that.
"""

from typing import Any

from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Element,
    Pointer,
    Record,
    Value,
    address_of,
    emit_prefetch,
    inlined,
    kernel,
    pointer,
    prefetch,
    prefetch_to_write,
    primitive,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.squeeze import SQUEEZED_BYTES, emit_expand_step, expand
from callboard_runtime.backends.cpu.kernels.tiles import (
    LINES,
    PANEL,
    STEP_BYTES,
    Tile,
    emit_offset,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load_halves, store

SLAB_STEPS = 288
"""A slab stays in the L2 cache for all its tiles."""
SLAB_FLOATS = SLAB_STEPS * PANEL
_SHORT_SLAB_STEPS, _FEW_TILES = 16, 3
"""So few tiles do not hide the traffic to the L2 cache, and take slabs that fit the L1."""
_LEAD_BYTES, _MARGIN_BYTES = 12288, 4096
"""Prefetching keeps at least so far ahead of multiplying, and so far ahead of expanding."""


@inlined
def steps_of(op: Record, stored: Element) -> int:
    return int(op.depth * size_of(stored) // 4)


@inlined
def read_slab(
    op: Record, panel: int, first: int, count: int, progress: tuple[int, int], scratch: Pointer
) -> tuple[int, int]:
    """The address of some steps: in place, or written out into scratch from 12 bits or float16.

    `progress` is how many are written already, and the next patch, which is also returned.
    """
    start, (done, patch) = op.weight + panel * op.panel_bytes + first * op.step_bytes, progress
    if op.step_bytes == STEP_BYTES:
        return start, patch
    if op.patches:
        patch = expand(op, panel, first, done, count, patch, address_of(scratch))
    else:
        for i in range(0, count * PANEL, LANES):
            prefetch(start + 2 * i + _MARGIN_BYTES)
            store(scratch + i, load_halves(start + 2 * i))
    return address_of(scratch), patch


@primitive(types.void)
def _multiply_tile(
    builder: Any,
    rows: Value,
    x: Value,
    x_stride: Value,
    slab: Value,
    steps: Value,
    sums: Value,
    sums_stride: Value,
    accumulate: Value,
    *errands: Value,
) -> None:
    """Prefetch `pace` more bytes for each line read, and expand a step each `period` from `due`."""
    ahead, pace, source, target, period, due = (each.integer(builder) for each in errands)
    start = builder.ptrtoint(slab.ir, I64)
    due, source, target = (
        cgutils.alloca_once_value(builder, each) for each in (due, source, target)
    )

    def line(step: Any, j: int) -> Any:
        return emit_offset(builder, start, step, I64(STEP_BYTES), j * CACHE_LINE)

    def beside(step: Any, j: int) -> None:
        if j == 0 and slab.points_to_bfloat:
            with builder.if_then(builder.icmp_signed("==", step, builder.load(due))):
                emit_expand_step(builder, builder.load(source), builder.load(target))
                for cell, amount in (
                    (due, period),
                    (source, I64(SQUEEZED_BYTES)),
                    (target, I64(STEP_BYTES)),
                ):
                    builder.store(builder.add(builder.load(cell), amount), cell)
        lines_read = emit_offset(builder, I64(j), step, I64(LINES))
        emit_prefetch(builder, emit_offset(builder, ahead, lines_read, pace), level=1)

    Tile(builder, (x, x_stride), (sums, sums_stride), slab.points_to_bfloat).emit(
        rows, (I64(0), steps.integer(builder)), accumulate.ir, line, beside
    )


@kernel
def multiply_floats(
    op: Record,
    first_row: int,
    rows: int,
    tiles: int,
    low: int,
    high: int,
    panel: int,
    end: int,
    afterwards: int,
    sums: Pointer,
    stride: int,
    scratch: Pointer,
    progress: tuple[int, int],
    stored: Element,
    operand: Element,
) -> tuple[int, int]:
    """Multiply the tiles from `low` to `high`. Past `end`, the weights `afterwards` are next.

    Takes and returns how many steps of the next slab are expanded, and into which buffer.
    """
    x = pointer(op.source, operand) + first_row * op.source_stride
    steps, step_bytes = steps_of(op, stored), op.step_bytes
    # Slabs are about equal, so that each takes long enough to prepare the next.
    slabs = -(-steps // (SLAB_STEPS if tiles > _FEW_TILES else tiles * _SHORT_SLAB_STEPS))
    length, start = -(-steps // slabs), op.weight + panel * op.panel_bytes
    pace = -(-step_bytes // LINES // (high - low))
    lead = max(length * step_bytes + _MARGIN_BYTES, _LEAD_BYTES)
    (expanded, buffer), patch = progress, 0
    for step in range(0, steps, length):
        count = min(length, steps - step)
        weights, patch = read_slab(op, panel, step, count, (expanded, patch), scratch + buffer)
        ahead = start + lead
        if ahead >= end:
            ahead = afterwards + max(0, ahead - end - _MARGIN_BYTES)
        start, expanded, buffer = start + count * step_bytes, 0, length * PANEL - buffer
        wanted = min(count, steps - step - count or count) if op.patches and start < end else 0
        for tile in range(low, high):
            row, end_row = rows * tile // tiles, rows * (tile + 1) // tiles
            for each in range(row, row if step else end_row):
                for i in range(0, PANEL, LANES):
                    prefetch_to_write(sums + (each * stride + i))
            share = min(wanted - expanded, -(-wanted // (high - low)))
            period = count // max(share, 1)
            _multiply_tile(
                end_row - row,
                x + (row * op.source_stride + step * 4 // size_of(stored)),
                op.source_stride,
                pointer(weights, stored),
                count,
                sums + row * stride,
                stride,
                step > 0,
                ahead + (tile - low) * count * LINES * pace,
                pace,
                start + expanded * SQUEEZED_BYTES,
                address_of(scratch + (buffer + expanded * PANEL)),
                period,
                count - share * period,
            )
            expanded += share
    return expanded, buffer
