"""How weights get from a checkpoint to a back end."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias, TypeVar, runtime_checkable

import attrs
import torch
from torch import Tensor

from callboard_runtime.models.blocks import Blocks

Matrix = TypeVar("Matrix")
Vector_co = TypeVar("Vector_co", covariant=True)
Weight: TypeAlias = Tensor | Blocks


@attrs.frozen
class Linear:
    """A projection as a checkpoint stores it."""

    weight: Weight  # [outputs, inputs]
    bias: Tensor | None = None


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def stored_dtype(self) -> torch.dtype: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor, or a `ModelError` if it is missing or has another shape."""


@runtime_checkable
class QuantizedTensors(Tensors, Protocol):
    def read_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Like `read`, but what is quantised stays so."""


class Packer(Protocol[Matrix, Vector_co]):
    """Copies a checkpoint's tensors into the form and place that a back end computes with."""

    def matrix(self, *parts: Linear) -> Matrix:
        """Projections of one input, with their outputs side by side."""

    def gated_matrix(self, gate: Linear, up: Linear) -> Matrix: ...

    def unpack(self, matrix: Matrix, gated: bool) -> Linear:
        """The rows of all its parts in order, with the values that they were packed with."""

    def vector(self, weight: Tensor) -> Vector_co: ...


def read_weight(tensors: Tensors, name: str, outputs: int, inputs: int) -> Weight:
    read = tensors.read_matrix if isinstance(tensors, QuantizedTensors) else tensors.read
    return read(name, outputs, inputs)


def dense(weight: Weight) -> Tensor:
    return weight.widen() if isinstance(weight, Blocks) else weight


def all_blocks(parts: Sequence[Linear]) -> list[Blocks] | None:
    """The parts' weights if all are quantised. Otherwise they can be joined only as `dense`."""
    blocks = [part.weight for part in parts if isinstance(part.weight, Blocks)]
    return blocks if len(blocks) == len(parts) else None


def same_values(first: Weight, second: Weight) -> bool:
    slices = (slice(row, row + 1024) for row in range(0, len(first), 1024))
    return all(torch.equal(dense(first[rows]), dense(second[rows])) for rows in slices)
