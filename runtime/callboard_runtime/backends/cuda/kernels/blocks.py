"""Loads tiles of weights. Quantised ones, as `models.blocks` has them, widen in registers."""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel


@kernel
def load_weights(
    weight: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[ROWS, DEPTH] weights from input `start` on. `row` and `inside` are [ROWS, 1].

    LAYOUT is None, or the padded inputs, the bits of both planes, the zero, the span and the group.
    """
    if LAYOUT is None:
        depth = start + tl.arange(0, DEPTH)[None, :]
        if INPUTS % DEPTH != 0:
            inside &= depth < INPUTS
        tile = tl.load(weight + row * INPUTS + depth, inside, other=0.0)
    else:
        tile = _widen(weight, row, inside, start, LAYOUT, ROWS, DEPTH)
    return tile


@kernel
def _widen(
    arrays: tl.tuple,
    row: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    PADDED: tl.constexpr = LAYOUT[0]
    GROUP: tl.constexpr = LAYOUT[5]
    codes = _plane(arrays[0], row, inside, start, PADDED, LAYOUT[1], ROWS, DEPTH)
    if LAYOUT[2]:
        codes |= _plane(arrays[1], row, inside, start, PADDED, LAYOUT[2], ROWS, DEPTH) << 4
    values = tl.reshape((codes - LAYOUT[3]).to(tl.float32), (ROWS, DEPTH // GROUP, GROUP))
    first = start + tl.arange(0, DEPTH // GROUP)[None, :] * GROUP
    inside &= first < PADDED
    values *= _factors(arrays[2], arrays[4], row, inside, first, PADDED, LAYOUT[4], GROUP)
    if arrays[3] is not None:
        values += _factors(arrays[3], arrays[5], row, inside, first, PADDED, LAYOUT[4], GROUP)
    return tl.reshape(values, (ROWS, DEPTH))


@kernel
def _plane(
    words: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    PER_WORD: tl.constexpr = 32 // BITS
    word = tl.multiple_of(start // PER_WORD, DEPTH // PER_WORD) + tl.arange(0, DEPTH // PER_WORD)
    if PADDED % DEPTH != 0:
        inside &= (word < PADDED // PER_WORD)[None, :]
    packed = tl.load(words + row * (PADDED // PER_WORD) + word[None, :], inside, other=0)
    place = tl.arange(0, PER_WORD)[None, None, :]
    codes = packed[:, :, None] >> (place % 4 * 8 + place // 4 * BITS) & (1 << BITS) - 1
    return tl.reshape(codes, (ROWS, DEPTH))


@kernel
def _factors(
    by_span: tl.tensor,
    steps: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    PADDED: tl.constexpr,
    SPAN: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    at = by_span + row * (PADDED // SPAN) + first // SPAN
    factors = tl.load(at, inside, other=0.0).to(tl.float32)
    if steps is not None:
        at = steps + row * (PADDED // GROUP) + first // GROUP
        factors *= tl.load(at, inside, other=0).to(tl.float32)
    return factors[:, :, None]
