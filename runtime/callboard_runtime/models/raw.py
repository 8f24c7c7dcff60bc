"""Matrices as rows of bytes, which a back end reads a few at a time and without torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import attrs
import ml_dtypes
import numpy as np
import numpy.typing as npt

from callboard_runtime.models import canonical
from callboard_runtime.models.canonical import Array, Bytes, Floats
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.open_file import OpenFile

if TYPE_CHECKING:
    from torch import Tensor

    from callboard_runtime.models.blocks import Blocks

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
_SLICE_VALUES = 2**18
"""The temporaries of this many values stay in the cache."""

Splitter: TypeAlias = Callable[[Bytes], tuple[Any, ...]]
"""Takes a format's blocks apart, into the arguments of `canonical.join` after the layout."""


@attrs.frozen
class Encoding:
    """How a row's values lie in its bytes."""

    dtype: np.dtype[Any] | None
    """None unless the values are plain floating-point numbers."""
    layout: Layout | None
    """None unless the values are quantised."""
    block_bytes: int
    """The size of one span of one row, or of one plain value."""
    _splitter: Splitter | None = attrs.field(default=None, repr=False)

    @classmethod
    def plain(cls, dtype: npt.DTypeLike) -> "Encoding":
        return cls(np.dtype(dtype), None, np.dtype(dtype).itemsize)

    @classmethod
    def canonical(cls, layout: Layout) -> "Encoding":
        return cls(None, layout, layout.row_bytes(layout.span))

    def row_bytes(self, inputs: int) -> int:
        span = self.layout.span if self.layout else 1
        return -(-inputs // span) * self.block_bytes

    def to_canonical(self, blocks: Bytes) -> Bytes:
        """Turn [n, block_bytes] into the canonical bytes of the same n spans.

        Each bit of the result is a constant, or one bit of its block, which may be flipped. So a
        packer can learn a format by passing it one-hot blocks.
        """
        if self.layout is None or self._splitter is None:
            return blocks
        return canonical.join(self.layout, *self._splitter(blocks))


@attrs.frozen(eq=False)
class RawMatrix:
    """A matrix's rows of bytes, in a file or in memory. Indexing selects rows, and reads none."""

    encoding: Encoding
    inputs: int
    _read: Callable[[int, int, Bytes], None]
    """Fills a contiguous array with the source's rows from the first to before the second."""
    _rows: range | npt.NDArray[np.intp]
    """Which of the source's rows these are. A range has a step of one."""

    @classmethod
    def of(cls, encoding: Encoding, inputs: int, data: Bytes) -> "RawMatrix":
        """In memory. `data` is [outputs, row_bytes], and is not copied."""

        def read(first: int, end: int, out: Bytes) -> None:
            out[:] = data[first:end]

        return cls(encoding, inputs, read, range(len(data)))

    @classmethod
    def of_floats(cls, values: Array) -> "RawMatrix":
        data = np.ascontiguousarray(values).view(np.uint8)
        return cls.of(Encoding.plain(values.dtype), values.shape[1], data)

    @classmethod
    def in_file(
        cls, encoding: Encoding, shape: tuple[int, int], file: OpenFile, offset: int
    ) -> "RawMatrix":
        outputs, inputs = shape
        row_bytes = encoding.row_bytes(inputs)

        def read(first: int, end: int, out: Bytes) -> None:
            file.read_into(offset + first * row_bytes, out)

        return cls(encoding, inputs, read, range(outputs))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def row_bytes(self) -> int:
        return self.encoding.row_bytes(self.inputs)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice | list[int] | Array) -> "RawMatrix":
        if isinstance(rows, slice) and rows.step in (None, 1):
            return RawMatrix(self.encoding, self.inputs, self._read, self._rows[rows])
        return RawMatrix(self.encoding, self.inputs, self._read, np.asarray(self._rows)[rows])

    def read_into(self, first: int, end: int, out: Bytes) -> None:
        """Fill `out`, which is [end - first, row_bytes]. Any threads may call this at once.

        Raises `ModelError` if the file cannot be read, or has become too short.
        """
        rows = self._rows[first:end]
        if out.shape != (len(rows), self.row_bytes):
            raise ValueError(f"rows {first} to {end} of {len(self)} do not fill {out.shape} bytes")
        if not out.size:
            return
        if isinstance(rows, range) and out.flags.c_contiguous:
            self._read(rows.start, rows.stop, out)
            return
        indices = np.asarray(rows)
        lowest, highest = int(indices.min()), int(indices.max())
        covering = np.empty((highest + 1 - lowest, out.shape[1]), np.uint8)
        self._read(lowest, highest + 1, covering)
        # In its default mode, `take` writes to a buffer first.
        covering.take(indices - lowest, axis=0, out=out, mode="clip")

    def read(self) -> Bytes:
        """A copy of all the rows."""
        data = np.empty((len(self), self.row_bytes), np.uint8)
        self.read_into(0, len(self), data)
        return data

    def read_spans(self) -> Bytes:
        """The canonical bytes of each span of each row, if the matrix is quantised."""
        return self.encoding.to_canonical(self.read().reshape(-1, self.encoding.block_bytes))

    def widen(self) -> Floats:
        """The values, in float32."""
        with np.errstate(all="ignore"):  # A file may hold any bits.
            if (layout := self.encoding.layout) is None:
                stored = self.read().view(np.dtype(self.encoding.dtype))
                return stored.astype(np.float32, copy=False)
            values = canonical.widen(layout, self.read_spans())
        return values.reshape(len(self), -1)[:, : self.inputs]


