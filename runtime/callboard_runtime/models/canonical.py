"""The canonical bytes of quantised weights, and what NumPy does with them.

One span of one row holds these sections, in this order and without those that its layout lacks:

    scale | offset | scale steps | offset steps | low plane | high plane

Each function here takes or gives an array with one span in each of its rows.
"""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from callboard_runtime.models.layout import PLANES, Layout, pack_planes

Array: TypeAlias = npt.NDArray[Any]
Bytes: TypeAlias = npt.NDArray[np.uint8]
Floats: TypeAlias = npt.NDArray[np.float32]


def sections(layout: Layout) -> dict[str, tuple[type[np.generic], int]]:
    """The type and the length of each section, under its name in `Blocks`."""
    groups = layout.has_steps * layout.span // layout.group
    low, high = (layout.span * bits // 32 for bits in PLANES[layout.bits])
    every: dict[str, tuple[type[np.generic], int]] = {
        "scales": (np.float16, 1),
        "offsets": (np.float16, int(layout.has_offsets)),
        "scale_steps": (np.int8, groups),
        "offset_steps": (np.int8, groups * layout.has_offsets),
        "low": (np.int32, low),
        "high": (np.int32, high),
    }
    return {name: (dtype, length) for name, (dtype, length) in every.items() if length}


def split(layout: Layout, spans: Bytes) -> dict[str, Array]:
    """A copy of each section, since a section need not be aligned within its span."""
    arrays, end = {}, 0
    for name, (dtype, length) in sections(layout).items():
        start, end = end, end + length * np.dtype(dtype).itemsize
        arrays[name] = spans[:, start:end].copy().view(dtype)
    return arrays


def join(layout: Layout, codes: Bytes, *factors: Array | None) -> Bytes:
    """From a byte for each code, and the sections that come before the planes."""
    planes = pack_planes(np.ascontiguousarray(codes).view(np.int32), layout.bits)
    present = (np.ascontiguousarray(each) for each in (*factors, *planes) if each is not None)
    return np.hstack([each.view(np.uint8) for each in present])


def widen(layout: Layout, spans: Bytes) -> Floats:
    """The values, with the same bits as `Blocks.widen` gives."""
    arrays = split(layout, spans)

    def by_group(factors: str, steps: str) -> Array:
        product: Array = arrays[factors].astype(np.float32) * arrays.get(steps, 1)
        return product[..., None]

    codes = _codes(layout, arrays).reshape(len(spans), -1, layout.group)
    values = codes.astype(np.float32) - np.float32(layout.zero)
    values *= by_group("scales", "scale_steps")
    if layout.has_offsets:
        values += by_group("offsets", "offset_steps")
    return values.reshape(len(spans), layout.span)


def convert(layout: Layout, spans: Bytes, target: Layout) -> Bytes:
    """The same values in a layout that holds them, whose spans may be shorter."""
    arrays = split(layout, spans)
    codes = _codes(layout, arrays) + np.uint8(target.zero - layout.zero)
    codes = codes.reshape(-1, target.span)

    def spread(name: str, dtype: type[np.generic], length: int) -> Array:
        if name not in arrays:
            return np.full((len(codes), length), 0 if name == "offsets" else 1, dtype)
        return arrays[name].repeat(len(codes) * length // arrays[name].size).reshape(-1, length)

    wanted = sections(target).items()
    factors = (spread(name, *each) for name, each in wanted if name not in ("low", "high"))
    return join(target, codes, *factors)


def _codes(layout: Layout, arrays: dict[str, Array]) -> Bytes:
    low, high = PLANES[layout.bits]
    codes = _unpack(arrays["low"], low)
    return codes | _unpack(arrays["high"], high) * np.uint8(2**low) if high else codes


def _unpack(words: Array, bits: int) -> Bytes:
    fours = np.stack([words >> shift for shift in range(0, 8, bits)], axis=-1)
    return fours.reshape(len(words), -1).view(np.uint8) & np.uint8(2**bits - 1)
