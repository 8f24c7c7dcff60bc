"""The gated delta rule, a token at a time and in float32, so that no chunking changes a bit.

A value head's state is its matrix, and then rings with its channels of the last few tokens, which
the convolution reads:

    | panels of [key_dim][64 values] | [taps][key_dim] of q | the same of k | [taps][value_dim] |
"""

import math
from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    address_of,
    copy_bytes,
    pointer,
    prefetch,
)
from callboard_runtime.backends.cpu.kernels.records import Precision, Rows, Run, Share, Tick
from callboard_runtime.backends.cpu.kernels.rows import Norm, rms_norm
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    fma,
    load,
    splat,
    store,
    times_sigmoid,
    total,
)
from callboard_runtime.models.config import DeltaNetConfig
from callboard_runtime.models.ops import UNIT_EPS


def head_floats(net: DeltaNetConfig) -> int:
    matrix = -(-net.value_dim // PANEL) * PANEL * net.key_dim
    return matrix + -(-net.taps * (2 * net.key_dim + net.value_dim) // LANES) * LANES


def scratch_floats(net: DeltaNetConfig) -> int:
    return head_floats(net) + 2 * net.key_dim + net.value_dim + PANEL


class Recur(NamedTuple):
    source: Rows
    """Each holds q, k, v, z, b and a."""
    target: Rows
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    convolution: int
    rates: int
    step_biases: int
    norm: Norm
    states: int
    slot_bytes: int
    head_bytes: int


def recur(op: Recur, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    """A unit is one segment and one value head."""
    for unit in range(share.first, share.end):
        run = pointer(tick.runs.address, Run)[unit // op.value_heads]
        _recur_head(op, run, unit % op.value_heads, scratch, precision)


@inlined
def _recur_head(op: Recur, run: Run, head: int, scratch: Pointer, precision: Precision) -> None:
    key_dim, value_dim, floats = op.key_dim, op.value_dim, op.head_bytes // 4
    keys, key_head = op.key_heads * key_dim, head // (op.value_heads // op.key_heads)
    channels = 2 * keys + op.value_heads * value_dim
    slots = op.states + head * op.head_bytes
    state = pointer(slots + run.slot * op.slot_bytes, np.float32)
    query = scratch + floats
    key, value = query + key_dim, query + 2 * key_dim
    padded = -(-value_dim // PANEL) * PANEL
    for i in range(0, 0 if run.position else floats, LANES):
        store(state + i, splat(0.0))

    for index in range(run.rows):
        if index == run.kept_rows:  # The rest are drafts, which must leave no trace.
            copy_bytes(scratch, address_of(state), op.head_bytes)
            state = scratch
        x = pointer(op.source.address, np.float32) + (run.row + index) * op.source.stride
        ring, position = state + padded * key_dim, run.position + index
        for part in range(3):
            size = key_dim if part < 2 else value_dim
            first = part * keys + (key_head if part < 2 else head) * size
            weights, target = pointer(op.convolution, np.float32) + first, query + part * key_dim
            part_ring = ring + part * op.taps * key_dim
            _convolve(op, x + first, weights, channels, part_ring, position, target, size)
        _scale_to_length(query, key_dim, 1 / math.sqrt(key_dim))
        _scale_to_length(key, key_dim, 1.0)
        for i in range(value_dim, padded):
            value[i] = 0

        rates_at = x + (channels + op.value_heads * value_dim + head)
        strength = 1 / (1 + math.exp(-np.float64(rates_at[0])))
        step = np.float64(rates_at[op.value_heads]) + pointer(op.step_biases, np.float32)[head]
        softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
        decay = math.exp(pointer(op.rates, np.float32)[head] * softplus)
        for i in range(0, padded, PANEL):
            panel = state + i * key_dim
            # The next head's matrix follows this one's ring.
            ahead = panel + PANEL * key_dim if i + PANEL < padded else state + floats
            _update(
                panel,
                address_of(ahead if index + 1 == run.rows else panel),
                query,
                key,
                key_dim,
                value + i,
                decay,
                strength,
            )

        rms_norm(value, value, op.norm)
        out = pointer(op.target.address, precision.operand) + (
            (run.row + index) * op.target.stride + head * value_dim
        )
        for i in range(0, value_dim, LANES):
            z = load(x + (channels + head * value_dim + i), value_dim - i)
            store(out + i, times_sigmoid(load(value + i) * z, z), value_dim - i)
        if index + 1 == run.first_save_rows or index + 1 == run.second_save_rows:
            slot = run.first_save if index + 1 == run.first_save_rows else run.second_save
            copy_bytes(slots + slot * op.slot_bytes, address_of(state), op.head_bytes)


@kernel
def _convolve(
    op: Recur,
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
