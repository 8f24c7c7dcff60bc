"""Reduces a row of logits to a token and logprobs, in a few passes and without sorting."""

import math

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    Record,
    address_of,
    copy_bytes,
    inlined,
    kernel,
    pointer,
)
from callboard_runtime.backends.cpu.kernels.records import OUTPUT, RESULT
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


@kernel
def sample(op: Record, tick: Record, first: int, index: int, scratch: Pointer) -> None:
    """Handle output `first + index`, whose logits are row `index` of a slice."""
    output, size = pointer(tick.outputs, OUTPUT)[first + index], op.width
    result = pointer(tick.results, RESULT)[first + index]
    logits = pointer(op.source, np.float32) + index * op.source_stride
    store(logits + size, splat(-math.inf))
    peak = _peak(logits, size)
    log_total = math.log(_mass(logits, size, peak))
    if output.top_logprobs:
        best = pointer(tick.alternatives, RESULT) + (first + index) * MAX_TOP_LOGPROBS
        _find_best(logits, size, best, output.top_logprobs)
        for i in range(output.top_logprobs):
            best[i].logprob = best[i].logprob - peak - log_total

    token = output.target
    if token < 0 and not math.isnan(log_total):
        if output.mask or output.logits or output.edit_count:
            _steer(output, logits, scratch, size)
            steered_peak = _peak(scratch, size)
            if not math.isnan(_mass(scratch, size, steered_peak)):
                token = _draw(output, scratch, size, steered_peak)
        else:
            token = _draw(output, logits, size, peak)
    result.token = max(token, 0)
    result.logprob = logits[token] - peak - log_total if token >= 0 else math.nan


@kernel
def _peak(logits: Pointer, size: int) -> float:
    highest = splat(-math.inf)
    for i in range(0, size, LANES):
        highest = at_least(highest, load(logits + i))
    return float(largest(highest))


@kernel
def _mass(logits: Pointer, size: int, peak: float) -> float:
    """The unnormalised probability of all logits. NaN unless `peak` is finite."""
    mass = splat(0.0)
    for i in range(0, size, LANES):
        mass = mass + exp2((load(logits + i) - peak) * LOG2_E)
    return float(total(mass))


@kernel
def _share_above(
    logits: Pointer, size: int, peak: float, scale: float, floor: float, level: float
) -> float:
    """Of the probability of the logits from `floor` up, the part that lies above `level`."""
    whole, part = splat(0.0), splat(0.0)
    for i in range(0, size, LANES):
        values = load(logits + i)
        mass = exp2((values - peak) * scale)
        whole = where(values >= floor, whole + mass, whole)
        part = where(values > level, part + mass, part)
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
def _steer(output: Record, logits: Pointer, steered: Pointer, size: int) -> None:
    copy_bytes(address_of(steered), output.logits or address_of(logits), size * 4)
    store(steered + size, splat(-math.inf))
    for i in range(output.edit_count):
        token = pointer(output.edit_tokens, np.int32)[i]
        scale, logit = pointer(output.scales, np.float32)[i], steered[token]
        scaled = logit / scale if logit > 0 else logit * scale
        steered[token] = scaled + pointer(output.shifts, np.float32)[i]
    if output.mask:
        for i in range(0, size, LANES):
            allowed = unpack_bits(pointer(output.mask, np.uint16)[i // LANES])
            store(steered + i, where(allowed, load(steered + i), -math.inf))


@kernel
def _draw(output: Record, logits: Pointer, size: int, peak: float) -> int:
    if output.temperature == 0:
        start = 0
        while not count_true(load(logits + start) == peak):
            start += LANES
        return int(start + first_true(load(logits + start) == peak))
    scale, floor = LOG2_E / output.temperature, _LOWEST
    if 0 < output.top_k < size:
        floor = _top_k_floor(logits, size, output.top_k, peak)
    top_k_floor = floor
    if output.min_p > 0:
        floor = max(floor, peak + output.temperature * math.log(output.min_p))
    # A winner outside the nucleus rules out all below it too. The best of the rest is then what a
    # race among the nucleus alone would have given, so its edge never has to be found.
    while True:
        token = _race(logits, size, peak, scale, floor, output.noise_key)
        if output.top_p >= 1 or logits[token] == peak:
            return token
        if _share_above(logits, size, peak, scale, top_k_floor, logits[token]) < output.top_p:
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
def _top_k_floor(logits: Pointer, size: int, k: int, peak: float) -> float:
    """Bisect for a value that the k largest logits reach, and no others but their ties."""
    low, high = _rank_of(_LOWEST), _rank_of(peak) + 1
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
def _race(logits: Pointer, size: int, peak: float, scale: float, floor: float, key: int) -> int:
    """The winner of the race that `backends.noise` describes, among the logits from `floor` up."""
    winner, best = 0, -math.inf
    for start in range(0, size, LANES):
        values = load(logits + start)
        if not count_true(values >= floor):
            continue
        bits = _scramble(_scramble(counting_from(start) ^ key) + (key >> 32))
        u = at_most((to_floats(bits >> 1) + 0.5) * 2.0**-31, LARGEST_UNIFORM)
        weights = where(values >= floor, (values - peak) * scale, -math.inf)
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
