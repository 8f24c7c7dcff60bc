"""How weights get from a checkpoint to a back end."""

from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar, runtime_checkable

import attrs
import numpy as np

from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.raw import RawMatrix, row_slices

if TYPE_CHECKING:
    from torch import Tensor

    from callboard_runtime.models.blocks import Blocks

Matrix = TypeVar("Matrix")
Vector_co = TypeVar("Vector_co", covariant=True)
Weight: TypeAlias = "RawMatrix | Tensor | Blocks"
_COMPARED_AT_ONCE = 2**20


@attrs.frozen
class Linear:
    """A projection as a checkpoint stores it."""

    weight: Weight  # [outputs, inputs]
    bias: Floats | None = None


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def stored_dtype(self) -> str:
        """The name of the type of most weights, such as "bfloat16"."""

    def read(self, name: str, *shape: int) -> "Floats | Tensor":
        """The tensor, or a `ModelError` if it is missing or has another shape."""


@runtime_checkable
class MatrixSource(Tensors, Protocol):
    def read_matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        """Like `read`, but what is quantised stays so, and what is in a file is not read yet."""


class Packer(Protocol[Matrix, Vector_co]):
    """Copies a checkpoint's tensors into the form and place that a back end computes with."""

    def matrix(self, *parts: Linear) -> Matrix:
        """Projections of one input, with their outputs side by side."""

    def gated_matrix(self, gate: Linear, up: Linear) -> Matrix: ...

    def unpack(self, matrix: Matrix, gated: bool) -> Linear:
        """The rows of all its parts in order, with the values that they were packed with."""

    def vector(self, weight: Floats) -> Vector_co: ...


def read_weight(tensors: Tensors, name: str, outputs: int, inputs: int) -> Weight:
    if isinstance(tensors, MatrixSource):
        return tensors.read_matrix(name, outputs, inputs)
    values = tensors.read(name, outputs, inputs)
    return RawMatrix.of_floats(values) if isinstance(values, np.ndarray) else values


def read_floats(tensors: Tensors, name: str, *shape: int) -> Floats:
    """A small tensor, such as a bias, in host memory."""
    values = tensors.read(name, *shape)
    if isinstance(values, np.ndarray):
        return values
    if values.is_meta:  # It has no values, and serves only to measure a model.
        return np.zeros(shape, np.float32)
    return values.float().numpy(force=True)


def same_values(first: Weight, second: Weight) -> bool:
    slices = row_slices(len(first), first.shape[1], _COMPARED_AT_ONCE)
    return all(_same_rows(first[rows], second[rows]) for rows in slices)


def _same_rows(first: Weight, second: Weight) -> bool:
    if isinstance(first, RawMatrix) and isinstance(second, RawMatrix):
        if first.encoding == second.encoding and np.array_equal(first.read(), second.read()):
            return True
        return np.array_equal(first.widen(), second.widen())
    # Whoever made a weight that is not raw has imported torch already.
    from callboard_runtime.models.torch_weights import dense

    return dense(first).equal(dense(second))
