"""Operations that treat each row by itself. Rows are padded with zeros to whole panels."""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.blocks import read_column
from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    copy_bytes,
    inlined,
    kernel,
    pointer,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.panels import read_slab, steps_of
from callboard_runtime.backends.cpu.kernels.records import OUTPUT, RESULT
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    fma,
    load,
    splat,
    store,
    total,
    widen,
)

_EMBED_STEPS = 48


@kernel
def embed(op: Record, tick: Record, row: int, scratch: Pointer, stored: Element) -> None:
    """Read a column of a packed matrix, so that a tied head needs no second copy."""
    token = pointer(tick.tokens, np.int32)[row]
    if token < 0:
        token = pointer(tick.previous, RESULT)[~token].token
    steps, per_step = steps_of(op, stored), 4 // size_of(stored)
    target = pointer(op.target, np.float32) + row * op.target_stride
    if op.layout:
        read_column(op, token, target, scratch)
        return
    patch = 0
    for first in range(0, steps, _EMBED_STEPS):
        count = min(_EMBED_STEPS, steps - first)
        slab, patch = read_slab(op, token // PANEL, first, count, (0, patch), scratch)
        column = pointer(slab, stored) + token % PANEL * per_step
        for i in range(count * per_step):
            target[first * per_step + i] = widen(
                column[i // per_step * per_step * PANEL + i % per_step]
            )


@inlined
def rms_norm(target: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    squares = splat(0.0)
    for i in range(0, width, LANES):
        values = load(x + i, width - i)
        squares = fma(values, values, squares)
    scale = 1 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, LANES):
        store(target + i, load(x + i, width - i) * scale * load(weight + i), width - i)


@kernel
def add_norm(op: Record, row: int, operand: Element) -> None:
    residual = pointer(op.residual, np.float32) + row * op.source_stride
    if op.source:
        delta = pointer(op.source, np.float32) + row * op.source_stride
        for i in range(0, op.width, LANES):
            store(residual + i, load(residual + i) + load(delta + i))
    target = pointer(op.target, operand) + row * op.target_stride
    rms_norm(target, residual, pointer(op.weight, np.float32), op.width, op.eps)


@kernel
def keep_output(op: Record, tick: Record, output: int) -> None:
    row = pointer(tick.outputs, OUTPUT)[output].row
    copy_bytes(op.target + output * op.width, op.source + row * op.width, op.width)


@kernel
def copy_pages(op: Record, pairs: int, count: int, first_byte: int, end_byte: int) -> None:
    """Do every copy, in order, for one part of a page or a state."""
    copies, start = pointer(pairs, np.int32), op.cache + first_byte
    for i in range(count):
        source, target = copies[2 * i], copies[2 * i + 1]
        copy_bytes(
            start + target * op.page_stride, start + source * op.page_stride, end_byte - first_byte
        )
