"""Quantised matrices as torch tensors. `layout` says how their values are held."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from callboard_runtime.models.layout import PLANES, Layout, pack_planes
from callboard_runtime.models.raw import row_slices


@attrs.frozen(eq=False)
class Blocks:
    """Like a tensor, it has a `shape`, `nbytes` and a length, and indexing it selects rows."""

    layout: Layout
    inputs: int
    low: Tensor  # int32 [outputs, words]
    high: Tensor | None
    scales: Tensor  # float16 [outputs, spans]
    offsets: Tensor | None = None
    scale_steps: Tensor | None = None  # int8 [outputs, groups]
    offset_steps: Tensor | None = None

    @classmethod
    def of(cls, layout: Layout, inputs: int, codes: Tensor, *factors: Tensor | None) -> "Blocks":
        """From uint8 codes, and the scales and what follows them."""
        planes = pack_planes(codes.contiguous().view(torch.int32), layout.bits)
        return cls.from_arrays(layout, inputs, [*planes, *factors])

    @classmethod
    def from_arrays(cls, layout: Layout, inputs: int, arrays: Sequence[Any]) -> "Blocks":
        return cls(layout, inputs, *arrays)

    @property
    def arrays(self) -> tuple[Tensor | None, ...]:
        return self.low, self.high, self.scales, self.offsets, self.scale_steps, self.offset_steps

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays if array is not None)

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, rows: slice | Tensor | list[int]) -> "Blocks":
        return self.map(lambda array: array[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Blocks":
        arrays = [None if array is None else change(array) for array in self.arrays]
        return self.from_arrays(self.layout, self.inputs, arrays)

    def codes(self) -> Tensor:
        low, high = PLANES[self.layout.bits]
        codes = _unpack(self.low, low)
        return codes if self.high is None else codes | _unpack(self.high, high) << low

    def widen(self) -> Tensor:
        """The values, in float32."""
        layout = self.layout

        def by_group(factors: Tensor, steps: Tensor | None) -> Tensor:
            spread = factors.float().repeat_interleave(layout.span // layout.group, dim=1)
            return (spread if steps is None else spread * steps)[..., None]

        values = torch.unflatten(self.codes(), 1, (-1, layout.group)).float().sub_(layout.zero)
        values *= by_group(self.scales, self.scale_steps)
        if self.offsets is not None:
            values += by_group(self.offsets, self.offset_steps)
        return values.flatten(1)[:, : self.inputs]

    def converted(self, layout: Layout) -> "Blocks":
        """The same values in a layout that holds them."""
        mine = self.layout
        if layout == mine:
            return self
        codes = self.codes() + (layout.zero - mine.zero)

        def spread(array: Tensor | None, size: int, missing: Tensor) -> Tensor:
            if array is None:
                return missing.to(codes.device).repeat(len(self), codes.shape[1] // size)
            return array.repeat_interleave(codes.shape[1] // size // array.shape[1], dim=1)

        zero, one = torch.zeros(1, dtype=torch.float16), torch.ones(1, dtype=torch.int8)
        steps, offsets = layout.has_steps, layout.has_offsets
        return self.of(
            layout,
            self.inputs,
            codes,
            spread(self.scales, layout.span, zero),
            spread(self.offsets, layout.span, zero) if offsets else None,
            spread(self.scale_steps, layout.group, one) if steps else None,
            spread(self.offset_steps, layout.group, one) if steps and offsets else None,
        )


def concatenate(parts: Sequence[Blocks]) -> Blocks:
    layout = Layout.holding([part.layout for part in parts])
    parts = [part.converted(layout) for part in parts]
    alike: Any = zip(*(part.arrays for part in parts), strict=True)
    arrays = [None if each[0] is None else torch.cat(each) for each in alike]
    return Blocks.from_arrays(parts[0].layout, parts[0].inputs, arrays)


def in_slices(outputs: int, inputs: int, make: Callable[[slice], Blocks]) -> Blocks:
    """Build a matrix from a few rows at a time, whose temporaries stay in the cache."""
    whole = make(slice(0, 1)).map(lambda array: array.new_empty((outputs, array.shape[1])))
    for rows in row_slices(outputs, inputs):
        for target, source in zip(whole.arrays, make(rows).arrays, strict=True):
            if target is not None and source is not None:
                target[rows] = source
    return whole


def _unpack(words: Tensor, bits: int) -> Tensor:
    fours = torch.stack([words >> shift for shift in range(0, 8, bits)], dim=-1)
    return fours.flatten(1).view(torch.uint8) & (1 << bits) - 1
