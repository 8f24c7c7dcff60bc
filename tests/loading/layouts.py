"""Random matrices in each layout."""

import torch

from callboard_runtime.models.blocks import Blocks
from callboard_runtime.models.layout import Layout

LAYOUTS = {
    "8 bits": Layout(8, 128),
    "4 bits": Layout(4, 8),
    "2 bits": Layout(2, 1, span=256),
    "5 bits with offsets": Layout(5, 0, has_offsets=True),
    "4 bits with steps": Layout(4, 0, span=256, has_steps=True, has_offsets=True),
    "6 bits in small groups": Layout(6, 32, span=256, group=16, has_steps=True),
    "8 bits in small groups": Layout(8, 128, group=16, has_steps=True, has_offsets=True),
}


def random_blocks(layout, outputs, inputs, seed=0):
    generator = torch.Generator().manual_seed(seed)
    size = 1 / inputs**0.5 / (16 if layout.has_steps else 1)

    def factors(scale):
        return (torch.randn(outputs, inputs // layout.span, generator=generator) * scale).half()

    def integers(low, high, size, dtype):
        return torch.randint(low, high, (outputs, inputs // size), generator=generator, dtype=dtype)

    steps, offsets = layout.has_steps, layout.has_offsets
    return Blocks.of(
        layout,
        inputs,
        integers(0, 2**layout.bits, 1, torch.uint8),
        factors(2 * size / 2**layout.bits),
        factors(size) if offsets else None,
        integers(-32, 32, layout.group, torch.int8) if steps else None,
        integers(-32, 32, layout.group, torch.int8) if steps and offsets else None,
    )
