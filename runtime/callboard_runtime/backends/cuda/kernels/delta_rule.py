"""The gated delta rule, for one segment and one value head a program, a token at a time.

The state stays in registers for the whole segment. In memory it is the head's matrix, and then
rings with its queries, keys and values of the last few tokens, which the convolution reads.
"""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import (
    RUN_POSITION,
    RUN_ROW,
    RUN_ROWS,
    RUN_WORDS,
    SAVES,
    SLOT,
)
from callboard_runtime.backends.cuda.kernels.rows import times_sigmoid
from callboard_runtime.models import ops

_UNIT_EPS = tl.constexpr(ops.UNIT_EPS)


@kernel
def recur(
    x: tl.tensor,
    runs: tl.tensor,
    slots: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    step_biases: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    EPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    RING: tl.constexpr,
) -> None:
    """`slots` is one layer's. KEYS, VALUES and RING are the three sizes before, as powers of 2."""
    run, head = runs + tl.program_id(0) * RUN_WORDS, tl.program_id(1)
    count, start = tl.load(run + RUN_ROWS), tl.load(run + RUN_POSITION)
    if count == 0:
        return
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    SIZE: tl.constexpr = KEY_DIM * VALUE_DIM + TAPS * (2 * KEY_DIM + VALUE_DIM)
    k, v, place = tl.arange(0, KEYS), tl.arange(0, VALUES), tl.arange(0, RING)[:, None]
    is_k, is_v = k < KEY_DIM, v < VALUE_DIM
    query_channel = head // (HEADS // KEY_HEADS) * KEY_DIM + k
    key_channel = KEY_HEADS * KEY_DIM + query_channel
    value_channel = 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + v

    matrix_at, in_matrix = k[:, None] * VALUE_DIM + v[None, :], is_k[:, None] & is_v[None, :]
    queries_at = KEY_DIM * VALUE_DIM + place * KEY_DIM + k[None, :]
    keys_at = queries_at + TAPS * KEY_DIM
    values_at = KEY_DIM * (VALUE_DIM + 2 * TAPS) + place * VALUE_DIM + v[None, :]
    in_keys, in_values = (place < TAPS) & is_k[None, :], (place < TAPS) & is_v[None, :]
    state = slots + (tl.load(run + SLOT).to(tl.int64) * HEADS + head) * SIZE
    matrix = tl.where(start > 0, tl.load(state + matrix_at, in_matrix, other=0.0), 0.0)
    queries = tl.where(start > 0, tl.load(state + queries_at, in_keys, other=0.0), 0.0)
    keys = tl.where(start > 0, tl.load(state + keys_at, in_keys, other=0.0), 0.0)
    values = tl.where(start > 0, tl.load(state + values_at, in_values, other=0.0), 0.0)
    rate, step_bias = tl.load(rates + head).to(tl.float32), tl.load(step_biases + head)
    gain = tl.load(norm + v, is_v, other=0.0).to(tl.float32)

    for index in range(count):
        row = (tl.load(run + RUN_ROW) + index).to(tl.int64)
        token = x + row * (CHANNELS + HEADS * (VALUE_DIM + 2))
        # The place that this token takes meets the last tap, and the one after it the first.
        tap = (place + TAPS - 1 - (start + index) % TAPS) % TAPS
        weights, is_new = convolution + tap * CHANNELS, (place < TAPS) & (tap == TAPS - 1)
        queries, query = _convolve(queries, token, weights, query_channel, is_k, in_keys, is_new)
        keys, key = _convolve(keys, token, weights, key_channel, is_k, in_keys, is_new)
        values, value = _convolve(values, token, weights, value_channel, is_v, in_values, is_new)
        query *= tl.rsqrt((tl.sum(query * query) + _UNIT_EPS) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key) + _UNIT_EPS)

        b = tl.load(token + CHANNELS + HEADS * VALUE_DIM + head).to(tl.float32)
        step = tl.load(token + CHANNELS + HEADS * (VALUE_DIM + 1) + head).to(tl.float32) + step_bias
        matrix *= tl.exp(rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
        matrix += key[:, None] * times_sigmoid(value - tl.sum(key[:, None] * matrix, 0), b)[None, :]
        read = tl.sum(query[:, None] * matrix, 0)

        z = tl.load(token + CHANNELS + head * VALUE_DIM + v, is_v, other=0.0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read) / VALUE_DIM + EPS) * gain * times_sigmoid(z, z)
        tl.store(out + (row * HEADS + head) * VALUE_DIM + v, read.to(out.dtype.element_ty), is_v)
        for field in range(SAVES, RUN_WORDS, 2):
            if tl.load(run + field) == index + 1:
                saved = slots + (tl.load(run + field + 1).to(tl.int64) * HEADS + head) * SIZE
                tl.store(saved + matrix_at, matrix, in_matrix)
                tl.store(saved + queries_at, queries, in_keys)
                tl.store(saved + keys_at, keys, in_keys)
                tl.store(saved + values_at, values, in_values)


@kernel
def _convolve(
    ring: tl.tensor,
    token: tl.tensor,
    weights: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    in_ring: tl.tensor,
    is_new: tl.tensor,
) -> tl.tensor:
    """The ring with a token's channels in it, and SiLU of its convolution."""
    new = tl.load(token + channel, is_channel, other=0.0).to(tl.float32)
    ring = tl.where(is_new, new[None, :], ring)
    sums = tl.sum(ring * tl.load(weights + channel[None, :], in_ring, other=0.0).to(tl.float32), 0)
    return ring, times_sigmoid(sums, sums)
