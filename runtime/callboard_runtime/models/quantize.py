"""Quantises a checkpoint's matrices as they are read."""

from typing import TYPE_CHECKING

import attrs

from callboard_runtime.errors import ModelError
from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.raw import RawMatrix
from callboard_runtime.models.weights import Tensors, Weight, read_weight

if TYPE_CHECKING:
    from torch import Tensor

INT8, INT4 = Layout(bits=8, zero=128), Layout(bits=4, zero=0, has_offsets=True)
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

    def stored_dtype(self) -> str:
        return self.tensors.stored_dtype()

    def read(self, name: str, *shape: int) -> "Floats | Tensor":
        return self.tensors.read(name, *shape)

    def read_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        weight = read_weight(self.tensors, name, outputs, inputs)
        if self.mode is None or (isinstance(weight, RawMatrix) and weight.encoding.layout):
            return weight
        # These import torch, which a load without `quantize` does not need.
        from callboard_runtime.models.blocks import Blocks
        from callboard_runtime.models.rounding import quantize

        if isinstance(weight, Blocks):
            return weight
        blocks = quantize(weight, layout_for(name, self.mode))
        factors = (each for each in (blocks.scales, blocks.offsets) if each is not None)
        if not all(each.is_meta or each.isfinite().all() for each in factors):
            raise ModelError(f"quantize: {name} has values that are too large, or not finite")
        return blocks
