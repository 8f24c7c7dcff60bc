"""Weights as torch holds them: a tensor, or `Blocks` if they are quantised."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from callboard_runtime.models import canonical
from callboard_runtime.models.blocks import Blocks, in_slices
from callboard_runtime.models.raw import RawMatrix

TorchWeight: TypeAlias = Tensor | Blocks


def as_torch(weight: RawMatrix | TorchWeight) -> TorchWeight:
    """A raw matrix is read into host memory. Any other stays where it is."""
    if not isinstance(weight, RawMatrix):
        return weight
    if (layout := weight.encoding.layout) is None:
        dtype: torch.dtype = getattr(torch, str(weight.encoding.dtype))
        return torch.from_numpy(weight.read()).view(dtype)

    def of_rows(rows: slice) -> Blocks:
        some = weight[rows]
        arrays: dict[str, Any] = {"high": None}
        for name, array in canonical.split(layout, some.read_spans()).items():
            arrays[name] = torch.from_numpy(array.reshape(len(some), -1))
        return Blocks(layout, weight.inputs, **arrays)

    return in_slices(*weight.shape, of_rows)


def dense(weight: RawMatrix | TorchWeight) -> Tensor:
    held = as_torch(weight)
    return held.widen() if isinstance(held, Blocks) else held
