"""A matrix product that sums each output over the inputs in order, however many rows there are."""

import triton.language as tl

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
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`x @ weight.T + bias`. If GATED, `weight` holds OUTPUTS gates and then as many ups."""
    # Neighbouring programs share their weights, which are so read from memory only once.
    row_tiles = (rows + ROWS - 1) // ROWS
    row = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    depth = tl.arange(0, DEPTH)
    x_at = x + row * INPUTS + depth[None, :]
    weight_at = weight + column.to(tl.int64) * INPUTS + depth[:, None]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    up = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for start in range(0, INPUTS, DEPTH):
        x_inside, weight_inside = row < rows, column < OUTPUTS
        if INPUTS % DEPTH != 0:
            x_inside &= (start + depth < INPUTS)[None, :]
            weight_inside &= (start + depth < INPUTS)[:, None]
        inputs = tl.load(x_at, x_inside, other=0.0)
        total = tl.dot(inputs, tl.load(weight_at, weight_inside, other=0.0), total)
        if GATED:
            up = tl.dot(inputs, tl.load(weight_at + OUTPUTS * INPUTS, weight_inside, other=0.0), up)
        x_at += DEPTH
        weight_at += DEPTH
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
        if GATED:
            up += tl.load(bias + OUTPUTS + column, column < OUTPUTS).to(tl.float32)
    if GATED:
        total = gated(total, up)
    inside = (row < rows) & (column < OUTPUTS)
    tl.store(out + row * OUTPUTS + column, total.to(out.dtype.element_ty), inside)
