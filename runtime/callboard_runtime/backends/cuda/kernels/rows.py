"""Kernels that work on each row alone. A program takes a tile of ROWS by COLUMNS."""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.blocks import load_weights
from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import RESULT_WORDS
from callboard_runtime.models import ops

_GELU_SLOPE, _GELU_BEND = tl.constexpr(ops.GELU_SLOPE), tl.constexpr(ops.GELU_BEND)


@kernel
def embed(
    table: tl.tensor,
    tokens: tl.tensor,
    previous_results: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    LAYOUT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    token = tl.load(tokens + row, row < rows, other=0)
    drawn = tl.load(previous_results + (-1 - token) * RESULT_WORDS, token < 0, other=0)
    token = tl.where(token < 0, drawn, token).to(tl.int64)
    start = tl.program_id(1) * COLUMNS
    embedding = load_weights(table, token, row < rows, start, WIDTH, LAYOUT, ROWS, COLUMNS)
    tl.store(out + row * WIDTH + column, embedding.to(tl.float32), inside)


@kernel
def gather(
    x: tl.tensor,
    sources: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(sources + row, row < rows, other=0).to(tl.int64)
    tl.store(out + row * WIDTH + column, tl.load(x + source * WIDTH + column, inside), inside)


@kernel
def add_norm(
    residual: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The tile must span whole rows. `delta` may be None."""
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    gain = tl.load(weight + column, column < WIDTH).to(tl.float32)
    x = tl.load(residual + at, inside, other=0.0).to(tl.float32)
    if delta is not None:
        x += tl.load(delta + at, inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x, inside)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)
    tl.store(out + at, (x * scale[:, None] * gain).to(out.dtype.element_ty), inside)


@kernel
def activate(
    gate_up: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    GELU: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    at = gate_up + row * (2 * WIDTH) + column
    gate, up = tl.load(at, inside).to(tl.float32), tl.load(at + WIDTH, inside).to(tl.float32)
    logit = gate * (_GELU_SLOPE + _GELU_SLOPE * _GELU_BEND * gate * gate) if GELU else gate
    activated = times_sigmoid(gate, logit) * up
    tl.store(out + row * WIDTH + column, activated.to(out.dtype.element_ty), inside)


@kernel
def gate_rows(
    logits: tl.tensor,
    x: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column, inside = _tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    value, logit = tl.load(x + at, inside), tl.load(logits + at, inside).to(tl.float32)
    tl.store(x + at, times_sigmoid(value.to(tl.float32), logit).to(value.dtype), inside)


@kernel
def times_sigmoid(value: tl.tensor, logit: tl.tensor) -> tl.tensor:
    return value / (1 + tl.exp(-logit))


@kernel
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return times_sigmoid(gate, gate) * up


@kernel
def _tile(
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row.to(tl.int64), column, (row < rows) & (column < WIDTH)
