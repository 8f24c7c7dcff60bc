"""Packs a checkpoint's matrices into the panels that the product kernel streams."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

from callboard_runtime.backends.cpu.kernels.blocks import quantized_words
from callboard_runtime.backends.cpu.kernels.machine import HAS_BF16_DOT
from callboard_runtime.backends.cpu.kernels.products import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.records import LAYOUT, OP
from callboard_runtime.backends.cpu.kernels.squeeze import (
    FREED,
    SQUEEZED_WORDS,
    USUAL,
    squeeze,
    unsqueeze,
)
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up
from callboard_runtime.models.blocks import PLANES, Blocks, Layout, in_one_layout
from callboard_runtime.models.weights import Linear, all_blocks, dense

_SECTIONS = {
    "scales": np.float16,
    "offsets": np.float16,
    "scale_steps": np.int8,
    "offset_steps": np.int8,
    "low": np.int32,
    "high": np.int32,
}
"""The arrays of `Blocks`, in the order that they have in a span."""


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
    words: Array  # [panels, steps, words of a step]; a word is a float32 or two bfloat16s
    patch_edges: Array | None
    patches: Array | None
    bias: Array | None
    outputs: int
    inputs: int
    depth: int
    """The inputs, padded to whole steps."""
    layout: Array | None = None
    """A LAYOUT record, if the matrix is quantised. `words` then has spans in place of steps."""

    @property
    def quantized_words(self) -> int:
        """The size of a row of inputs, once it is quantised for this matrix."""
        assert self.layout is not None
        return quantized_words(self.depth, int(self.layout["group"][0]))

    @property
    def width(self) -> int:
        """The columns, with their padding."""
        return len(self.words) * PANEL

    def fields(self) -> dict[str, int]:
        """As an op's record names them."""
        return {
            "weight": address(self.words),
            "patch_edges": address(self.patch_edges),
            "patches": address(self.patches),
            "bias": address(self.bias),
            "layout": address(self.layout),
            "panel_bytes": self.words.strides[0],
            "step_bytes": self.words.strides[1],
            "width": self.width,
            "depth": self.depth,
        }


class PanelPacker:
    def __init__(self, dtype: torch.dtype) -> None:
        self.arena = Arena()
        self._dtype = dtype

    def matrix(self, *parts: Linear) -> Panels:
        edges = np.cumsum([0, *(len(part.weight) for part in parts)]).tolist()
        columns = [np.arange(first, end) for first, end in itertools.pairwise(edges)]
        return self._pack(parts, columns, outputs=edges[-1])

    def gated_matrix(self, gate: Linear, up: Linear) -> Panels:
        return self._pack((gate, up), _gated_columns(len(gate.weight)), outputs=len(gate.weight))

    def unpack(self, matrix: Panels, gated: bool) -> Linear:
        columns = np.hstack(_gated_columns(matrix.outputs)) if gated else np.arange(matrix.outputs)
        bias = None if matrix.bias is None else torch.from_numpy(matrix.bias[columns])
        if matrix.layout is not None:
            return Linear(_unpack_blocks(matrix, matrix.layout[0], columns), bias)
        rows = _rows_of(matrix.words if matrix.patch_edges is None else _expanded(matrix), columns)
        weight = rows if rows.dtype == torch.float16 else rows.view(self._dtype)
        return Linear(weight[:, : matrix.inputs], bias)

    def vector(self, weight: torch.Tensor) -> Array:
        vector = self.arena.zeros(round_up(len(weight), PANEL), np.float32)
        vector[: len(weight)] = weight.to(self._dtype).float().numpy()
        return vector

    def _pack(self, parts: Sequence[Linear], columns: list[Array], outputs: int) -> Panels:
        """Put each part's rows into its columns, which ascend."""
        width, inputs = round_up(int(columns[-1][-1]) + 1, PANEL), parts[0].weight.shape[1]
        count = width // PANEL
        bias = None if parts[0].bias is None else self.arena.zeros(width, np.float32)
        for part, places in zip(parts, columns, strict=True):
            if bias is not None and part.bias is not None:
                bias[places] = part.bias.to(self._dtype).float().numpy()
        if blocks := all_blocks(parts):
            spans, layout = self._pack_blocks(in_one_layout(blocks), columns, count)
            depth = spans.shape[1] * int(layout["span"][0])
            return Panels(spans, None, None, bias, outputs, inputs, depth, layout)

        sources = self._as_steps([dense(part.weight) for part in parts])
        steps = sources[0].shape[1]
        depth = steps * 4 // self._dtype.itemsize
        if self._dtype == torch.bfloat16 and _squeezes_well(sources):
            return Panels(*self._squeeze(count, sources, columns), bias, outputs, inputs, depth)
        words = self.arena.zeros(width * steps, sources[0].dtype).reshape(count, steps, PANEL)
        for index, panel in enumerate(words):
            _fill(panel, index, sources, columns)
        return Panels(words, None, None, bias, outputs, inputs, depth)

    def _pack_blocks(
        self, parts: list[Blocks], columns: list[Array], count: int
    ) -> tuple[Array, Array]:
        layout, span_count = parts[0].layout, parts[0].scales.shape[1]
        span_bytes = PANEL * layout.row_bytes(layout.span)
        spans = self.arena.zeros(count * span_count * span_bytes, np.uint8)
        spans = spans.reshape(count, span_count, span_bytes)
        fields = attrs.asdict(layout) | {"span_bytes": span_bytes}
        fields["low_bits"], fields["high_bits"] = PLANES[layout.bits]
        fields["span_groups"], used = layout.span // layout.group, 0
        for name in _SECTIONS:
            fields[name] = used
            if getattr(parts[0], name) is not None:
                arrays = [getattr(part, name).numpy() for part in parts]
                sources = [array.reshape(len(array), span_count, -1) for array in arrays]
                used += PANEL * sources[0][0, 0].nbytes
                section = spans[..., fields[name] : used].view(sources[0].dtype)
                for index, panel in enumerate(section.reshape(count, span_count, -1, PANEL)):
                    _fill(panel, index, sources, columns)
        return spans, np.array([tuple(fields[name] for name in LAYOUT.names or ())], LAYOUT)

    def _squeeze(
        self, count: int, sources: list[Array], columns: list[Array]
    ) -> tuple[Array, Array, Array]:
        steps = sources[0].shape[1]
        words = self.arena.zeros(count * steps * SQUEEZED_WORDS, np.int32).reshape(count, steps, -1)
        edges = self.arena.zeros(count + 1, np.int64)
        panel, used = np.empty((steps, PANEL), np.int32), 0
        # Room for the worst case, of which only what is used is ever committed.
        patches = Arena(0, huge_pages=False).zeros(2 * count * panel.size, np.uint32)
        for index in range(count):
            if index in (0, count - 1):
                panel[:] = 0
            _fill(panel, index, sources, columns)
            used = squeeze(address(panel), steps, address(words[index]), address(patches), used)
            edges[index + 1] = used
        kept = self.arena.zeros(used + 1, np.uint32)
        kept[:used] = patches[:used]
        return words, edges, kept

    def _as_steps(self, weights: list[torch.Tensor]) -> list[Array]:
        """What is stored as float16 stays so, although it is computed with as float32."""
        if self._dtype == torch.float32 and all(each.dtype == torch.float16 for each in weights):
            return [weight.numpy() for weight in weights]
        return [self._as_words(weight) for weight in weights]

    def _as_words(self, weight: torch.Tensor) -> Array:
        weight = weight.to(self._dtype)
        if weight.shape[1] * weight.element_size() % 4:
            weight = torch.nn.functional.pad(weight, (0, 1))
        return weight.view(torch.uint8).numpy().view(np.int32)


