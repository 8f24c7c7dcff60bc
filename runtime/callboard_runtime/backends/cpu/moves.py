"""Works out the shifts and masks that turn a file's quantised span into a panel's.

Every kept encoding is a rearrangement of bits. So one compiled packer serves them all, and a format
is described only where it is read: setting each bit of a span in turn shows where that bit goes.
"""

import functools
from collections import defaultdict

import numpy as np

from callboard_runtime.backends.cpu.kernels.packing import Field, Move
from callboard_runtime.backends.cpu.memory import Array, in_memory
from callboard_runtime.models import canonical
from callboard_runtime.models.layout import BLOCK, PLANES, Layout
from callboard_runtime.models.raw import Encoding


def fields_of(layout: Layout) -> list[tuple[slice, int]]:
    """For each field of a packed span: the canonical bytes that it holds, and its own size."""
    sections: dict[str, list[tuple[slice, int]]] = {"high": []}
    start = 0
    for name, (dtype, length) in canonical.sections(layout).items():
        end = start + length * np.dtype(dtype).itemsize
        size = 2 if dtype == np.float16 else 4
        sections[name] = [(slice(at, min(at + size, end)), size) for at in range(start, end, size)]
        start = end
    planes = list(
        zip((sections.pop("low"), sections.pop("high")), PLANES[layout.bits], strict=True)
    )
    fields = [field for section in sections.values() for field in section]
    for block in range(layout.span // BLOCK):
        for plane, words in planes:  # A block has a word in a plane for each of its bits.
            fields += plane[block * words : (block + 1) * words]
    return fields


@functools.cache
def moves_for(encoding: Encoding) -> tuple[Array, Array]:
    """The `Field`s and the `Move`s that `pack_spans` takes."""
    assert encoding.layout
    bits = np.arange(8 * encoding.block_bytes)
    probes = np.zeros((1 + len(bits), encoding.block_bytes), np.uint8)
    probes[1 + bits, bits // 8] = 1 << bits % 8
    spans = encoding.to_canonical(probes)
    constant, changes = spans[0], spans[1:] ^ spans[0]

    fields: list[Field] = []
    moves: list[Move] = []
    for part, size in fields_of(encoding.layout):
        masks: defaultdict[tuple[int, int], int] = defaultdict(int)
        for source in np.flatnonzero(changes[:, part].any(axis=1)).tolist():
            changed = int.from_bytes(changes[source, part].tobytes(), "little")
            for target in (bit for bit in range(changed.bit_length()) if changed >> bit & 1):
                masks[source // 32, target - source % 32] |= 1 << target
        for (word, shift), mask in masks.items():
            moves.append(Move(word, max(shift, 0), max(-shift, 0), mask))
        fields.append(Field(len(moves), int.from_bytes(constant[part].tobytes(), "little"), size))
    return in_memory(fields), in_memory(moves)
