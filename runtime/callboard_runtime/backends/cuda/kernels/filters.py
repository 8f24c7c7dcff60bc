"""Finds the floor that top-k or top-p puts under an output's logits, without sorting them.

The floor is the largest float32 from which the tokens weigh at least a goal: k if each weighs 1, or
p of the whole if each weighs its probability. It is found DIGIT_BITS bits at a time, from the top.
In each round `weigh` tries every value of the next digit, and `choose` keeps the best.
"""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.logits import drawing_line, load_by_part, load_part
from callboard_runtime.backends.cuda.kernels.records import (
    DRAWN,
    KIND,
    OUTPUT_WORDS,
    SHARPNESS,
    TOP_K,
    TOP_P,
    load_float,
)

DIGIT_BITS = 4
DIGITS = tl.constexpr(2**DIGIT_BITS)
_FIRST_SHIFT = tl.constexpr(32 - DIGIT_BITS)
_LOWEST_RANK = tl.constexpr(-(2**31))
_RANK_OF_MINUS_INFINITY = tl.constexpr(-0x7F800001)


@kernel
def weigh(
    outputs: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    ranks: tl.tensor,
    weights: tl.tensor,
    by_mass: tl.int32,
    shift: tl.int32,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row, part = tl.program_id(0), tl.program_id(1)
    output = outputs + row * OUTPUT_WORDS
    if _is_exempt(output, by_mass):
        return
    line, digit = drawing_line(output, row, SLICE), tl.arange(0, DIGITS)
    rank, floor = _rank_so_far(ranks + row, shift), tl.load(floors + row)
    weighed = tl.full((DIGITS,), 0.0, tl.float32)
    if tl.load(peaks + line * PARTS + part) >= tl.maximum(_float_of(rank), floor):
        peak = tl.max(load_by_part(peaks, line, float("-inf"), VOCAB, PART, PARTS), 0)
        token, values = load_part(logits, line, part, VOCAB, PART)
        mass = tl.exp((values - peak) * load_float(output + SHARPNESS))
        weight = tl.where((token < VOCAB) & (values >= floor), tl.where(by_mass != 0, mass, 1.0), 0)
        trials = _float_of(rank + (digit.to(tl.int64) << shift))
        weighed = tl.sum(tl.where(values[None, :] >= trials[:, None], weight[None, :], 0.0), 1)
    tl.store(weights + (row * PARTS + part) * DIGITS + digit, weighed)


@kernel
def choose(
    outputs: tl.tensor,
    weights: tl.tensor,
    floors: tl.tensor,
    ranks: tl.tensor,
    goals: tl.tensor,
    by_mass: tl.int32,
    shift: tl.int32,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    output = outputs + row * OUTPUT_WORDS
    if _is_exempt(output, by_mass):
        return
    part, digit = tl.arange(0, PARTS)[:, None], tl.arange(0, DIGITS)
    at = weights + (row * PARTS + part) * DIGITS + digit[None, :]
    weighed = tl.sum(tl.load(at, part * PART < VOCAB, other=0.0), 0)
    # The first round's lowest trial lets every token in, and so weighs the whole.
    nucleus = load_float(output + TOP_P) * tl.max(weighed, 0)
    goal = tl.where(by_mass != 0, nucleus, tl.load(output + TOP_K).to(tl.float32))
    goal = tl.where(shift == _FIRST_SHIFT, goal, tl.load(goals + row))
    best = tl.max(tl.where((weighed >= goal) & (weighed > 0), digit, 0), 0)
    rank = _rank_so_far(ranks + row, shift) + (best.to(tl.int64) << shift)
    floor = tl.maximum(tl.load(floors + row), _float_of(rank))
    tl.debug_barrier()  # Every thread reads what one thread is about to overwrite.
    tl.store(goals + row, goal)
    tl.store(ranks + row, rank)
    tl.store(floors + row, floor, shift == 0)


@kernel
def _is_exempt(output: tl.tensor, by_mass: tl.tensor) -> tl.tensor:
    is_off = tl.where(by_mass != 0, load_float(output + TOP_P) >= 1, tl.load(output + TOP_K) == 0)
    return is_off | (tl.load(output + KIND) < DRAWN)


@kernel
def _rank_so_far(at: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return tl.where(shift == _FIRST_SHIFT, _LOWEST_RANK, tl.load(at))


@kernel
def _float_of(rank: tl.tensor) -> tl.tensor:
    """Ranks are integers that sort float32s as they compare. The highest are NaNs."""
    bits = tl.maximum(rank, _RANK_OF_MINUS_INFINITY).to(tl.int32)
    return tl.where(bits >= 0, bits, bits ^ 0x7FFFFFFF).to(tl.float32, bitcast=True)
