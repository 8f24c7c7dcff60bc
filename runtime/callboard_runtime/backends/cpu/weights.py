"""Matrices as the kernels stream them, and the way back to a checkpoint's rows."""

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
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
    data: Array  # uint8 [panels, steps or spans, bytes of one]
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
        return len(self.data) * PANEL

    @property
    def panels(self) -> Panels:
        count, steps, step_bytes = self.data.shape
        outliers = address(self.outlier_edges), address(self.outliers)
        return Panels(
            address(self.data), count, steps * step_bytes, self.depth, step_bytes, *outliers
        )

    def rows(self, inputs: int) -> RawMatrix:
        """One for each column."""
        data = self.data if self.outliers is None else self._in_16_bits()
        count, steps, step_bytes = data.shape
        size = step_bytes // PANEL
        fields = fields_of(self.layout) if self.layout else [(slice(0, size), size)]
        rows, start = np.empty((count, PANEL, steps, fields[-1][0].stop), np.uint8), 0
        for part, size in fields:
            columns = data[..., start : start + PANEL * size].view(f"V{size}").swapaxes(1, 2)
            rows[..., part] = columns.copy()[..., None].view(np.uint8)[
                ..., : part.stop - part.start
            ]
            start += PANEL * size
        unpadded = rows.reshape(self.width, -1)[:, : self.encoding.row_bytes(inputs)]
        return RawMatrix.of(self.encoding, inputs, unpadded)

    def _in_16_bits(self) -> Array:
        count, steps, _ = self.data.shape
        plain, panels = (
            Arena(0).zeros(count * steps * PANEL * 4, np.uint8),
            in_memory([self.panels]),
        )
        unpack_twelve_bits(address(panels), address(plain))
        return plain.reshape(count, steps, -1)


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