def _gated_columns(outputs: int) -> list[Array]:
    panel, lane = np.divmod(np.arange(outputs), HALF_PANEL)
    columns = panel * PANEL + lane
    return [columns, columns + HALF_PANEL]


def _rows_of(panels: Array, columns: Array) -> torch.Tensor:
    """The inverse of `_fill`."""
    rows = panels[columns // PANEL, ..., columns % PANEL]
    return torch.from_numpy(np.ascontiguousarray(rows).reshape(len(columns), -1))


def _expanded(matrix: Panels) -> Array:
    op, (count, steps, _) = np.zeros(1, OP), matrix.words.shape
    for name, value in matrix.fields().items():
        op[name] = value
    words = Arena(0).zeros(count * steps * PANEL, np.int32).reshape(count, steps, PANEL)
    for index, panel in enumerate(words):
        unsqueeze(address(op), index, address(panel))
    return words


def _unpack_blocks(matrix: Panels, record: Any, columns: Array) -> Blocks:
    layout = Layout(**{name: record[name].item() for name in attrs.fields_dict(Layout)})
    edges = itertools.pairwise([*(record[name] for name in _SECTIONS), record["span_bytes"]])
    arrays: dict[str, Any] = {}
    for (name, dtype), (start, end) in zip(_SECTIONS.items(), edges, strict=True):
        section = matrix.words[..., start:end].view(dtype)
        panels = section.reshape(*section.shape[:2], section.shape[2] // PANEL, PANEL)
        arrays[name] = _rows_of(panels, columns) if start < end else None
    return Blocks(layout, matrix.inputs, **arrays)


def _fill(panel: Array, index: int, sources: list[Array], columns: list[Array]) -> None:
    """Copy in, along the panel's last axis, the rows whose columns lie in it."""
    for source, places in zip(sources, columns, strict=True):
        first, end = places.searchsorted([index * PANEL, (index + 1) * PANEL])
        lane = places[first] % PANEL if first < end else 0
        panel[..., lane : lane + end - first] = source[first:end].transpose(
            *range(1, source.ndim), 0
        )


def _squeezes_well(sources: list[Array]) -> bool:
    """Whether a sample says that few weights would be patches. Pruned matrices are full of them."""
    sample = np.concatenate([source[:: len(source) // 16 + 1] for source in sources])
    return bool(np.mean(sample.view(np.uint16) & FREED != USUAL) < 0.02)
