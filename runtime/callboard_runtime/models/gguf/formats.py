"""Turns the bytes of GGUF's tensor types into weights. The common ones stay quantised."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gguf
import numpy as np
import numpy.typing as npt
import torch
from gguf import GGMLQuantizationType as Type

from callboard_runtime.models.blocks import Blocks, Layout, in_slices
from callboard_runtime.models.quantize import INT4, INT8
from callboard_runtime.models.weights import Weight

Array: TypeAlias = npt.NDArray[Any]
Fields: TypeAlias = tuple[Array | None, ...]
"""For each block: its codes, and then what `Blocks.of` takes after them."""

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def _half(blocks: Array, at: int) -> Array:
    return blocks[:, at : at + 2].view(np.float16)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds that many codes in its lowest bits, as many in the next, etc."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return codes.reshape(len(packed), -1)


def _five_bits(packed: Array) -> Array:
    fifth: Array = np.unpackbits(packed[:, :4], 1, bitorder="little") << 4
    return _spread(packed[:, 4:], 4, 16) | fifth


def _k_factors(blocks: Array) -> Fields:
    """Two float16s, and then 8 + 8 steps of 6 bits, of which the last 4 + 4 are stored split."""
    scales, minima, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    steps = (
        np.hstack([first & 63, first >> 6 << 4 | low]).view(np.int8)
        for first, low in ((scales, shared & 15), (minima, shared >> 4))
    )
    return _half(blocks, 0), -_half(blocks, 2), *steps


def _q5_k(blocks: Array) -> Fields:
    codes = _spread(blocks[:, 48:], 4, 32) | _spread(blocks[:, 16:48], 1, 32) << 4
    return codes, *_k_factors(blocks)


def _q6_k(blocks: Array) -> Fields:
    codes = _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208), None, blocks[:, 192:208].view(np.int8)


_KEPT: dict[Type, tuple[Layout, Callable[[Array], Fields]]] = {
    Type.Q8_0: (INT8, lambda b: (b[:, 2:] ^ 128, _half(b, 0))),
    Type.Q4_0: (Layout(4, 8), lambda b: (_spread(b[:, 2:], 4, 16), _half(b, 0))),
    Type.Q4_1: (INT4, lambda b: (_spread(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    Type.Q5_0: (Layout(5, 16), lambda b: (_five_bits(b[:, 2:]), _half(b, 0))),
    Type.Q5_1: (
        Layout(5, 0, has_offsets=True),
        lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2)),
    ),
    Type.Q4_K: (
        Layout(4, 0, span=256, has_steps=True, has_offsets=True),
        lambda b: (_spread(b[:, 16:], 4, 32), *_k_factors(b)),
    ),
    Type.Q5_K: (Layout(5, 0, span=256, has_steps=True, has_offsets=True), _q5_k),
    Type.Q6_K: (Layout(6, 32, span=256, group=16, has_steps=True), _q6_k),
    Type.TQ2_0: (Layout(2, 1, span=256), lambda b: (_spread(b[:, :64], 2, 32), _half(b, 64))),
}


def layout_of(kind: Type) -> Layout | None:
    return _KEPT[kind][0] if kind in _KEPT else None


def decode(data: Array, kind: Type) -> Weight:
    """From a matrix's rows of bytes. Raises `NotImplementedError` for a type that nothing reads."""
    if kind in FLOATS:
        return torch.from_numpy(data).view(FLOATS[kind])
    if kind not in _KEPT:
        return torch.from_numpy(gguf.dequantize(data, kind))
    layout, split = _KEPT[kind]
    block_bytes = gguf.GGML_QUANT_SIZES[kind][1]
    inputs = data.shape[1] // block_bytes * layout.span

    def of_rows(rows: slice) -> Blocks:
        fields: list[Any] = [
            None if field is None else torch.from_numpy(field.reshape(len(data[rows]), -1))
            for field in split(data[rows].reshape(-1, block_bytes))
        ]
        return Blocks.of(layout, inputs, *fields)

    return in_slices(len(data), inputs, of_rows)
