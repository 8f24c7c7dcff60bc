"""Weights as torch tensors, plain or quantised, and what plain torch does with them."""

import attrs
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.models.blocks import Blocks, concatenate
from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.raw import RawMatrix, row_slices
from callboard_runtime.models.torch_weights import TorchWeight, as_torch, dense
from callboard_runtime.models.weights import Linear, Weight

_WIDENED_AT_ONCE = 2**22


@attrs.frozen
class TorchLinear:
    """A projection on its device."""

    weight: TorchWeight  # [outputs, inputs]
    bias: Tensor | None = None


@attrs.define
class TorchPacker:
    device: torch.device
    dtype: torch.dtype
    bytes_packed: int = 0

    def matrix(self, *parts: Linear) -> TorchLinear:
        """In an update, new parts can be on the device while those that stay are on the host."""
        weight = self._join([part.weight for part in parts])
        self.bytes_packed += weight.nbytes
        biases = [part.bias for part in parts if part.bias is not None]
        return TorchLinear(weight, self.vector(np.concatenate(biases)) if biases else None)

    def gated_matrix(self, gate: Linear, up: Linear) -> TorchLinear:
        return self.matrix(gate, up)

    def unpack(self, matrix: TorchLinear, gated: bool) -> Linear:
        weight, bias = matrix.weight, matrix.bias
        on_host = weight.map(Tensor.cpu) if isinstance(weight, Blocks) else weight.cpu()
        return Linear(on_host, None if bias is None else bias.cpu().float().numpy())

    def vector(self, weight: Floats) -> Tensor:
        packed = torch.tensor(weight, device="cpu").to(self.device, self.dtype)
        self.bytes_packed += packed.nbytes
        return packed

    def _join(self, parts: list[Weight]) -> TorchWeight:
        if all(map(_is_quantized, parts)):
            blocks = [each for each in map(as_torch, parts) if isinstance(each, Blocks)]
            return concatenate([each.map(lambda array: array.to(self.device)) for each in blocks])
        sizes, inputs = [len(part) for part in parts], parts[0].shape[1]
        joined = torch.empty(sum(sizes), inputs, device=self.device, dtype=self.dtype)
        for target, part in zip(joined.split_with_sizes(sizes), parts, strict=True):
            if isinstance(part, RawMatrix):  # In slices, so that the host never holds all of it.
                for rows in row_slices(len(part), inputs, _WIDENED_AT_ONCE):
                    target[rows].copy_(dense(part[rows]))
            else:
                target.copy_(dense(part))
        return joined


def _is_quantized(weight: Weight) -> bool:
    if isinstance(weight, RawMatrix):
        return weight.encoding.layout is not None
    return isinstance(weight, Blocks)


def project(x: Tensor, matrix: TorchLinear) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`."""
    weight = matrix.weight
    if not isinstance(weight, Blocks):
        return functional.linear(x, weight, matrix.bias)
    size = max(1, _WIDENED_AT_ONCE // weight.inputs)
    slices = (weight[row : row + size].widen() for row in range(0, len(weight), size))
    product = torch.cat([functional.linear(x.float(), part) for part in slices], dim=-1)
    return (product if matrix.bias is None else product + matrix.bias).to(x.dtype)


def look_up(table: TorchLinear, tokens: list[int]) -> Tensor:
    """A matrix's rows, in float32."""
    return dense(table.weight[tokens]).float()
