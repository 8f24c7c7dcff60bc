"""The gated delta rule, a token at a time and in float32, so that no chunking changes a bit.

A value head's state is its matrix, in panels of [key_dim][64 values], and then a ring with its
channels of the last few tokens, which the convolution reads.
"""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    address_of,
    copy_bytes,
    entry_point,
    inlined,
    kernel,
    pointer,
    prefetch,
)
from callboard_runtime.backends.cpu.kernels.products import times_sigmoid
from callboard_runtime.backends.cpu.kernels.records import OP, RUN, TICK
from callboard_runtime.backends.cpu.kernels.rows import rms_norm
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    fma,
    load,
    splat,
    store,
    total,
)
from callboard_runtime.models.config import DeltaNetConfig
from callboard_runtime.models.ops import UNIT_EPS


def head_floats(net: DeltaNetConfig) -> int:
    matrix = -(-net.value_dim // PANEL) * PANEL * net.key_dim
    return matrix + -(-net.taps * (2 * net.key_dim + net.value_dim) // LANES) * LANES


def scratch_floats(net: DeltaNetConfig) -> int:
    return head_floats(net) + 2 * net.key_dim + net.value_dim + PANEL


@entry_point(release_gil=False)
def recur(op_at: int, tick_at: int, unit: int, scratch_at: int, operand: Element) -> None:
    """A unit is one segment and one value head."""
    op, tick = pointer(op_at, OP)[0], pointer(tick_at, TICK)[0]
    run, head = pointer(tick.runs, RUN)[unit // op.heads], unit % op.heads
    key_dim, value_dim, floats = op.head_dim, op.value_width, op.head_stride // 4
    keys, key_head = op.kv_heads * key_dim, head // (op.heads // op.kv_heads)
    channels = 2 * keys + op.heads * value_dim
    slots = op.cache + head * op.head_stride
    state = pointer(slots + run.slot * op.page_stride, np.float32)
    scratch = pointer(scratch_at, np.float32)
    query = scratch + floats
    key, value = query + key_dim, query + 2 * key_dim
    padded = -(-value_dim // PANEL) * PANEL
    for i in range(0, 0 if run.position else floats, LANES):
        store(state + i, splat(0.0))

    for index in range(run.count):
        if index == run.kept_rows:  # The rest are drafts, which must leave no trace.
            copy_bytes(scratch_at, address_of(state), op.head_stride)
            state = scratch
        x = pointer(op.source, np.float32) + (run.row + index) * op.source_stride
        ring, position = state + padded * key_dim, run.position + index
        for part in range(3):
            size = key_dim if part < 2 else value_dim
            first = part * keys + (key_head if part < 2 else head) * size
            weights, target = pointer(op.weight, np.float32) + first, query + part * key_dim
            part_ring = ring + part * op.taps * key_dim
            _convolve(op, x + first, weights, channels, part_ring, position, target, size)
        _scale_to_length(query, key_dim, 1 / math.sqrt(key_dim))
        _scale_to_length(key, key_dim, 1.0)
        for i in range(value_dim, padded):
            value[i] = 0

        rates_at = x + (channels + op.heads * value_dim + head)
        strength = 1 / (1 + math.exp(-np.float64(rates_at[0])))
        step = np.float64(rates_at[op.heads]) + pointer(op.bias, np.float32)[head]
        softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        decay = math.exp(pointer(op.rates, np.float32)[head] * softplus)
        for i in range(0, padded, PANEL):
            panel = state + i * key_dim
            # The next head's matrix follows this one's ring.
            ahead = panel + PANEL * key_dim if i + PANEL < padded else state + floats
            _update(
                panel,
                address_of(ahead if index + 1 == run.count else panel),
                query,
                key,
                key_dim,
                value + i,
                decay,
                strength,
            )

        rms_norm(value, value, pointer(op.key_norm, np.float32), value_dim, op.eps)
        out = pointer(op.target, operand) + (
            (run.row + index) * op.target_stride + head * value_dim
        )
        for i in range(0, value_dim, LANES):
            z = load(x + (channels + head * value_dim + i), value_dim - i)
            store(out + i, times_sigmoid(load(value + i) * z, z), value_dim - i)
        if index + 1 == run.first_save_rows or index + 1 == run.second_save_rows:
            slot = run.first_save if index + 1 == run.first_save_rows else run.second_save
            copy_bytes(slots + slot * op.page_stride, address_of(state), op.head_stride)


@kernel
def _convolve(
    op: Record,
    x: Pointer,
    weights: Pointer,
    weight_stride: int,
    ring: Pointer,
    position: int,
    target: Pointer,
    size: int,
) -> None:
    """Put some of a token's channels into their ring, and give SiLU of their convolution."""
    newest = position % op.taps
    for i in range(0, size, LANES):
        left, sums, place = size - i, splat(0.0), newest
        store(ring + (newest * size + i), load(x + i, left), left)
        for tap in range(op.taps):
            place = place + 1 if place + 1 < op.taps else 0
            weight = load(weights + (tap * weight_stride + i), left)
            sums = fma(load(ring + (place * size + i), left), weight, sums)
        store(target + i, times_sigmoid(sums, sums), left)


@kernel
def _scale_to_length(x: Pointer, size: int, length: float) -> None:
    squares = splat(0.0)
    for i in range(0, size, LANES):
        values = load(x + i, size - i)
        squares = fma(values, values, squares)
    scale = length / math.sqrt(total(squares) + UNIT_EPS)
    for i in range(0, size, LANES):
        store(x + i, load(x + i, size - i) * scale, size - i)


@kernel
def _update(
    panel: Pointer,
    ahead: int,
    query: Pointer,
    key: Pointer,
    key_dim: int,
    value: Pointer,
    decay: float,
    strength: float,
) -> None:
    """Take a panel through one token, and replace its `value`s with what the query reads."""
    a = b = c = d = splat(0.0)
    for i in range(key_dim):
        row, k = panel + i * PANEL, key[i]
        a, b = fma(load(row), k, a), fma(load(row + LANES), k, b)
        c, d = fma(load(row + 2 * LANES), k, c), fma(load(row + 3 * LANES), k, d)
    delta_a = (load(value) - a * decay) * strength
    delta_b = (load(value + LANES) - b * decay) * strength
    delta_c = (load(value + 2 * LANES) - c * decay) * strength
    delta_d = (load(value + 3 * LANES) - d * decay) * strength
    a = b = c = d = splat(0.0)
    for i in range(key_dim):
        row, k, q = panel + i * PANEL, key[i], query[i]
        for line in range(0, PANEL, LANES):  # This pass leaves memory idle.
            prefetch(ahead + 4 * (i * PANEL + line))
        a = fma(_renew(row, decay, delta_a, k), q, a)
        b = fma(_renew(row + LANES, decay, delta_b, k), q, b)
        c = fma(_renew(row + 2 * LANES, decay, delta_c, k), q, c)
        d = fma(_renew(row + 3 * LANES, decay, delta_d, k), q, d)
    store(value, a)
    store(value + LANES, b)
    store(value + 2 * LANES, c)
    store(value + 3 * LANES, d)


@inlined
def _renew(at: Pointer, decay: float, delta: Vector, key: float) -> Vector:
    renewed = fma(load(at), decay, delta * key)
    store(at, renewed)
    return renewed
