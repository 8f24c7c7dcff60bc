"""Operations that treat each row by itself. A unit of work is a row."""

import math
from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import kernel
from callboard_runtime.backends.cpu.kernels.matmul import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.native import Pointer, copy_bytes, pointer
from callboard_runtime.backends.cpu.kernels.records import Output, Precision, Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    fma,
    load,
    load_widened,
    splat,
    store,
    times_sigmoid,
    total,
)
from callboard_runtime.models.ops import GELU_BEND, GELU_SLOPE


class Norm(NamedTuple):
    weight: int
    width: int
    eps: float


@kernel
def rms_norm(target: Pointer, x: Pointer, norm: Norm) -> None:
    squares, width, weight = splat(0.0), norm.width, pointer(norm.weight, np.float32)
    for i in range(0, width, LANES):
        values = load(x + i, width - i)
        squares = fma(values, values, squares)
    scale = 1 / math.sqrt(total(squares) / width + norm.eps)
    for i in range(0, width, LANES):
        store(target + i, load(x + i, width - i) * scale * load(weight + i), width - i)


class AddNorm(NamedTuple):
    residual: Rows
    delta: int
    """Rows like the residual's, or 0."""
    norm: Norm
    target: Rows


def add_norm(op: AddNorm, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    for row in range(share.first, share.end):
        residual = pointer(op.residual.address, np.float32) + row * op.residual.stride
        delta = pointer(op.delta, np.float32) + row * op.residual.stride
        for i in range(0, op.norm.width if op.delta else 0, LANES):
            store(residual + i, load(residual + i) + load(delta + i))
        target = pointer(op.target.address, precision.operand) + row * op.target.stride
        rms_norm(target, residual, op.norm)


class NormInPlace(NamedTuple):
    rows: Rows
    norm: Norm


def norm_in_place(op: NormInPlace, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    for row in range(share.first, share.end):
        x = pointer(op.rows.address, np.float32) + row * op.rows.stride
        rms_norm(x, x, op.norm)


class Activate(NamedTuple):
    sums: Rows
    """Of a gated matrix, in its panels' order."""
    target: Rows
    width: int
    is_gelu: bool


def activate(
    op: Activate, tick: Tick, share: Share, scratch: Pointer, precision: Precision
) -> None:
    """With SiLU, this gives the same bits as a matmul's own gate."""
    for row in range(share.first, share.end):
        sums = pointer(op.sums.address, np.float32) + row * op.sums.stride
        target = pointer(op.target.address, precision.operand) + row * op.target.stride
        for i in range(0, op.width, LANES):
            at = sums + (i + i // HALF_PANEL * HALF_PANEL)
            logit = gate = load(at)
            if op.is_gelu:
                logit = gate * fma(gate * gate, GELU_SLOPE * GELU_BEND, GELU_SLOPE)
            store(target + i, times_sigmoid(gate * load(at + HALF_PANEL), logit))


class Gate(NamedTuple):
    rows: Rows
    logits: Rows
    width: int


def gate(op: Gate, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    for row in range(share.first, share.end):
        logits = pointer(op.logits.address, np.float32) + row * op.logits.stride
        x = pointer(op.rows.address, precision.operand) + row * op.rows.stride
        for i in range(0, op.width, LANES):
            store(x + i, times_sigmoid(load_widened(x + i), load(logits + i)), op.width - i)


class KeepOutputs(NamedTuple):
    source: int
    target: int
    row_bytes: int


def keep_outputs(op: KeepOutputs, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    for output in range(share.first, share.end):
        row = pointer(tick.outputs, Output)[output].row
        copy_bytes(op.target + output * op.row_bytes, op.source + row * op.row_bytes, op.row_bytes)
