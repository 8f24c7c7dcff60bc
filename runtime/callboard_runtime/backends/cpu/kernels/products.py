"""Matrix products. A matrix is stored as panels of 64 columns, each contiguous."""

import numpy as np

from callboard_runtime.backends.cpu.kernels.blocks import multiply_blocks
from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    prefetch,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.records import OP, Kind
from callboard_runtime.backends.cpu.kernels.squeeze import CHUNK_STEPS, expand
from callboard_runtime.backends.cpu.kernels.tiles import (
    LINES,
    PANEL,
    STEP_BYTES,
    TILE_ROWS,
    multiply_panel,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    Vector,
    at_most,
    exp2,
    load,
    load_halves,
    store,
)

HALF_PANEL = PANEL // 2
"""A gated matrix's panel holds this many columns of the gate, then as many of `up`."""
SLAB_STEPS = 16 * CHUNK_STEPS
"""A panel is multiplied a slab at a time, so that all its tiles find it in the L2 cache."""
_FEW_TILES = 8
"""Up to this many are quicker from slabs that fit the L1 cache."""
_STREAM_AHEAD = 4096


def scratch_floats(max_rows: int) -> int:
    return (SLAB_STEPS + max_rows) * PANEL


@inlined
def tiles_for(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS


@inlined
def steps_of(op: Record, stored: Element) -> int:
    return int(op.depth * size_of(stored) // 4)


@inlined
def slab_of(
    op: Record,
    panel: int,
    step: int,
    count: int,
    streaming: bool,
    scratch: Pointer,
    stored: Element,
) -> Pointer:
    """Some steps of a panel, in place, or expanded into scratch from 12 bits or float16."""
    start = op.weight + panel * op.panel_bytes + step * op.step_bytes
    if op.step_bytes == STEP_BYTES:
        return pointer(start, stored)
    if op.chunks:
        expand(op, panel, step, count, scratch, streaming)
    else:
        for i in range(0, count * PANEL, LANES):
            prefetch(start + 2 * i + _STREAM_AHEAD)
            store(scratch + i, load_halves(start + 2 * i))
    return pointer(scratch, stored)


@inlined
def first_weights(op: Record, item: int, items: int) -> int:
    """Where the weights of one of an op's items begin."""
    return int(op.weight + op.width // PANEL * item // items * op.panel_bytes)


@kernel
def multiply(
    op: Record,
    first_row: int,
    rows: int,
    item: int,
    items: int,
    scratch: Pointer,
    stored: Element,
    operand: Element,
) -> None:
    """Compute an item's even share of all tiles, counted panel by panel."""
    tiles = tiles_for(rows)
    all_tiles = op.width // PANEL * tiles
    first, end = all_tiles * item // items, all_tiles * (item + 1) // items
    gated = op.kind == Kind.GATED_LINEAR
    afterwards = first_weights(pointer(op.next_product, OP)[0], item, items)

    for panel in range(first // tiles, (end + tiles - 1) // tiles):
        low, high = max(0, first - panel * tiles), min(tiles, end - panel * tiles)
        sums, stride = pointer(op.target, np.float32) + panel * PANEL, op.target_stride
        if gated:
            sums, stride = scratch + SLAB_STEPS * PANEL, PANEL
        following = op.weight + (panel + 1) * op.panel_bytes
        if (panel + 1) * tiles >= end:
            following = afterwards
        share = first_row, rows, tiles, low, high, panel, following, sums, stride, scratch
        if op.layout:
            multiply_blocks(op, *share)
        else:
            _multiply_floats(op, *share, stored, operand)
        if op.bias or gated:
            for row in range(rows * low // tiles, rows * high // tiles):
                if op.bias:
                    _add_bias(sums + row * stride, pointer(op.bias, np.float32) + panel * PANEL)
                if gated:
                    at = row * op.target_stride + panel * HALF_PANEL
                    _apply_gate(sums + row * stride, pointer(op.target, operand) + at)


@kernel
def _multiply_floats(
    op: Record,
    first_row: int,
    rows: int,
    tiles: int,
    low: int,
    high: int,
    panel: int,
    afterwards: int,
    sums: Pointer,
    stride: int,
    scratch: Pointer,
    stored: Element,
    operand: Element,
) -> None:
    """Multiply the tiles from `low` to `high` with a panel. The weights `afterwards` are next."""
    x = pointer(op.source, operand) + first_row * op.source_stride
    steps, step_bytes, step_depth = steps_of(op, stored), op.step_bytes, 4 // size_of(stored)
    in_place = step_bytes == STEP_BYTES
    slab_steps = CHUNK_STEPS if not in_place and tiles <= _FEW_TILES else SLAB_STEPS
    for step in range(0, steps, slab_steps):
        count = min(slab_steps, steps - step)
        slab = slab_of(op, panel, step, count, tiles == 1, scratch, stored)
        # Between them the tiles fetch the next slab, while they compute.
        start = op.weight + panel * op.panel_bytes + step * step_bytes
        ahead, pace = (
            start + count * step_bytes,
            (step_bytes // LINES + high - low - 1) // (high - low),
        )
        if tiles == 1 and in_place:
            ahead = start + _STREAM_AHEAD
        elif step + count == steps:
            ahead = afterwards
        for tile in range(low, high):
            row, end_row = rows * tile // tiles, rows * (tile + 1) // tiles
            multiply_panel(
                end_row - row,
                x + (row * op.source_stride + step * step_depth),
                op.source_stride,
                slab,
                count,
                sums + row * stride,
                stride,
                step > 0,
                ahead + (tile - low) * count * LINES * pace,
                pace,
            )


@inlined
def _add_bias(sums: Pointer, bias: Pointer) -> None:
    for i in range(0, PANEL, LANES):
        store(sums + i, load(sums + i) + load(bias + i))


@inlined
def _apply_gate(sums: Pointer, target: Pointer) -> None:
    for i in range(0, HALF_PANEL, LANES):
        gate, up = load(sums + i), load(sums + (HALF_PANEL + i))
        store(target + i, times_sigmoid(gate * up, gate))


@inlined
def times_sigmoid(value: Vector, logit: Vector) -> Vector:
    return value / (exp2(at_most(logit * -LOG2_E, 127.0)) + 1.0)
