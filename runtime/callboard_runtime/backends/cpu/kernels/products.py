"""Matrix products. A matrix is stored as panels of 64 columns, each contiguous."""

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.records import OP, Kind
from callboard_runtime.backends.cpu.kernels.tiles import (
    PANEL,
    STEP_BYTES,
    TILE_ROWS,
    multiply_panel,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    at_most,
    exp2,
    load,
    store,
)

HALF_PANEL = PANEL // 2
"""A gated matrix's panel holds this many columns of the gate, then as many of `up`."""
_SLAB_STEPS = 1024
"""A panel is multiplied a slab at a time, so that all its tiles find it in the L2 cache."""
_STREAM_AHEAD = 4096


@inlined
def tiles_for(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS


@inlined
def panel_bytes(op: Record, stored: Element) -> int:
    return int(op.depth * PANEL * size_of(stored))


@inlined
def first_weights(op: Record, item: int, items: int, stored: Element) -> int:
    """Where the weights of one of an op's items begin."""
    return int(op.weight + op.width // PANEL * item // items * panel_bytes(op, stored))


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
    x = pointer(op.source, operand) + first_row * op.source_stride
    gated = op.kind == Kind.GATED_LINEAR
    steps = panel_bytes(op, stored) // STEP_BYTES
    step_depth = 4 // size_of(stored)
    afterwards = first_weights(pointer(op.next_product, OP)[0], item, items, stored)

    for panel in range(first // tiles, (end + tiles - 1) // tiles):
        low, high = max(0, first - panel * tiles), min(tiles, end - panel * tiles)
        sums, stride = pointer(op.target, np.float32) + panel * PANEL, op.target_stride
        if gated:
            sums, stride = pointer(scratch, np.float32), PANEL
        for step in range(0, steps, _SLAB_STEPS):
            count = min(_SLAB_STEPS, steps - step)
            slab = op.weight + (panel * steps + step) * STEP_BYTES
            # One tile just streams. Several fetch the next slab between them, while they compute.
            ahead, pace = slab + _STREAM_AHEAD, CACHE_LINE
            if tiles > 1:
                is_last = step + count == steps and (panel + 1) * tiles >= end
                ahead = afterwards if is_last else slab + count * STEP_BYTES
                pace = (CACHE_LINE + high - low - 1) // (high - low)
            for tile in range(low, high):
                row, end_row = rows * tile // tiles, rows * (tile + 1) // tiles
                multiply_panel(
                    end_row - row,
                    x + (row * op.source_stride + step * step_depth),
                    op.source_stride,
                    pointer(slab, stored),
                    count,
                    sums + row * stride,
                    stride,
                    step > 0,
                    ahead + (tile - low) * count * pace * (STEP_BYTES // CACHE_LINE),
                    pace,
                )
        if op.bias or gated:
            for row in range(rows * low // tiles, rows * high // tiles):
                if op.bias:
                    _add_bias(sums + row * stride, pointer(op.bias, np.float32) + panel * PANEL)
                if gated:
                    at = row * op.target_stride + panel * HALF_PANEL
                    _apply_gate(sums + row * stride, pointer(op.target, operand) + at)


@inlined
def _add_bias(sums: Pointer, bias: Pointer) -> None:
    for i in range(0, PANEL, LANES):
        store(sums + i, load(sums + i) + load(bias + i))


@inlined
def _apply_gate(sums: Pointer, target: Pointer) -> None:
    for i in range(0, HALF_PANEL, LANES):
        gate, up = load(sums + i), load(sums + (HALF_PANEL + i))
        store(target + i, gate * up / (exp2(at_most(gate * -LOG2_E, 127.0)) + 1.0))
