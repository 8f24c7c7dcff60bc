"""Rounds a matrix to the codes and scales of a layout."""

import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.models.blocks import Blocks, in_slices
from callboard_runtime.models.layout import BLOCK, Layout
from callboard_runtime.models.raw import RawMatrix
from callboard_runtime.models.torch_weights import dense

_REFITS = 3


def quantize(weight: RawMatrix | Tensor, layout: Layout) -> Blocks:
    outputs, inputs = weight.shape

    def of_rows(rows: slice) -> Blocks:
        padded = functional.pad(dense(weight[rows]).detach().float(), (0, -inputs % BLOCK))
        values = torch.unflatten(padded, 1, (-1, BLOCK))
        factors = _fit_line(values, layout) if layout.has_offsets else _fit_scale(values, layout)
        stored = [factor.half() for factor in factors]
        codes = _round(values, layout, *(factor.float() for factor in stored)).to(torch.uint8)
        return Blocks.of(layout, inputs, codes.flatten(1), *(factor[..., 0] for factor in stored))

    is_meta = isinstance(weight, Tensor) and weight.is_meta
    return of_rows(slice(None)) if is_meta else in_slices(outputs, inputs, of_rows)


def _round(values: Tensor, layout: Layout, scales: Tensor, offsets: Tensor | int = 0) -> Tensor:
    steps = (values - offsets).mul_(torch.where(scales == 0, 0, 1 / scales))
    return steps.round_().add_(layout.zero).clamp_(0, 2**layout.bits - 1)


def _fit_scale(values: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    return (values.abs().amax(-1, keepdim=True) / (layout.zero - 1),)


def _fit_line(values: Tensor, layout: Layout) -> tuple[Tensor, ...]:
    """Span each group's range, then in turn round and fit a line by least squares."""
    offsets, mean = values.amin(-1, keepdim=True), values.mean(-1, keepdim=True)
    scales = (values.amax(-1, keepdim=True) - offsets) / (2**layout.bits - 1)
    for _ in range(_REFITS):
        codes = _round(values, layout, scales, offsets)
        middle = codes.mean(-1, keepdim=True)
        codes -= middle
        spread = torch.linalg.vecdot(codes, codes).clamp_(min=0.5)  # Less only if all are equal.
        scales = (torch.linalg.vecdot(codes, values) / spread)[..., None]
        offsets = mean - scales * middle
    return scales, offsets
