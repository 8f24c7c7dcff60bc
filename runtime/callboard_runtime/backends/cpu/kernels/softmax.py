"""The running softmax of attention's queries, which meet their keys a span at a time.

A query's state is its running maximum in every lane, and then each lane's softmax sum. Scores and
their weights have a row of `SPAN` for each query of a tile.
"""

import math

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.native import Pointer
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    at_least,
    counting_from,
    exp2,
    fma,
    largest,
    load,
    splat,
    store,
    total,
    where,
)

SPAN = 256
STATE = 2 * LANES
_LOWEST = -1e30


@inlined
def start_softmax(state: Pointer) -> None:
    store(state, splat(_LOWEST))
    store(state + LANES, splat(0.0))


@inlined
def softmax_sum(state: Pointer) -> float:
    return float(total(load(state + LANES)))


@inlined
def mask_scores(scores: Pointer, low: int, high: int, seen_from: int, seen_to: int) -> None:
    """Blank the scores at both ends of a tile's range that one of its queries may not see."""
    for key in range(low & -LANES, min(seen_from, high), LANES):
        store(scores + key, where(counting_from(key) >= seen_from, load(scores + key), -math.inf))
    for key in range(max(seen_to, low) & -LANES, high, LANES):
        store(scores + key, where(counting_from(key) < seen_to, load(scores + key), -math.inf))


@inlined
def raise_maximum(
    state: Pointer, scores: Pointer, low: int, high: int, scale: float, sums: Pointer, width: int
) -> None:
    """Take a span's scores into the running maximum, and rescale all that came before."""
    highest = splat(-math.inf)
    for key in range(low & -LANES, high, LANES):
        highest = at_least(highest, load(scores + key))
    maximum = at_least(load(state), splat(largest(highest)) * scale)
    decay = exp2(load(state) - maximum)
    store(state, maximum)
    store(state + LANES, load(state + LANES) * decay)
    for i in range(0, width, LANES):
        store(sums + i, load(sums + i) * decay)


@inlined
def weigh(
    state: Pointer, scores: Pointer, low: int, high: int, scale: float, weights: Pointer
) -> None:
    offset, sums = load(state) * -1.0, load(state + LANES)
    for key in range(low & -LANES, high, LANES):
        weight = exp2(fma(load(scores + key), scale, offset))
        sums = sums + weight
        store(weights + key, weight)
    store(state + LANES, sums)
