"""What float and quantised matmuls share: who computes which tiles, and what follows their sums.

A matrix is stored as *panels* of 64 columns (outputs), each contiguous over the whole depth
(inputs). A gated matrix's panel holds 32 columns of the gate and then the same 32 of `up`:

    | panel 0: columns 0..63, depth 0..K | panel 1: columns 64..127, depth 0..K | ...

A panel is multiplied a *slab* of its depth at a time, with one *tile* of rows after another, so
each weight comes from memory once.
"""

from typing import Any, NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    address_of,
    divide,
    divide_up,
    pointer,
    prefetch_to_write,
)
from callboard_runtime.backends.cpu.kernels.records import Rows, Share
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load, store, times_sigmoid

HALF_PANEL = PANEL // 2
_BAND_ROWS = 96


class Panels(NamedTuple):
    address: int
    panels: int
    panel_bytes: int
    depth: int
    """The inputs, padded to whole steps or spans."""
    step_bytes: int = 0
    """Of float weights, which tells how they are stored."""
    outlier_edges: int = 0
    outliers: int = 0
    """Only weights in 12 bits have them."""


class Matmul(NamedTuple):
    source: Rows
    target: Rows
    weights: Panels
    bias: int
    is_gated: bool
    following: Panels
    """The next matmul's weights, which the end of this one prefetches."""


class Portion(NamedTuple):
    """An item's part of a matmul: a run of one band's tiles, counted panel by panel."""

    top: int
    rows: int
    """The band's first row among the task's, and how many it has."""
    tiles: int
    first: int
    end: int
    first_panel: int
    end_panel: int
    weights_end: int
    afterwards: int
    """The weights that this thread is likely to read once it has reached `weights_end`."""


class Prefetch(NamedTuple):
    """What a tile fetches for later while it multiplies."""

    address: int
    pace: int
    """The bytes to move on by for each piece of the slab that it reads."""


@kernel
def portion_of(op: Matmul, share: Share, tile_rows: int) -> Portion:
    # With rows enough, threads take different ones, which then stay in their own caches.
    bands = max(1, min(share.threads, divide(share.rows, _BAND_ROWS)))
    while share.threads % bands or share.items % bands:
        bands -= 1
    parts = divide(share.items, bands)
    band = divide(share.item, parts)
    part, top = share.item - band * parts, divide(share.rows * band, bands)
    rows = divide(share.rows * (band + 1), bands) - top
    tiles, weights = divide_up(rows, tile_rows), op.weights
    first = divide(weights.panels * tiles * part, parts)
    end = divide(weights.panels * tiles * (part + 1), parts)
    first_panel = divide(first, tiles)
    end_panel = divide_up(end, tiles) if first < end else first_panel

    afterwards = weights_end = weights.address + end_panel * weights.panel_bytes
    per_thread = max(1, divide(share.items, share.threads))
    if (share.item + 1) % per_thread == 0:
        panel = divide(op.following.panels * max(0, part + 1 - per_thread), parts)
        afterwards = op.following.address + panel * op.following.panel_bytes
    return Portion(top, rows, tiles, first, end, first_panel, end_panel, weights_end, afterwards)


@inlined
def tiles_in(portion: Portion, panel: int) -> tuple[int, int]:
    before = panel * portion.tiles
    return max(0, portion.first - before), min(portion.tiles, portion.end - before)


@inlined
def top_of(portion: Portion, tile: int) -> int:
    """A tile's first row in its band. Tiles are about equal, since short ones are slow."""
    return int(divide(portion.rows * tile, portion.tiles))


@inlined
def upcoming(portion: Portion, address: int) -> int:
    """Where the thread's stream of weights will be, if it would have come to `address`."""
    beyond = address - portion.weights_end
    return address if beyond < 0 else portion.afterwards + beyond


@inlined
def prefetch_target(op: Matmul, panel: int, first_row: int, end_row: int) -> None:
    if op.is_gated:
        return
    for row in range(first_row, end_row):
        target = pointer(op.target.address, np.float32) + (row * op.target.stride + panel * PANEL)
        for i in range(0, PANEL, LANES):
            prefetch_to_write(target + i)


@inlined
def finish_row(op: Matmul, panel: int, row: int, sums: Pointer, operand: np.dtype[Any]) -> None:
    """Add the bias to a row of a panel's sums, apply the gate, and put it in the target."""
    if op.bias:
        bias = pointer(op.bias, np.float32) + panel * PANEL
        for i in range(0, PANEL, LANES):
            store(sums + i, load(sums + i) + load(bias + i))
    if op.is_gated:
        gated = pointer(op.target.address, operand)
        gated += row * op.target.stride + panel * HALF_PANEL
        for i in range(0, HALF_PANEL, LANES):
            gate, up = load(sums + i), load(sums + (HALF_PANEL + i))
            store(gated + i, times_sigmoid(gate * up, gate))
        return
    target = pointer(op.target.address, np.float32) + (row * op.target.stride + panel * PANEL)
    if address_of(target) != address_of(sums):
        for i in range(0, PANEL, LANES):
            store(target + i, load(sums + i))
