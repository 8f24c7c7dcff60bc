"""Adds low-rank products to a base product, for one group of rows and a tile of columns a program.

Every program of a group computes the narrow middle for itself. That repeats a little work, and
saves a launch and a buffer that would bound the rank.
"""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import (
    GROUP_ROWS,
    GROUP_SCALE,
    GROUP_SIZE,
    GROUP_WORDS,
    MEMBERS,
    PAIRS_HIGH,
    PAIRS_LOW,
    RANK_TILE,
    load_float,
)


@kernel
def adapt(
    x: tl.tensor,
    groups: tl.tensor,
    column_tiles: tl.tensor,
    out: tl.tensor,
    first_part: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A column tile is its part, its first column in that and in `out`, and its width.

    An adapter has three int64s for each part: the addresses of `down` as [rank tiles, RANK_TILE,
    INPUTS] and of `up` as [outputs, rank tiles, RANK_TILE], and the number of those tiles.
    """
    group, tile = groups + tl.program_id(0) * GROUP_WORDS, column_tiles + tl.program_id(1) * 4
    size = tl.load(group + GROUP_SIZE)
    if size == 0:
        return
    low, high = tl.load(group + PAIRS_LOW).to(tl.int64), tl.load(group + PAIRS_HIGH).to(tl.int64)
    pairs = (high << 32 | low & 0xFFFFFFFF).to(tl.pointer_type(tl.int64))
    pair = pairs + (first_part + tl.load(tile)) * 3
    rank = tl.load(pair + 2).to(tl.int32) * RANK_TILE
    if rank == 0:
        return
    down = tl.multiple_of(tl.load(pair).to(tl.pointer_type(x.dtype.element_ty)), 16)
    up = tl.multiple_of(tl.load(pair + 1).to(tl.pointer_type(x.dtype.element_ty)), 16)
    member, column = tl.arange(0, GROUP_ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    row = tl.load(group + MEMBERS + member).to(tl.int64)
    is_column, scale = column < tl.load(tile + 3), load_float(group + GROUP_SCALE)
    up += (tl.load(tile + 1) + column).to(tl.int64) * rank

    added = tl.full((GROUP_ROWS, COLUMNS), 0.0, tl.float32)
    for first in range(0, rank, RANK_TILE):
        middle = first + tl.arange(0, RANK_TILE)
        hidden = tl.full((GROUP_ROWS, RANK_TILE), 0.0, tl.float32)
        for start in range(0, INPUTS, DEPTH):
            depth = start + tl.arange(0, DEPTH)
            inputs = tl.load(x + row * INPUTS + depth[None, :], depth[None, :] < INPUTS, other=0.0)
            down_at = down + middle[None, :] * INPUTS + depth[:, None]
            hidden = tl.dot(inputs, tl.load(down_at, depth[:, None] < INPUTS, other=0.0), hidden)
        ups = tl.load(up + middle[:, None], is_column, other=0.0)
        added = tl.dot((hidden * scale).to(ups.dtype), ups, added)
    at, inside = out + row * OUTPUTS + tl.load(tile + 2) + column, (member < size) & is_column
    tl.store(at, (tl.load(at, inside).to(tl.float32) + added).to(out.dtype.element_ty), inside)
