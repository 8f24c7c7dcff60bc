"""The one form that every quantised format is read into, and that every back end takes.

    weight = scale * scale_step * (code - zero) + offset * offset_step

A *span* of a row's inputs shares a float16 scale and offset, and a *group* within it shares their
int8 steps. Offsets and steps are optional.

Codes are packed into 32-bit words, in one or two *planes*: 5 and 6 bits are a plane of 4 and one of
the bits above. With planes of b bits, a word's input `4 * s + j` lies in byte j from bit `s * b`
on. So one shift and one mask leave four consecutive codes as bytes, ready for a dot product.
"""

from collections.abc import Sequence
from typing import Any

import attrs

BLOCK = 32
"""Rows are padded to a multiple of this many inputs."""
PLANES = {2: (2, 0), 4: (4, 0), 5: (4, 1), 6: (4, 2), 8: (8, 0)}
"""The bits of a code, and those of its low and high plane."""


@attrs.frozen
class Layout:
    bits: int
    zero: int
    span: int = BLOCK
    group: int = BLOCK
    has_steps: bool = False
    has_offsets: bool = False

    def row_bytes(self, inputs: int) -> int:
        steps = self.has_steps * self.span // self.group
        span_bytes = self.span * self.bits // 8 + (2 + steps) * (1 + self.has_offsets)
        return -(-inputs // self.span) * span_bytes

    @classmethod
    def holding(cls, layouts: Sequence["Layout"]) -> "Layout":
        """The smallest that holds the values of all."""
        zero = max(each.zero for each in layouts)
        levels = zero + max(2**each.bits - each.zero for each in layouts)
        return cls(
            bits=min(bits for bits in PLANES if 2**bits >= levels),
            zero=zero,
            span=min(each.span for each in layouts),
            group=min(each.group for each in layouts),
            has_steps=any(each.has_steps for each in layouts),
            has_offsets=any(each.has_offsets for each in layouts),
        )


def pack_planes(fours: Any, bits: int) -> tuple[Any, Any]:
    """The low plane and the high one, or None, from rows of int32s that each hold four codes.

    It uses only operators, so that it serves NumPy arrays and torch tensors alike.
    """
    low, high = PLANES[bits]
    if low == 8:
        return fours, None
    return _pack(fours, low), _pack(fours >> low, high) if high else None


def _pack(fours: Any, bits: int) -> Any:
    steps, fours = 8 // bits, fours & (2**bits - 1) * 0x01010101
    words = fours[:, ::steps]
    for step in range(1, steps):
        words = words | fours[:, step::steps] << step * bits
    return words
