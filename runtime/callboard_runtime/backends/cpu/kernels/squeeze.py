"""Stores bfloat16 weights in 12 bits each, losing nothing. One request is bound by reading them.

Nearly all weights of a panel lie within 16 binades of its largest, so 4 bits can stand for the 8 of
an exponent. Of a step's four lines, three keep their places, and the fourth is spread over the bits
that they free. The few weights outside that range are listed apart, as patches.

A panel is cut into chunks of `CHUNK_STEPS`, each described by a CHUNK record.
"""

import numpy as np

from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    Record,
    address_of,
    entry_point,
    inlined,
    kernel,
    pointer,
    prefetch,
)
from callboard_runtime.backends.cpu.kernels.records import CHUNK, OP
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    Vector,
    count_true,
    load,
    reinterpret,
    store,
    where,
)

CHUNK_STEPS = 48
_STREAM_AHEAD = 4096
SQUEEZED_WORDS = 3 * LANES
"""Of a step, which has `PANEL` otherwise."""

_BOTH = 0x0001_0001  # A word holds two weights, which are treated alike.
_KEPT = 0x87FF * _BOTH  # the sign, 4 bits of exponent and the mantissa
_EXPONENT = 0x7F80
_RANGE = 15 << 7


@inlined
def _words(source: Pointer, line: int) -> Vector:
    return reinterpret(load(source + line * LANES))


@kernel
def expand(
    op: Record, panel: int, first_step: int, steps: int, target: Pointer, streaming: bool
) -> None:
    """Write out whole chunks of a panel as they were. If `streaming`, prefetch what follows."""
    panel_steps = op.depth // 2
    chunks = (panel_steps + CHUNK_STEPS - 1) // CHUNK_STEPS
    source = pointer(op.weight, np.float32) + (panel * panel_steps + first_step) * SQUEEZED_WORDS
    for first in range(0, steps, CHUNK_STEPS):
        at = pointer(op.chunks, CHUNK) + (panel * chunks + (first_step + first) // CHUNK_STEPS)
        chunk, patches = at[0], pointer(op.patches, np.uint32)
        prefetch(address_of(at + 8))
        prefetch(address_of(patches + (chunk.end_patch + LANES)))
        base = chunk.base * _BOTH
        for step in range(first, min(steps, first + CHUNK_STEPS)):
            lines, out = source + step * SQUEEZED_WORDS, target + step * PANEL
            for line in range(3 if streaming else 0):
                prefetch(address_of(lines + line * LANES) + _STREAM_AHEAD)
            a, b, c = _words(lines, 0), _words(lines, 1), _words(lines, 2)
            d = ((a >> 11) & 0x000F * _BOTH) ^ ((b >> 7) & 0x00F0 * _BOTH)
            d = d ^ ((c >> 3) & 0x0700 * _BOTH) ^ ((c << 1) & 0x8000 * _BOTH)
            store(out, reinterpret((a & _KEPT) + base))
            store(out + LANES, reinterpret((b & _KEPT) + base))
            store(out + 2 * LANES, reinterpret((c & _KEPT) + base))
            store(out + 3 * LANES, reinterpret(d + base))
        weights = pointer(target + first * PANEL, np.uint16)
        for i in range(chunk.first_patch, chunk.end_patch):
            weights[patches[i] >> 16] = patches[i] & 0xFFFF


@entry_point(release_gil=True)
def unsqueeze(op_address: int, panel: int, target: int) -> None:
    op = pointer(op_address, OP)[0]
    expand(op, panel, 0, op.depth // 2, pointer(target, np.float32), True)


@inlined
def _lower(words: Vector, base: int) -> Vector:
    """Take `base` off both weights of each word. One that lies below it becomes anything."""
    high, low = (words >> 16) - base, words - base
    return ((high << 16) ^ (low & 0xFFFF)) & _KEPT


@entry_point(release_gil=True)
def squeeze(plain: int, steps: int, squeezed: int, chunks: int, patches: int, used: int) -> int:
    """Squeeze one panel, adding its patches to the `used` ones. Return how many there are then."""
    for first in range(0, steps, CHUNK_STEPS):
        count = min(CHUNK_STEPS, steps - first)
        source = pointer(plain, np.float32) + first * PANEL
        weights, highest = pointer(source, np.uint16), np.uint16(_RANGE)
        for i in range(count * 2 * PANEL):
            highest = max(highest, np.uint16(weights[i] & _EXPONENT))
        base = int(highest) - _RANGE
        chunk = pointer(chunks, CHUNK)[first // CHUNK_STEPS]
        chunk.base, chunk.first_patch = base, used
        for step in range(count):
            lines = source + step * PANEL
            out = pointer(squeezed, np.float32) + (first + step) * SQUEEZED_WORDS
            d = _lower(_words(lines, 3), base)
            spread = ((d << 11) & 0x7800 * _BOTH, (d << 7) & 0x7800 * _BOTH)
            last = ((d << 3) & 0x3800 * _BOTH) ^ ((d >> 1) & 0x4000 * _BOTH)
            store(out, reinterpret(_lower(_words(lines, 0), base) ^ spread[0]))
            store(out + LANES, reinterpret(_lower(_words(lines, 1), base) ^ spread[1]))
            store(out + 2 * LANES, reinterpret(_lower(_words(lines, 2), base) ^ last))
        for line in range(count * PANEL // LANES):
            words = _words(source, line)
            low, high = words & _EXPONENT, (words >> 16) & _EXPONENT
            if count_true(where(low < high, low, high) < base):
                for i in range(line * 2 * LANES, (line + 1) * 2 * LANES):
                    if weights[i] & _EXPONENT < base:
                        pointer(patches, np.uint32)[used] = (i << 16) | weights[i]
                        used += 1
        chunk.end_patch = used
    return used