def row_slices(outputs: int, inputs: int, values: int = _SLICE_VALUES) -> Iterator[slice]:
    """Cut a matrix into runs of rows that each have about that many values."""
    size = max(1, values // inputs)
    return (slice(first, first + size) for first in range(0, outputs, size))


def as_raw(weight: "RawMatrix | Tensor | Blocks") -> RawMatrix:
    """A tensor becomes plain and `Blocks` become canonical, both in host memory."""
    if isinstance(weight, RawMatrix):
        return weight
    import torch  # Whoever made the weight has imported it already.

    def bytes_of(tensor: torch.Tensor) -> Bytes:
        return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()

    outputs, inputs = weight.shape
    if isinstance(weight, torch.Tensor):
        if weight.itemsize == 1:  # No back end packs 8-bit floats.
            weight = weight.float()
        encoding = Encoding.plain(str(weight.dtype).removeprefix("torch."))
        return RawMatrix.of(encoding, inputs, bytes_of(weight).reshape(outputs, -1))
    arrays = (getattr(weight, name) for name in canonical.sections(weight.layout))
    spans = np.hstack([bytes_of(each).reshape(weight.scales.numel(), -1) for each in arrays])
    return RawMatrix.of(Encoding.canonical(weight.layout), inputs, spans.reshape(outputs, -1))


def in_one_encoding(parts: Sequence[RawMatrix]) -> list[RawMatrix]:
    """The same values, so that either all parts are plain or all have one layout.

    Parts are left alone if that holds already. Otherwise quantised parts take the smallest layout
    that holds them all, or all parts take float32 if some are plain. Rows are converted as they are
    read, so that the readers' threads share the work and no whole copy is ever held.
    """
    layouts = [part.encoding.layout for part in parts if part.encoding.layout]
    if not layouts:
        return list(parts)
    if len(layouts) < len(parts):
        return [_converted(part, Encoding.plain(np.float32)) for part in parts]
    common = Layout.holding(layouts)
    return [
        part if part.encoding.layout == common else _converted(part, Encoding.canonical(common))
        for part in parts
    ]


def _converted(matrix: RawMatrix, encoding: Encoding) -> RawMatrix:
    source, target = matrix.encoding.layout, encoding.layout

    def read(first: int, end: int, out: Bytes) -> None:
        rows = matrix[first:end]
        if source and target:
            spans = canonical.convert(source, rows.read_spans(), target)
            out[:] = spans.reshape(len(rows), -1)[:, : out.shape[1]]  # Less padding may be needed.
        else:
            out.view(np.float32)[:] = rows.widen()

    return RawMatrix(encoding, matrix.inputs, read, range(len(matrix)))
