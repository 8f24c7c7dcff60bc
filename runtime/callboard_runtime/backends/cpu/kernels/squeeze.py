"""Stores bfloat16 weights in 12 bits each, losing nothing. One request is bound by reading them.

Nearly all trained weights lie between 2**-15 and 2, where the exponent's upper 4 bits are the same.
Of a step's four lines, three keep their places. The 4 bits that each one frees are set so that the
three, rotated and added without carry, give the fourth.

The few other weights are listed as patches: an index in the panel, and below it the 4 bits to flip.
"""

from typing import Any

import numpy as np
from numba.core import types

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Pointer,
    Record,
    Value,
    address_of,
    call,
    entry_point,
    inlined,
    kernel,
    pointer,
    prefetch,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.records import OP
from callboard_runtime.backends.cpu.kernels.tiles import PANEL, STEP_BYTES
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    WORDS,
    Vector,
    constant,
    count_true,
    load,
    reinterpret,
    store,
)

SQUEEZED_WORDS = 3 * LANES
"""Of a step, which has `PANEL` otherwise."""
SQUEEZED_BYTES = 4 * SQUEEZED_WORDS

FREED, USUAL = 0x7800, 0x3800
_FREED_SHIFT = 11
_BOTH = 0x0001_0001  # A word holds two weights, which are treated alike.
_KEPT = (0xFFFF ^ FREED) * _BOTH


def emit_expand_step(builder: Any, source: Any, target: Any) -> None:
    """Write out one step, but for its patches. Both addresses are integers."""

    def line(start: Any, index: int) -> Any:
        return builder.inttoptr(builder.add(start, I64(index * CACHE_LINE)), WORDS.as_pointer())

    lines = [builder.load(line(source, index), align=CACHE_LINE) for index in range(3)]
    a, b, c = (
        call(builder, "llvm.fshl.v16i32", WORDS, words, words, constant(4 * turns))
        for turns, words in enumerate(lines, 1)
    )
    for index, words in enumerate([*lines, builder.xor(builder.xor(a, b), c)]):
        weights = builder.or_(builder.and_(words, constant(_KEPT)), constant(USUAL * _BOTH))
        builder.store(weights, line(target, index), align=CACHE_LINE)


@primitive(types.void)
def _expand_step(builder: Any, source: Value, target: Value) -> None:
    emit_expand_step(builder, source.integer(builder), target.integer(builder))


@kernel
def expand(
    op: Record, panel: int, first: int, done: int, count: int, patch: int, target: int
) -> int:
    """Write out `count` steps from `first`, of which `emit_expand_step` has `done` some.

    Takes and returns the first of the panel's patches that is still to be applied.
    """
    source = op.weight + panel * op.panel_bytes + first * SQUEEZED_BYTES
    for step in range(done, count):
        _expand_step(source + step * SQUEEZED_BYTES, target + step * STEP_BYTES)
    edges, patches = pointer(op.patch_edges, np.int64) + panel, pointer(op.patches, np.uint32)
    weights, end = pointer(target - first * STEP_BYTES, np.uint16), (first + count) * 2 * PANEL
    patch, end_patch = patch if first else edges[0], edges[1]
    prefetch(address_of(edges + 8))
    prefetch(address_of(patches + (patch + 2 * LANES)))
    while patch < end_patch and patches[patch] >> 4 < end:
        weights[patches[patch] >> 4] ^= (patches[patch] & 15) << _FREED_SHIFT
        patch += 1
    return int(patch)


@entry_point(release_gil=True)
def unsqueeze(op_address: int, panel: int, target: int) -> None:
    op = pointer(op_address, OP)[0]
    expand(op, panel, 0, 0, op.depth // 2, 0, target)


@inlined
def _words(source: Pointer, line: int) -> Vector:
    return reinterpret(load(source + line * LANES))


@inlined
def _rotated(words: Vector, bits: int) -> Vector:
    return (words << bits) ^ (words >> (32 - bits))


@entry_point(release_gil=True)
def squeeze(plain: int, steps: int, squeezed: int, patches: int, used: int) -> int:
    """Squeeze one panel, adding its patches to the `used` ones. Return how many there are then."""
    source, weights = pointer(plain, np.float32), pointer(plain, np.uint16)
    for step in range(steps):
        lines, out = source + step * PANEL, pointer(squeezed, np.float32) + step * SQUEEZED_WORDS
        missing = _words(lines, 3)
        for line in range(3):
            missing = missing ^ _rotated(_words(lines, line) & _KEPT, 4 * (line + 1))
        for line in range(3):
            freed = _rotated(missing, 32 - 4 * (line + 1)) & FREED * _BOTH
            store(out + line * LANES, reinterpret((_words(lines, line) & _KEPT) ^ freed))
    for line in range(steps * PANEL // LANES):
        if count_true((_words(source, line) & FREED * _BOTH) == USUAL * _BOTH) < LANES:
            for i in range(line * 2 * LANES, (line + 1) * 2 * LANES):
                flips = ((weights[i] & FREED) ^ USUAL) >> _FREED_SHIFT
                if flips:
                    pointer(patches, np.uint32)[used] = (i << 4) | flips
                    used += 1
    return used
