"""Quantises a checkpoint's matrices as they are read."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.errors import ModelError
from callboard_runtime.models.blocks import BLOCK, Blocks, Layout, in_slices
from callboard_runtime.models.weights import Tensors, Weight, read_weight

INT8, INT4 = Layout(bits=8, zero=128), Layout(bits=4, zero=0, has_offsets=True)
LAYOUTS = {"int8": INT8, "int4": INT4}
_REFITS = 3
_VOCABULARY = ("embed_tokens.weight", "lm_head.weight")


def layout_for(name: str, mode: str) -> Layout:
    """Logits suffer most from rounding, so the vocabulary's matrices keep 8 bits."""
    return INT8 if name.endswith(_VOCABULARY) else LAYOUTS[mode]


@attrs.frozen
class Quantizing:
    """Other tensors, with each matrix quantised that is not already."""

    tensors: Tensors
    mode: str | None

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def stored_dtype(self) -> torch.dtype:
        return self.tensors.stored_dtype()

    def read(self, name: str, *shape: int) -> Tensor:
        return self.tensors.read(name, *shape)

    def read_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        weight = read_weight(self.tensors, name, outputs, inputs)
        if self.mode is None or isinstance(weight, Blocks):
            return weight
        blocks = quantize(weight, layout_for(name, self.mode))
        factors = (each for each in (blocks.scales, blocks.offsets) if each is not None)
        if not weight.is_meta and not all(each.isfinite().all() for each in factors):
            raise ModelError(f"quantize: {name} has values that are too large, or not finite")
        return blocks


def quantize(weight: Tensor, layout: Layout) -> Blocks:
    outputs, inputs = weight.shape

    def of_rows(rows: slice) -> Blocks:
        padded = functional.pad(weight[rows].detach().float(), (0, -inputs % BLOCK))
        values = torch.unflatten(padded, 1, (-1, BLOCK))
        factors = _fit_line(values, layout) if layout.has_offsets else _fit_scale(values, layout)
        stored = [factor.half() for factor in factors]
        codes = _round(values, layout, *(factor.float() for factor in stored)).to(torch.uint8)
        return Blocks.of(layout, inputs, codes.flatten(1), *(factor[..., 0] for factor in stored))

    return of_rows(slice(None)) if weight.is_meta else in_slices(outputs, inputs, of_rows)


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
