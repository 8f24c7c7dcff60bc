"""GGUF's tensor types, and how the bits of those that stay quantised are laid out."""

from typing import TypeAlias

import attrs
import numpy as np

from callboard_runtime.models.canonical import Array, Bytes
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.quantize import INT4, INT8
from callboard_runtime.models.raw import BFLOAT16, Encoding, RawMatrix, Splitter

Fields: TypeAlias = tuple[Array | None, ...]
"""For each block: its codes, and then what `canonical.join` takes after them."""
_SIGN = np.uint16(0x8000)


@attrs.frozen
class TensorType:
    number: int
    name: str
    block_values: int
    block_bytes: int
    encoding: Encoding | None = None
    """None for a type that has to be dequantised."""


def _half(blocks: Array, at: int) -> Array:
    """The bits of a float16."""
    return blocks[:, at : at + 2].view(np.uint16)


def _spread(packed: Array, bits: int, run: int) -> Array:
    """Each `run` of bytes holds that many codes in its lowest bits, as many in the next, etc."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return codes.reshape(len(packed), -1)


def _five_bits(packed: Array) -> Array:
    fifth: Array = np.unpackbits(packed[:, :4], 1, bitorder="little") << 4
    return _spread(packed[:, 4:], 4, 16) | fifth


def _k_factors(blocks: Array) -> Fields:
    """Two float16s, and then 8 + 8 steps of 6 bits, of which the last 4 + 4 are stored split.

    The second float16 is subtracted where our offset is added, so its sign is flipped.
    """
    scales, minima, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    steps = (
        np.hstack([first & 63, first >> 6 << 4 | low]).view(np.int8)
        for first, low in ((scales, shared & 15), (minima, shared >> 4))
    )
    return _half(blocks, 0), _half(blocks, 2) ^ _SIGN, *steps


def _q5_k(blocks: Array) -> Fields:
    codes = _spread(blocks[:, 48:], 4, 32) | _spread(blocks[:, 16:48], 1, 32) << 4
    return codes, *_k_factors(blocks)


def _q6_k(blocks: Array) -> Fields:
    codes = _spread(blocks[:, :128], 4, 64) | _spread(blocks[:, 128:192], 2, 32) << 4
    return codes, _half(blocks, 208), None, blocks[:, 192:208].view(np.int8)


def _plain(number: int, name: str, dtype: np.dtype[np.generic]) -> TensorType:
    return TensorType(number, name, 1, dtype.itemsize, Encoding.plain(dtype))


def _kept(number: int, name: str, size: int, layout: Layout, splitter: Splitter) -> TensorType:
    return TensorType(number, name, layout.span, size, Encoding(None, layout, size, splitter))


_FIVE_BITS = Layout(5, 0, has_offsets=True)
_K_QUANT = Layout(4, 0, span=256, has_steps=True, has_offsets=True)
_TERNARY = Layout(2, 1, span=256)
_COMMON = (
    _plain(0, "F32", np.dtype(np.float32)),
    _plain(1, "F16", np.dtype(np.float16)),
    _plain(30, "BF16", BFLOAT16),
    _kept(2, "Q4_0", 18, Layout(4, 8), lambda b: (_spread(b[:, 2:], 4, 16), _half(b, 0))),
    _kept(3, "Q4_1", 20, INT4, lambda b: (_spread(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2))),
    _kept(6, "Q5_0", 22, Layout(5, 16), lambda b: (_five_bits(b[:, 2:]), _half(b, 0))),
    _kept(7, "Q5_1", 24, _FIVE_BITS, lambda b: (_five_bits(b[:, 4:]), _half(b, 0), _half(b, 2))),
    _kept(8, "Q8_0", 34, INT8, lambda b: (b[:, 2:] ^ 128, _half(b, 0))),
    _kept(12, "Q4_K", 144, _K_QUANT, lambda b: (_spread(b[:, 16:], 4, 32), *_k_factors(b))),
    _kept(13, "Q5_K", 176, attrs.evolve(_K_QUANT, bits=5), _q5_k),
    _kept(14, "Q6_K", 210, Layout(6, 32, span=256, group=16, has_steps=True), _q6_k),
    _kept(35, "TQ2_0", 66, _TERNARY, lambda b: (_spread(b[:, :64], 2, 32), _half(b, 64))),
)
_BY_NUMBER = {each.number: each for each in _COMMON}


def tensor_type(number: int) -> TensorType | None:
    """None if no type has that number."""
    if number in _BY_NUMBER:
        return _BY_NUMBER[number]
    import gguf  # It takes a tenth of a second, so only the rare types wait for it.

    if number not in gguf.GGML_QUANT_SIZES:
        return None
    kind = gguf.GGMLQuantizationType(number)
    return TensorType(number, kind.name, *gguf.GGML_QUANT_SIZES[kind])


def dequantize(data: Bytes, kind: TensorType) -> RawMatrix:
    """From a matrix's rows of bytes. Raises `NotImplementedError` for a type that nothing reads."""
    import gguf  # As above.

    return RawMatrix.of_floats(gguf.dequantize(data, gguf.GGMLQuantizationType(kind.number)))
