"""Packs an adapter into the strips that its kernel streams."""

from collections.abc import Sequence

import attrs
import numpy as np
import torch
from torch.nn import functional

from callboard_runtime.backends.cpu.kernels import adapters, gates
from callboard_runtime.backends.cpu.kernels.native import Element
from callboard_runtime.backends.cpu.kernels.on_demand import compiled_address
from callboard_runtime.backends.cpu.kernels.records import LOW_RANK
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.memory import Arena, Array, address
from callboard_runtime.models.adapters import LowRank


@attrs.frozen(eq=False)
class PackedAdapter:
    pairs: Array  # a LOW_RANK for each of the model's parts
    strips: list[Array]


def pack_adapter(pairs: Sequence[LowRank | None], operand: Element) -> PackedAdapter:
    for function in (adapters.adapt, gates.activate):  # Here, so that no tick waits for them.
        compiled_address(function, operand)
    arena = Arena()
    packed = PackedAdapter(arena.zeros(len(pairs), LOW_RANK), [])
    dtype = torch.bfloat16 if operand.itemsize == 2 else torch.float32
    for index, pair in enumerate(pairs):
        if pair:
            down, up = (_in_strips(factor.to(dtype), arena) for factor in (pair.down, pair.up))
            packed.strips.extend((down, up))
            packed.pairs[index] = address(down), address(up), len(pair.down)
    return packed


def _in_strips(factor: torch.Tensor, arena: Arena) -> Array:
    """[outputs, inputs] as [strips, steps, 16 words]."""
    outputs, inputs = factor.shape
    padded = functional.pad(factor, (0, -inputs % (4 // factor.itemsize), 0, -outputs % LANES))
    words = (
        padded.contiguous().view(torch.int32).view(len(padded) // LANES, LANES, -1).transpose(1, 2)
    )
    strips = arena.zeros(words.numel(), np.int32).reshape(words.shape)
    strips[:] = words.numpy()
    return strips
