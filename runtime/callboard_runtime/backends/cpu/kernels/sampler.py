"""Reduces a row of logits to a token and logprobs, in a few passes and without sorting."""

import math
from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined, kernel
from callboard_runtime.backends.cpu.kernels.native import Pointer, address_of, copy_bytes, pointer
from callboard_runtime.backends.cpu.kernels.records import Output, Result, Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    LOG2_E,
    Vector,
    at_least,
    at_most,
    count_true,
    counting_from,
    exp2,
    first_true,
    fma,
    largest,
    load,
    log2,
    reinterpret,
    splat,
    store,
    to_floats,
    total,
    unpack_bits,
    where,
)
from callboard_runtime.backends.noise import LARGEST_UNIFORM, SCRAMBLE
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS

_LOWEST = float(np.finfo(np.float32).min)


class Sample(NamedTuple):
    logits: Rows
    """Those of the task's outputs, which are a slice of the tick's."""
    vocab_size: int


def sample(op: Sample, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    """A unit is an output."""
    for row in range(share.first, share.end):
        logits = pointer(op.logits.address, np.float32) + row * op.logits.stride
        _sample_output(tick, share.first_row + row, logits, op.vocab_size, scratch)


@inlined
def _sample_output(tick: Tick, index: int, logits: Pointer, size: int, scratch: Pointer) -> None:
    output, result = pointer(tick.outputs, Output)[index], pointer(tick.results, Result)[index]
    store(logits + size, splat(-math.inf))
    maximum = _maximum(logits, size)
    log_total = math.log(_softmax_sum(logits, size, maximum))
    if output.top_logprobs:
        best = pointer(tick.top_logprobs, Result) + index * MAX_TOP_LOGPROBS
        _find_best(logits, size, best, output.top_logprobs)
        for i in range(output.top_logprobs):
            best[i].logprob = best[i].logprob - maximum - log_total

    token = output.target
    if token < 0 and not math.isnan(log_total):
        if output.mask or output.logits or output.edit_count:
            _mask_and_bias(output, logits, scratch, size)
            edited_maximum = _maximum(scratch, size)
            if not math.isnan(_softmax_sum(scratch, size, edited_maximum)):
                token = _choose(output, scratch, size, edited_maximum)
        else:
            token = _choose(output, logits, size, maximum)
    result.token = max(token, 0)
    result.logprob = logits[token] - maximum - log_total if token >= 0 else math.nan


@kernel
def _maximum(logits: Pointer, size: int) -> float:
    highest = splat(-math.inf)
    for i in range(0, size, LANES):
        highest = at_least(highest, load(logits + i))
    return float(largest(highest))


@kernel
def _softmax_sum(logits: Pointer, size: int, maximum: float) -> float:
    """The unnormalised probability of all logits. NaN unless `maximum` is finite."""
    sums = splat(0.0)
    for i in range(0, size, LANES):
        sums = sums + exp2((load(logits + i) - maximum) * LOG2_E)
    return float(total(sums))


@kernel
def _share_above(
    logits: Pointer, size: int, maximum: float, scale: float, floor: float, level: float
) -> float:
    """Of the probability of the logits from `floor` up, the part that lies above `level`."""
    whole, part = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        values = load(logits + i)
        weights = exp2((values - maximum) * scale)
        whole = where(values >= floor, whole + weights, whole)
        part = where(values > level, part + weights, part)
    return float(total(part) / total(whole))


@kernel
def _find_best(logits: Pointer, size: int, best: Pointer, count: int) -> None:
    for i in range(count):
        best[i].token, best[i].logprob = i, -math.inf
    for start in range(0, size, LANES):
        if not count_true(load(logits + start) > best[count - 1].logprob):
            continue
        for token in range(start, start + LANES):
            place = count
            while place and logits[token] > best[place - 1].logprob:
                place -= 1
            if place < count:
                copy_bytes(
                    address_of(best + (place + 1)),
                    address_of(best + place),
                    (count - 1 - place) * 8,
                )
                best[place].token, best[place].logprob = token, logits[token]


@kernel
def _mask_and_bias(output: Output, logits: Pointer, edited: Pointer, size: int) -> None:
    copy_bytes(address_of(edited), output.logits or address_of(logits), size * 4)
    store(edited + size, splat(-math.inf))
    for i in range(output.edit_count):
        token = pointer(output.edit_tokens, np.int32)[i]
        scale, logit = pointer(output.scales, np.float32)[i], edited[token]
        scaled = logit / scale if logit > 0 else logit * scale
        edited[token] = scaled + pointer(output.shifts, np.float32)[i]
    if output.mask:
        for i in range(0, size, LANES):
            allowed = unpack_bits(pointer(output.mask, np.uint16)[i // LANES])
            store(edited + i, where(allowed, load(edited + i), -math.inf))


@kernel
def _choose(output: Output, logits: Pointer, size: int, maximum: float) -> int:
    if output.temperature == 0:
        start = 0
        while not count_true(load(logits + start) == maximum):
            start += LANES
        return int(start + first_true(load(logits + start) == maximum))
    scale, floor = LOG2_E / output.temperature, _LOWEST
    if 0 < output.top_k < size:
        floor = _top_k_floor(logits, size, output.top_k, maximum)
    top_k_floor = floor
    if output.min_p > 0:
        floor = max(floor, maximum + output.temperature * math.log(output.min_p))
    # A winner outside the nucleus rules out all below it too. The best of the rest is then what
    # sampling the nucleus alone would have given, so its edge never has to be found.
    while True:
        token = _gumbel_max(logits, size, maximum, scale, floor, output.noise_key)
        if output.top_p >= 1 or logits[token] == maximum:
            return token
        if _share_above(logits, size, maximum, scale, top_k_floor, logits[token]) < output.top_p:
            return token
        floor = _float_of(_rank_of(logits[token] + np.float32(0)) + 1)


@inlined
def _rank_of(value: float) -> int:
    """An integer that sorts float32s as they compare."""
    raw = int(np.float32(value).view(np.int32))
    return raw if raw >= 0 else raw ^ 0x7FFFFFFF


@inlined
def _float_of(rank: int) -> float:
    return float(np.int32(rank if rank >= 0 else rank ^ 0x7FFFFFFF).view(np.float32))


@kernel
def _top_k_floor(logits: Pointer, size: int, k: int, maximum: float) -> float:
    """Bisect for a value that the k largest logits reach, and no others but their ties."""
    low, high = _rank_of(_LOWEST), _rank_of(maximum) + 1
    while high - low > 1:
        middle, count = (low + high) // 2, 0
        floor = _float_of(middle)
        for i in range(0, size, LANES):
            count += count_true(load(logits + i) >= floor)
        if count == k:
            return floor
        low, high = (middle, high) if count > k else (low, middle)
    return _float_of(low)


@inlined
def _scramble(x: Vector) -> Vector:
    for shift, factor in SCRAMBLE:
        x = (x ^ (x >> shift)) * factor
    return x


@kernel
def _gumbel_max(
    logits: Pointer, size: int, maximum: float, scale: float, floor: float, key: int
) -> int:
    """Sample among the logits from `floor` up, with the noise of `backends.noise`."""
    winner, best = 0, -math.inf
    for start in range(0, size, LANES):
        values = load(logits + start)
        if not count_true(values >= floor):
            continue
        bits = _scramble(_scramble(counting_from(start) ^ key) + (key >> 32))
        u = at_most((to_floats(bits >> 1) + 0.5) * 2.0**-31, LARGEST_UNIFORM)
        weights = where(values >= floor, (values - maximum) * scale, -math.inf)
        # Few can still win: `u` is below its exponential, and its bits are below its logarithm.
        if not count_true(weights - fma(to_floats(reinterpret(u)), 2.0**-23, -127.01) > best):
            continue
        # `1 - u` would round away the small values, which are the ones that win.
        series = u * fma(fma(fma(u, 1 / 4, 1 / 3), u, 1 / 2), u, 1.0)
        exponential = where(u < 1 / 32, series, log2(splat(1.0) - u) * (-1 / LOG2_E))
        scores = weights - log2(exponential)
        if count_true(scores > best):
            best = largest(scores)
            winner = start + first_true(scores == best)
    return winner
