"""Matrix products. A matrix is stored as panels of 64 columns, each contiguous."""

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    inlined,
    kernel,
    pointer,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.records import OP, Kind
from callboard_runtime.backends.cpu.kernels.squeeze import CHUNK_STEPS, SQUEEZED_WORDS, expand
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
    at_most,
    exp2,
    load,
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
def _step_bytes(op: Record) -> int:
    return 4 * (SQUEEZED_WORDS if op.chunks else PANEL)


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
    """Some steps of a panel, in place or expanded into scratch memory."""
    if op.chunks:
        expand(op, panel, step, count, scratch, streaming)
        return pointer(scratch, stored)
    return pointer(op.weight + (panel * steps_of(op, stored) + step) * STEP_BYTES, stored)


@inlined
def first_weights(op: Record, item: int, items: int, stored: Element) -> int:
    """Where the weights of one of an op's items begin."""
    return int(
        op.weight + op.width // PANEL * item // items * steps_of(op, stored) * _step_bytes(op)
    )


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
    steps, step_bytes, step_depth = steps_of(op, stored), _step_bytes(op), 4 // size_of(stored)
    slab_steps = CHUNK_STEPS if op.chunks and tiles <= _FEW_TILES else SLAB_STEPS
    afterwards = first_weights(pointer(op.next_product, OP)[0], item, items, stored)

    for panel in range(first // tiles, (end + tiles - 1) // tiles):
        low, high = max(0, first - panel * tiles), min(tiles, end - panel * tiles)
        sums, stride = pointer(op.target, np.float32) + panel * PANEL, op.target_stride
        if gated:
            sums, stride = scratch + SLAB_STEPS * PANEL, PANEL
        for step in range(0, steps, slab_steps):
            count = min(slab_steps, steps - step)
            slab = slab_of(op, panel, step, count, tiles == 1, scratch, stored)
            # Between them the tiles fetch the next slab, while they compute.
            start = op.weight + (panel * steps + step) * step_bytes
            ahead, pace = (
                start + count * step_bytes,
                (step_bytes // LINES + high - low - 1) // (high - low),
            )
            if tiles == 1 and not op.chunks:
                ahead = start + _STREAM_AHEAD
            elif step + count == steps and (panel + 1) * tiles >= end:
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
