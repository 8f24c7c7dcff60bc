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
)
from callboard_runtime.backends.cpu.kernels.panels import SLAB_FLOATS, multiply_floats
from callboard_runtime.backends.cpu.kernels.records import OP, Kind
from callboard_runtime.backends.cpu.kernels.tiles import (
    PANEL,
    TILE_ROWS,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    Vector,
    at_most,
    exp2,
    load,
    store,
)

HALF_PANEL = PANEL // 2
"""A gated matrix's panel holds this many columns of the gate, then as many of `up`."""
_BAND_ROWS = 96


def scratch_floats(max_rows: int) -> int:
    return 2 * SLAB_FLOATS + max_rows * PANEL


@inlined
def tiles_for(rows: int) -> int:
    return (rows + TILE_ROWS - 1) // TILE_ROWS


@inlined
def _bands(rows: int, items: int, threads: int) -> int:
    """With rows enough, threads take different ones, which then stay in their own caches."""
    bands = max(1, min(threads, rows // _BAND_ROWS))
    while threads % bands or items % bands:
        bands -= 1
    return bands


@kernel
def multiply(
    op: Record,
    step: Record,
    item: int,
    threads: int,
    scratch: Pointer,
    stored: Element,
    operand: Element,
) -> None:
    """Compute an item's even share of its band's tiles, counted panel by panel."""
    bands = _bands(step.count, step.items, threads)
    shares = step.items // bands
    band, share = item // shares, item % shares
    top = step.count * band // bands
    rows = step.count * (band + 1) // bands - top
    tiles = tiles_for(rows)
    all_tiles = op.width // PANEL * tiles
    first, end = all_tiles * share // shares, all_tiles * (share + 1) // shares
    end_panel, gated = (end + tiles - 1) // tiles, op.kind == Kind.GATED_LINEAR

    afterwards = weights_end = op.weight + end_panel * op.panel_bytes
    per_thread = max(1, step.items // threads)
    if (item + 1) % per_thread == 0:
        following = pointer(op.next_product, OP)[0]
        panel = following.width // PANEL * max(0, share + 1 - per_thread) // shares
        afterwards = following.weight + panel * following.panel_bytes

    progress = 0, 0
    for panel in range(first // tiles, end_panel):
        low, high = max(0, first - panel * tiles), min(tiles, end - panel * tiles)
        stride = op.target_stride
        sums = pointer(op.target, np.float32) + (top * stride + panel * PANEL)
        if gated:
            sums, stride = scratch + 2 * SLAB_FLOATS, PANEL
        part = step.first + top, rows, tiles, low, high, panel
        if op.layout:
            ahead = (
                op.weight + (panel + 1) * op.panel_bytes if panel + 1 < end_panel else afterwards
            )
            multiply_blocks(op, *part, ahead, sums, stride, scratch)
        else:
            progress = multiply_floats(
                op, *part, weights_end, afterwards, sums, stride, scratch, progress, stored, operand
            )
        if op.bias or gated:
            for row in range(rows * low // tiles, rows * high // tiles):
                if op.bias:
                    _add_bias(sums + row * stride, pointer(op.bias, np.float32) + panel * PANEL)
                if gated:
                    at = (top + row) * op.target_stride + panel * HALF_PANEL
                    _apply_gate(sums + row * stride, pointer(op.target, operand) + at)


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
