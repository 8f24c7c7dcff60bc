"""Matrices as the kernels stream them, and the way back to a checkpoint's rows."""

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, STRIP
from callboard_runtime.backends.cpu.kernels.matmul import HALF_PANEL, Panels
from callboard_runtime.backends.cpu.kernels.packing import unpack_twelve_bits
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory
from callboard_runtime.backends.cpu.moves import fields_of
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.raw import Encoding, RawMatrix


@attrs.frozen(eq=False)
class Shard:
    """Whole panels of a matrix, in one encoding."""

    encoding: Encoding
    data: Array  # uint8 [streams, panels, steps or spans, bytes of one]
    depth: int
    outlier_edges: Array | None = None
    """Where each panel's outliers begin, if its weights are in 12 bits."""
    outliers: Array | None = None

    @property
    def layout(self) -> Layout | None:
        return self.encoding.layout

    @property
    def width(self) -> int:
        """The columns, with their padding."""
        return len(self.data[0]) * PANEL

    @property
    def panels(self) -> Panels:
        stream_bytes, panel_bytes, step_bytes, _ = self.data.strides
        return Panels(
            address=address(self.data),
            panels=self.data.shape[1],
            panel_bytes=panel_bytes,
            step_bytes=step_bytes,
            depth=self.depth,
            streams=len(self.data),
            stream_bytes=stream_bytes,
            outlier_edges=address(self.outlier_edges),
            outliers=address(self.outliers),
        )

    def rows(self, inputs: int) -> RawMatrix:
        """One for each column."""
        data = self.data if self.outliers is None else self._in_16_bits()
        _, count, steps, step_bytes = data.shape
        size = step_bytes // STRIP
        fields = fields_of(self.layout) if self.layout else [(slice(0, size), size)]
        rows, start = np.empty((count, LINES, STRIP, steps, fields[-1][0].stop), np.uint8), 0
        for part, size in fields:
            words = data[..., start : start + STRIP * size].view(f"V{size}")
            by_column = words.transpose(1, 0, 3, 2).copy()[..., None].view(np.uint8)
            rows[..., part] = by_column[..., : part.stop - part.start]
            start += STRIP * size
        unpadded = rows.reshape(self.width, -1)[:, : self.encoding.row_bytes(inputs)]
        return RawMatrix.of(self.encoding, inputs, unpadded)

    def _in_16_bits(self) -> Array:
        plain = Arena(0).zeros(LINES * self.data[0].size, np.uint8)
        plain, panels = plain.reshape(LINES, *self.data.shape[1:]), in_memory([self.panels])
        unpack_twelve_bits(address(panels), address(plain), plain.strides[0])
        return plain


@attrs.frozen(eq=False)
class PackedMatrix:
    shards: tuple[Shard, ...]
    """Side by side. There are several where a file gives its projections different types."""
    bias: Array | None
    outputs: int
    inputs: int

    @property
    def width(self) -> int:
        return sum(shard.width for shard in self.shards)


def gated_columns(outputs: int) -> list[Array]:
    """The columns of the gate's rows, and those of `up`'s."""
    panel, lane = np.divmod(np.arange(outputs), HALF_PANEL)
    columns = panel * PANEL + lane
    return [columns, columns + HALF_PANEL]
