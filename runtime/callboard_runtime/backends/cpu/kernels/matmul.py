"""What float and quantised matmuls share: who computes which tiles, and what follows their sums.

A matrix is cut into *panels* of 64 columns (outputs), and each panel into four *strips* of 16. A
strip is contiguous over the whole depth (inputs), and a panel's strips lie in four *streams*:

    stream 0  | panel 0: columns  0..15 | panel 1: columns 64..79 | ...
    stream 1  | panel 0: columns 16..31 | panel 1: columns 80..95 | ...
    stream 2  | ...

A core that follows four streams keeps more reads in flight, and on Zen 3 gets 10% to 40% more from
memory than with one.

A gated matrix's panel holds 32 columns of the gate and then the same 32 of `up`.

A panel is multiplied a *slab* of its depth at a time, with one *tile* of rows after another, so
each weight comes from memory once.
"""

from typing import Any, NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.emitting import Address, Ir
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    Value,
    address_of,
    divide,
    divide_up,
    pointer,
    prefetch_to_write,
)
from callboard_runtime.backends.cpu.kernels.records import Rows, Share
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load, store, times_sigmoid

HALF_PANEL = PANEL // 2
LEAD_BYTES = 512
"""How far prefetching keeps ahead of a lone tile, in each stream."""
_BAND_ROWS = 96


class Panels(NamedTuple):
    """Places and sizes are those in the first stream."""

    address: int
    panels: int
    panel_bytes: int
    step_bytes: int
    """Of a step of float weights, or of a span of quantised ones."""
    depth: int
    """The inputs, padded to whole steps or spans."""
    streams: int
    stream_bytes: int
    outlier_edges: int = 0
    outliers: int = 0
    """Only weights in 12 bits have them."""


class Streams(NamedTuple):
    """The same place in each stream, or in each strip of a buffer."""

    address: int
    stride: int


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
    """Where in the following matrix this thread is likely to go on, or 0 if it stays in this."""


class Prefetch(NamedTuple):
    """What a tile fetches for later while it multiplies."""

    start: Streams
    last_stream: int
    pace: int
    """The bytes to move on by for each step or span that it reads."""


def emit_stream(streams: Value, number: int | Ir) -> Address:
    """One of some `Streams`, in a primitive."""
    return streams.field("address").address.plus(number, streams.field("stride").integer)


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

    weights_end, afterwards = weights.address + end_panel * weights.panel_bytes, 0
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
def stored_at(weights: Panels, panel: int, step: int) -> Streams:
    address = weights.address + panel * weights.panel_bytes + step * weights.step_bytes
    return Streams(address, weights.stream_bytes)


@inlined
def prefetch_from(op: Matmul, portion: Portion, address: int, pace: int) -> Prefetch:
    """An address past the portion's end stands for the weights that come afterwards."""
    weights, beyond = op.weights, address - portion.weights_end
    if beyond >= 0 and portion.afterwards:
        weights, address = op.following, portion.afterwards + beyond
    return Prefetch(Streams(address, weights.stream_bytes), weights.streams - 1, pace)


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
