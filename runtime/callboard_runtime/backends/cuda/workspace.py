"""The device buffers that tapes compute in. Once made, a buffer never moves."""

from typing import Any

import torch
from torch import Tensor


class Workspace:
    def __init__(self, device: torch.device, max_rows: int) -> None:
        self.max_rows = max_rows
        self._device = device
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    def constant(self, values: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
        if (values, dtype) not in self._buffers:
            self._buffers[values, dtype] = torch.tensor(values, dtype=dtype, device=self._device)
        return self._buffers[values, dtype]

    def buffer(self, purpose: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """The same memory for the same arguments, with whatever was last left in it."""
        key = (purpose, dtype, shape)
        if key not in self._buffers:
            self._buffers[key] = torch.empty(shape, dtype=dtype, device=self._device)
        return self._buffers[key]

    def rows(self, purpose: str, dtype: torch.dtype, rows: int, width: int) -> Tensor:
        return self.buffer(purpose, dtype, self.max_rows, width)[:rows]
