"""Packs a checkpoint's matrices into the panels that the product kernel streams."""

import attrs
import numpy as np
import torch

from callboard_runtime.backends.cpu.kernels.machine import HAS_BF16_DOT
from callboard_runtime.backends.cpu.kernels.products import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.memory import Arena, Array, round_up
from callboard_runtime.models.ops import Linear


@attrs.frozen
class Precision:
    """The element types that the kernels are compiled for. bfloat16 goes as uint16."""

    stored: np.generic
    operand: np.generic

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Precision":
        if dtype == torch.float32:
            return cls(np.float32(0), np.float32(0))
        return cls(np.uint16(0), np.uint16(0) if HAS_BF16_DOT else np.float32(0))


@attrs.frozen(eq=False)
class Panels:
    words: Array  # [panels, steps, PANEL] of 4 bytes: a float32, or two bfloat16s
    bias: Array | None
    outputs: int
    inputs: int
    depth: int
    """The inputs, padded to whole steps."""

    @property
    def width(self) -> int:
        """The columns, with their padding."""
        return len(self.words) * PANEL


class PanelPacker:
    def __init__(self, dtype: torch.dtype) -> None:
        self.arena = Arena()
        self._dtype = dtype

    def matrix(self, *parts: Linear) -> Panels:
        outputs = sum(len(part.weight) for part in parts)
        panels, first = self._allocate(outputs, round_up(outputs, PANEL), parts[0]), 0
        for part in parts:
            self._place(panels, part, np.arange(first, first + len(part.weight)))
            first += len(part.weight)
        return panels

    def gated_matrix(self, gate: Linear, up: Linear) -> Panels:
        outputs = len(gate.weight)
        panels = self._allocate(outputs, 2 * round_up(outputs, HALF_PANEL), gate)
        panel, lane = np.divmod(np.arange(outputs), HALF_PANEL)
        self._place(panels, gate, panel * PANEL + lane)
        self._place(panels, up, panel * PANEL + HALF_PANEL + lane)
        return panels

    def vector(self, weight: torch.Tensor) -> Array:
        vector = self.arena.zeros(round_up(len(weight), PANEL), np.float32)
        vector[: len(weight)] = weight.to(self._dtype).float().numpy()
        return vector

    def _allocate(self, outputs: int, width: int, like: Linear) -> Panels:
        steps = -(-like.weight.shape[1] * self._dtype.itemsize // 4)
        words = self.arena.zeros(width * steps, np.int32).reshape(-1, steps, PANEL)
        bias = None if like.bias is None else self.arena.zeros(width, np.float32)
        return Panels(words, bias, outputs, like.weight.shape[1], steps * 4 // self._dtype.itemsize)

    def _place(self, panels: Panels, part: Linear, columns: Array) -> None:
        """Write a projection's rows into the given columns, a run within one panel at a time."""
        weight = part.weight.to(self._dtype)
        if weight.shape[1] < panels.depth:
            weight = torch.nn.functional.pad(weight, (0, 1))
        words = weight.view(torch.uint8).numpy().view(np.int32)
        starts = np.flatnonzero(np.diff(columns // PANEL, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(columns)], strict=True):
            panel, lane = divmod(int(columns[start]), PANEL)
            panels.words[panel, :, lane : lane + end - start] = words[start:end].T
        if panels.bias is not None and part.bias is not None:
            panels.bias[columns] = part.bias.to(self._dtype).float().numpy()
