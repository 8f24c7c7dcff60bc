"""Quantises a checkpoint's matrices as they are read."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.errors import ModelError
from callboard_runtime.models.blocks import BLOCK, Blocks, Layout, in_slices
from callboard_runtime.models.weights import Tensors, Weight, read_weight

INT8, INT4 = Layout(bits=8, zero=128), Layout(bits=4, zero=8)
LAYOUTS = {"int8": INT8, "int4": INT4}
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
        if not blocks.scales.is_meta and not blocks.scales.isfinite().all():
            raise ModelError(f"quantize: {name} has values that are too large, or not finite")
        return blocks


def quantize(weight: Tensor, layout: Layout) -> Blocks:
    outputs, inputs = weight.shape

    def of_rows(rows: slice) -> Blocks:
        padded = functional.pad(weight[rows].detach().float(), (0, -inputs % BLOCK))
        values = torch.unflatten(padded, 1, (-1, BLOCK))
        scales = _choose_scales(values, layout).half()
        codes = _round(values, scales.float(), layout).add_(layout.zero).to(torch.uint8)
        return Blocks.of(layout, inputs, codes.flatten(1), scales[..., 0])

    return of_rows(slice(None)) if weight.is_meta else in_slices(outputs, inputs, of_rows)


def _round(values: Tensor, scales: Tensor, layout: Layout) -> Tensor:
    inverses = torch.where(scales == 0, 0, 1 / scales)
    return (values * inverses).round_().clamp_(-layout.zero, layout.zero - 1)


def _choose_scales(values: Tensor, layout: Layout) -> Tensor:
    """The extreme value goes to the negative end, which has one more code."""
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    if layout.bits == 8:
        return extreme / -127
    # With so few codes it pays to try several roundings, each with its least-squares scale.
    best, best_gain = extreme / -layout.zero, torch.zeros_like(extreme)
    for reach in (-0.8, -0.4, 0, 0.4, 0.8):
        codes = _round(values, extreme / -(layout.zero + reach), layout)
        agreement = (codes * values).sum(-1, keepdim=True)
        scales = agreement / codes.square_().sum(-1, keepdim=True)
        better = scales * agreement > best_gain
        best = torch.where(better, scales, best)
        best_gain = torch.where(better, scales * agreement, best_gain)
    return best
