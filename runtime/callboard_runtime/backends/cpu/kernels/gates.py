"""Gates and norms that follow a product as steps of their own. A unit is a row."""

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import Element, entry_point, pointer
from callboard_runtime.backends.cpu.kernels.products import HALF_PANEL, times_sigmoid
from callboard_runtime.backends.cpu.kernels.records import OP
from callboard_runtime.backends.cpu.kernels.rows import rms_norm
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    fma,
    load,
    store,
    widen,
)
from callboard_runtime.models.ops import GELU_BEND, GELU_SLOPE


@entry_point(release_gil=False)
def activate(op_at: int, tick_at: int, row: int, scratch_at: int, operand: Element) -> None:
    """From the sums of a gated matrix. With SiLU, the same bits as the product's own gate gives."""
    op = pointer(op_at, OP)[0]
    sums = pointer(op.source, np.float32) + row * op.source_stride
    target = pointer(op.target, operand) + row * op.target_stride
    for i in range(0, op.width, LANES):
        at = sums + (i + i // HALF_PANEL * HALF_PANEL)
        gate, up = load(at), load(at + HALF_PANEL)
        logit = gate * fma(gate * gate, GELU_SLOPE * GELU_BEND, GELU_SLOPE) if op.is_gelu else gate
        store(target + i, times_sigmoid(gate * up, logit))


@entry_point(release_gil=False)
def gate(op_at: int, tick_at: int, row: int, scratch_at: int, operand: Element) -> None:
    op, wide = pointer(op_at, OP)[0], pointer(scratch_at, np.float32)
    logits = pointer(op.source, np.float32) + row * op.source_stride
    x = pointer(op.target, operand) + row * op.target_stride
    for i in range(0, op.width, LANES):
        for lane in range(LANES):
            wide[lane] = widen(x[i + lane])
        store(x + i, times_sigmoid(load(wide), load(logits + i)), op.width - i)


@entry_point(release_gil=False)
def norm(op_at: int, tick_at: int, row: int, scratch_at: int, operand: Element) -> None:
    op = pointer(op_at, OP)[0]
    x = pointer(op.target, np.float32) + row * op.target_stride
    rms_norm(x, x, pointer(op.weight, np.float32), op.width, op.eps)
