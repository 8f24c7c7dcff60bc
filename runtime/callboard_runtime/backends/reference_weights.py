"""Weights as torch tensors, plain or quantised, and what plain torch does with them."""

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.models.blocks import Blocks, concatenate
from callboard_runtime.models.weights import Linear, Weight, all_blocks, dense

_WIDENED_AT_ONCE = 2**22


@attrs.define
class TorchPacker:
    device: torch.device
    dtype: torch.dtype
    bytes_packed: int = 0

    def matrix(self, *parts: Linear) -> Linear:
        """In an update, new parts can be on the device while those that stay are on the host."""
        biases = [part.bias.to(self.device) for part in parts if part.bias is not None]
        weight: Weight
        if blocks := all_blocks(parts):
            weight = concatenate([each.map(lambda array: array.to(self.device)) for each in blocks])
        else:
            sizes, inputs = [len(part.weight) for part in parts], parts[0].weight.shape[1]
            weight = torch.empty(sum(sizes), inputs, device=self.device, dtype=self.dtype)
            for rows, part in zip(weight.split_with_sizes(sizes), parts, strict=True):
                rows.copy_(dense(part.weight))
        self.bytes_packed += weight.nbytes
        return Linear(weight, self.vector(torch.cat(biases)) if biases else None)

    def gated_matrix(self, gate: Linear, up: Linear) -> Linear:
        return self.matrix(gate, up)

    def unpack(self, matrix: Linear, gated: bool) -> Linear:
        weight, bias = matrix.weight, matrix.bias
        on_host = weight.map(Tensor.cpu) if isinstance(weight, Blocks) else weight.cpu()
        return Linear(on_host, None if bias is None else bias.cpu())

    def vector(self, weight: Tensor) -> Tensor:
        packed = weight.to(self.device, self.dtype, copy=True)
        self.bytes_packed += packed.nbytes
        return packed


def project(x: Tensor, matrix: Linear) -> Tensor:
    """`x @ weight.T + bias`, in the type of `x`."""
    weight = matrix.weight
    if not isinstance(weight, Blocks):
        return functional.linear(x, weight, matrix.bias)
    size = max(1, _WIDENED_AT_ONCE // weight.inputs)
    slices = (weight[row : row + size].widen() for row in range(0, len(weight), size))
    product = torch.cat([functional.linear(x.float(), part) for part in slices], dim=-1)
    return (product if matrix.bias is None else product + matrix.bias).to(x.dtype)


def look_up(table: Linear, tokens: list[int]) -> Tensor:
    """A matrix's rows, in float32."""
    return dense(table.weight[tokens]).float()
