"""What files of tensors have in common: headers that are known before any weight is read."""

import abc
import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from callboard_runtime.errors import ModelError
from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.raw import RawMatrix


@attrs.frozen
class Header:
    stored_name: str
    shape: tuple[int, ...]
    format: str
    """As the file calls it, such as BF16 or Q4_K."""
    dtype: np.dtype[Any] | None
    """None unless it holds plain floating-point numbers."""
    layout: Layout | None = None
    """None unless it stays quantised."""

    @property
    def values(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """As a matrix, it has one row for each index of its first dimension."""
        return self.shape[0], math.prod(self.shape[1:])


class StoredTensors(abc.ABC):
    def __init__(self, headers: dict[str, Header]) -> None:
        self.headers = headers
        self.unread = set(headers)
        self.on_read: Callable[[int, int], None] = lambda done, total: None

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def stored_dtype(self) -> str:
        """That of most weights, which says more than a config's word for it."""
        totals = {"bfloat16": 0}
        for header in self.headers.values():
            dtype = "bfloat16" if header.dtype is None else header.dtype.name
            totals[dtype] = totals.get(dtype, 0) + header.values
        return max(totals, key=totals.__getitem__)

    def read(self, name: str, *shape: int) -> Floats:
        return self.read_matrix(name, *shape).widen().reshape(shape)

    def read_matrix(self, name: str, *shape: int) -> RawMatrix:
        if (header := self.headers.get(name)) is None:
            raise ModelError(f"the checkpoint has no tensor named {name}")
        if header.shape != shape:
            raise ModelError(
                f"{header.stored_name} has shape {header.shape}; the config implies {shape}"
            )
        weight = self._load(name)
        self.unread.discard(name)
        self.on_read(len(self.headers) - len(self.unread), len(self.headers))
        return weight

    def _unsupported(self, name: str) -> ModelError:
        stored = self.headers[name]
        return ModelError(
            f"{stored.stored_name} is stored as {stored.format}, which is not supported"
        )

    @abc.abstractmethod
    def _load(self, name: str) -> RawMatrix: ...
