"""Packs an adapter into the strips that its kernel streams."""

from collections.abc import Sequence

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels.adapters import Factors, adapt
from callboard_runtime.backends.cpu.kernels.compiling import operation_address
from callboard_runtime.backends.cpu.kernels.records import Precision
from callboard_runtime.backends.cpu.kernels.rows import activate
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory
from callboard_runtime.models.adapters import LowRank
from callboard_runtime.models.raw import BFLOAT16


@attrs.frozen(eq=False)
class PackedAdapter:
    factors: Array  # `Factors` for each of the model's parts
    strips: list[Array]


def pack_adapter(pairs: Sequence[LowRank | None], precision: Precision) -> PackedAdapter:
    for operation in (adapt, activate):  # Compiled here, so that no tick waits for them.
        operation_address(operation, precision)
    arena, dtype = Arena(), BFLOAT16 if precision.operands_per_word == 2 else np.float32
    factors: list[Factors] = []
    strips: list[Array] = []
    for pair in pairs:
        if pair is None:
            factors.append(Factors(0, 0, 0))
            continue
        down, up = (_in_strips(each.numpy().astype(dtype), arena) for each in (pair.down, pair.up))
        factors.append(Factors(address(down), address(up), len(pair.down)))
        strips += down, up
    return PackedAdapter(in_memory(factors), strips)


def _in_strips(factor: Array, arena: Arena) -> Array:
    """[outputs, inputs] as [strips, steps, 16 words]."""
    outputs, inputs = factor.shape
    padded = np.pad(factor, [(0, -outputs % LANES), (0, -inputs % (4 // factor.itemsize))])
    words = np.ascontiguousarray(padded).view(np.int32).reshape(len(padded) // LANES, LANES, -1)
    strips = arena.zeros(words.size, np.int32).reshape(len(words), -1, LANES)
    strips[:] = words.transpose(0, 2, 1)
    return strips
