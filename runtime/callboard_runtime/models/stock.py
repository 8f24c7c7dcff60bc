"""A model's packed weights, with a record of which tensors went into each.

That record is what lets an adapter find its places, and an update repack only what it changes.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import attrs
import numpy as np

from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.weights import Linear, Packer, Tensors, read_floats, read_weight

Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")


@attrs.frozen
class Part:
    """One of a checkpoint's projections, as part of a packed matrix."""

    name: str
    outputs: int
    inputs: int
    biased: bool = False
    rows: tuple[int, ...] | None = None
    """The outputs that are used, in their new order. None takes all as they are."""

    @property
    def width(self) -> int:
        return self.outputs if self.rows is None else len(self.rows)

    @property
    def selection(self) -> slice | list[int]:
        return slice(None) if self.rows is None else list(self.rows)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        bias = {f"{self.name}.bias": (self.outputs,)} if self.biased else {}
        return {f"{self.name}.weight": (self.outputs, self.inputs), **bias}


@attrs.frozen
class Site:
    """The parts of a matrix that an adapter can add to."""

    first: int = 0
    """The index of the first in `Stock.parts`."""
    parts: tuple[Part, ...] = ()

    @property
    def edges(self) -> list[int]:
        """Where each part's outputs begin, and where the last one's end."""
        return [0, *accumulate(part.width for part in self.parts)]


class Projection(NamedTuple, Generic[Matrix]):
    matrix: Matrix
    site: Site


@attrs.frozen
class Stock(Generic[Matrix, Vector]):
    matrices: dict[tuple[Part, ...], Matrix] = attrs.Factory(dict)
    vectors: dict[str, Vector] = attrs.Factory(dict)
    shapes: dict[str, tuple[int, ...]] = attrs.Factory(dict)
    """Of every tensor that the model is made from."""
    parts: list[Part] = attrs.Factory(list)
    """Those that an adapter can add to."""


@attrs.frozen
class Loader(Generic[Matrix, Vector]):
    """Packs what a model asks for. With a `previous` stock, that supplies what `tensors` lack."""

    tensors: Tensors
    packer: Packer[Matrix, Vector]
    previous: Stock[Matrix, Vector] | None = None
    stock: Stock[Matrix, Vector] = attrs.Factory(Stock)

    def vector(
        self, name: str, *shape: int, prepare: Callable[[Floats], Floats] = np.ravel
    ) -> Vector:
        if self.previous and name not in self.tensors:
            packed = self.previous.vectors[name]
        else:
            with np.errstate(all="ignore"):  # A checkpoint may hold any values.
                prepared = prepare(read_floats(self.tensors, name, *shape))
            packed = self.packer.vector(prepared)
        self.stock.vectors[name], self.stock.shapes[name] = packed, shape
        return packed

    def matrix(self, *parts: Part, gated: bool = False) -> Matrix:
        shapes = {name: shape for part in parts for name, shape in part.shapes.items()}
        given = [name in self.tensors for name in shapes]
        if self.previous and not any(given):
            packed = self.previous.matrices[parts]
        else:
            old = None
            if self.previous and not all(given):
                old = self.packer.unpack(self.previous.matrices[parts], gated)
            starts = Site(parts=parts).edges
            linears = [self._read(*each, old) for each in zip(parts, starts, strict=False)]
            packed = self.packer.gated_matrix(*linears) if gated else self.packer.matrix(*linears)
        self.stock.matrices[parts] = packed
        self.stock.shapes.update(shapes)
        return packed

    def projection(self, *parts: Part, gated: bool = False) -> Projection[Matrix]:
        site = Site(len(self.stock.parts), parts)
        self.stock.parts.extend(parts)
        return Projection(self.matrix(*parts, gated=gated), site)

    def _read(self, part: Part, start: int, old: Linear | None) -> Linear:
        weight_name, bias_name = f"{part.name}.weight", f"{part.name}.bias"
        place, bias = slice(start, start + part.width), None
        if old and weight_name not in self.tensors:
            weight = old.weight[place]
        else:
            weight = read_weight(self.tensors, weight_name, part.outputs, part.inputs)
            weight = weight[part.selection]
        if old and old.bias is not None and bias_name not in self.tensors:
            bias = old.bias[place]
        elif part.biased:
            bias = read_floats(self.tensors, bias_name, part.outputs)[part.selection]
        return Linear(weight, bias)
