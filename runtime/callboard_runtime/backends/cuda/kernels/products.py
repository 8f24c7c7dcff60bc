"""A matrix product that sums each output over the inputs in order, however many rows there are."""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.blocks import load_weights
from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.rows import gated


@kernel
def multiply(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`x @ weight.T + bias`. If GATED, `weight` holds OUTPUTS gates and then as many ups.

    With a LAYOUT, `weight` is the arrays of a quantised matrix.
    """
    # Neighbouring programs share their weights, which are so read from memory only once.
    row_tiles = (rows + ROWS - 1) // ROWS
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    outputs = tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    column = outputs[None, :]
    depth = tl.arange(0, DEPTH)
    x_at = x + row * INPUTS + depth[None, :]
    weight_row = outputs.to(tl.int64)[:, None]
    present = weight_row < OUTPUTS
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        x_inside = row < rows
        if INPUTS % DEPTH != 0:
            x_inside &= (start + depth < INPUTS)[None, :]
        inputs = tl.load(x_at, x_inside, other=0.0)
        tile = load_weights(weight, weight_row, present, start, INPUTS, LAYOUT, COLUMNS, DEPTH)
        total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total)
        if GATED:
            up_row = weight_row + OUTPUTS
            tile = load_weights(weight, up_row, present, start, INPUTS, LAYOUT, COLUMNS, DEPTH)
            up = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), up)
        x_at += DEPTH
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + column, column < OUTPUTS).to(tl.float32)
    if GATED:
        total = gated(total, up)
    inside = (row < rows) & (column < OUTPUTS)
    tl.store(out + row * OUTPUTS + column, total.to(out.dtype.element_ty), inside)
