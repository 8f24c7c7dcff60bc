"""Runs the race that `backends.noise` describes, and writes each output's results."""

import triton.language as tl

from callboard_runtime.backends import noise
from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.logits import drawing_line, load_by_part, load_part
from callboard_runtime.backends.cuda.kernels.records import (
    DRAWN,
    KIND,
    LOG_MIN_P,
    MAX_TOP_LOGPROBS,
    OUTPUT_WORDS,
    PADDING,
    POSITION,
    RESULT_WORDS,
    SEED_HIGH,
    SEED_LOW,
    SHARPNESS,
    TARGET,
    TOP_LOGPROBS,
    load_float,
)

_LARGEST_UNIFORM = tl.constexpr(noise.LARGEST_UNIFORM)


@kernel
def race(
    outputs: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Find each part's winner. A greedy draw is a race among the peak's ties, without noise."""
    row, part = tl.program_id(0), tl.program_id(1)
    output = outputs + row * OUTPUT_WORDS
    if tl.load(output + KIND) < DRAWN:
        return
    line, sharpness = drawing_line(output, row, SLICE), load_float(output + SHARPNESS)
    peak = tl.max(load_by_part(peaks, line, float("-inf"), VOCAB, PART, PARTS), 0)
    floor = tl.where(sharpness == 0, peak, tl.load(floors + row))
    best, winner = tl.full((), float("-inf"), tl.float32), part * PART
    if tl.load(peaks + line * PARTS + part) >= floor:
        token, values = load_part(logits, line, part, VOCAB, PART)
        scaled = (values - peak) * sharpness
        score = tl.where(sharpness == 0, 0.0, scaled - tl.log(_exponential(output, token)))
        allowed = (values >= floor) & (scaled >= load_float(output + LOG_MIN_P))
        score = tl.where(allowed, score, float("-inf"))
        best = tl.max(score, 0)
        winner = tl.min(tl.where(score == best, token, VOCAB - 1), 0)
    tl.store(scores + row * PARTS + part, best)
    tl.store(winners + row * PARTS + part, winner)


@kernel
def finish(
    outputs: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    results: tl.tensor,
    alternatives: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    output = outputs + row * OUTPUT_WORDS
    kind = tl.load(output + KIND)
    if kind == PADDING:
        return
    heads, peak, log_total = _normaliser(peaks, masses, row, VOCAB, PART, PARTS)
    token, is_sound = tl.load(output + TARGET), log_total == log_total
    if kind >= DRAWN:
        line = drawing_line(output, row, SLICE)
        steered_total = _normaliser(peaks, masses, line, VOCAB, PART, PARTS)[2]
        is_sound &= steered_total == steered_total
        score = load_by_part(scores, row, float("-inf"), VOCAB, PART, PARTS)
        winner = load_by_part(winners, row, VOCAB - 1, VOCAB, PART, PARTS)
        token = tl.min(tl.where(score == tl.max(score, 0), winner, VOCAB - 1), 0)
    token = tl.where(is_sound, token, 0)
    logprob = tl.load(logits + row.to(tl.int64) * VOCAB + token) - peak - log_total
    _store_result(results + row * RESULT_WORDS, token, tl.where(is_sound, logprob, float("nan")))

    # `heads` holds each part's best logit that is not listed yet, so one part is read a step.
    part, listed, last = tl.arange(0, PARTS), peak, tl.full((), -1, tl.int32)
    for place in range(tl.load(output + TOP_LOGPROBS)):
        best = tl.max(heads, 0)
        best_part = tl.min(tl.where(heads == best, part, (VOCAB - 1) // PART), 0)
        tokens, values = load_part(logits, row, best_part, VOCAB, PART)
        is_next = (values == best) & (tokens > tl.where(best < listed, -1, last))
        listed, last = best, tl.min(tl.where(is_next, tokens, VOCAB - 1), 0)
        is_left = (values < best) | ((values == best) & (tokens > last))
        head = tl.max(tl.where(is_left, values, float("-inf")), 0)
        heads = tl.where(part == best_part, head, heads)
        at = alternatives + (row * MAX_TOP_LOGPROBS + place) * RESULT_WORDS
        _store_result(at, last, best - peak - log_total)


@kernel
def _normaliser(
    peaks: tl.tensor,
    masses: tl.tensor,
    line: tl.tensor,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The parts' peaks, the line's, and the log of its mass: NaN unless it is a distribution."""
    part_peaks = load_by_part(peaks, line, float("-inf"), VOCAB, PART, PARTS)
    peak = tl.max(part_peaks, 0)
    mass = load_by_part(masses, line, 0.0, VOCAB, PART, PARTS) * tl.exp(part_peaks - peak)
    return part_peaks, peak, tl.log(tl.sum(mass, 0))


@kernel
def _store_result(at: tl.tensor, token: tl.tensor, logprob: tl.tensor) -> None:
    tl.store(at, token)
    tl.store(at + 1, logprob.to(tl.int32, bitcast=True))


@kernel
def _exponential(output: tl.tensor, token: tl.tensor) -> tl.tensor:
    seed = (_load_unsigned(output + SEED_HIGH) << 32) | _load_unsigned(output + SEED_LOW)
    key = _splitmix(_splitmix(seed) + _load_unsigned(output + POSITION))
    bits = _scramble(_scramble(token.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, _LARGEST_UNIFORM)
    # `1 - u` would round away the small values, which are the ones that win.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@kernel
def _load_unsigned(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.uint32, bitcast=True).to(tl.uint64)


@kernel
def _splitmix(x: tl.tensor) -> tl.tensor:
    x += 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@kernel
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
