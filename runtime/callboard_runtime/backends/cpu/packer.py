"""Packs a checkpoint's matrices into panels, on all threads and a few panels at a time."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels import packing
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, STRIP
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.twelve_bit import DROPPED, PACKED_STREAMS, USUAL
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up
from callboard_runtime.backends.cpu.moves import fields_of, moves_for
from callboard_runtime.backends.cpu.thread_pool import default_threads
from callboard_runtime.backends.cpu.weights import PackedMatrix, Shard, gated_columns
from callboard_runtime.models.raw import BFLOAT16, Encoding, RawMatrix, as_raw, in_one_encoding
from callboard_runtime.models.weights import Linear

Result = TypeVar("Result")

_BATCH_BYTES = 2**18
"""About how much a thread reads at once. It stays in the L2 cache until it is packed."""
_SAMPLED_ROWS, _MOST_OUTLIERS = 8, 0.02


@attrs.frozen
class _Source:
    """The rows that make up a shard. Each part's go into its columns, which ascend."""

    parts: list[RawMatrix]
    columns: list[Array]
    encoding: Encoding
    """What they are converted to as they are read, unless they are in it already."""

    @property
    def panels(self) -> int:
        return int(self.columns[-1][-1]) // PANEL + 1

    @property
    def row_bytes(self) -> int:
        """Bfloat16s are padded to whole words."""
        size = self.encoding.row_bytes(self.parts[0].inputs)
        return round_up(size, 4) if self.encoding.dtype == BFLOAT16 else size

    def read(self, part: RawMatrix, first: int, end: int, out: Array) -> None:
        """`out` may have padding, which is left as it is."""
        if part.encoding == self.encoding:
            part.read_into(first, end, out[:, : part.row_bytes])
        elif self.encoding.layout:
            out[:] = part[first:end].read_spans().reshape(out.shape)
        else:
            with np.errstate(all="ignore"):  # A checkpoint may hold any values.
                out.view(np.dtype(self.encoding.dtype))[:, : part.inputs] = part[first:end].widen()

    def batches(self, first_panel: int, end_panel: int) -> Iterator[tuple[int, Array]]:
        """Read some panels' rows. Yields a batch's first panel, and its columns' addresses."""
        size = max(1, _BATCH_BYTES // (PANEL * self.row_bytes))
        # One more row of zeros stands in for padding columns, and may be read past.
        memory = np.zeros((size * PANEL + 1) * self.row_bytes + 32, np.uint8)
        rows = memory[:-32].reshape(-1, self.row_bytes)
        starts = address(rows) + self.row_bytes * np.arange(len(rows))
        for panel in range(first_panel, end_panel, size):
            low, high, used = panel * PANEL, min(panel + size, end_panel) * PANEL, 0
            table = np.full(high - low, starts[-1])
            for part, columns in zip(self.parts, self.columns, strict=True):
                first, end = columns.searchsorted([low, high]).tolist()
                if first < end:
                    self.read(part, first, end, rows[used:][: end - first])
                    table[columns[first:end] - low] = starts[used:][: end - first]
                    used += end - first
            yield panel, table


class PanelPacker:
    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.arena = Arena()
        self._dtype, self._threads = dtype, default_threads()

    def matrix(self, *parts: Linear) -> PackedMatrix:
        weights = [as_raw(part.weight) for part in parts]
        # Projections of different types keep them, if each type's columns are whole panels.
        runs = [list(run) for _, run in itertools.groupby(weights, lambda w: w.encoding.layout)]
        if any(sum(map(len, run)) % PANEL for run in runs[:-1]):
            runs = [weights]
        shards = tuple(self._shard(run, _side_by_side(run)) for run in runs)
        return self._with_bias(shards, parts, _side_by_side(weights), sum(map(len, weights)))

    def gated_matrix(self, gate: Linear, up: Linear) -> PackedMatrix:
        columns = gated_columns(len(gate.weight))
        shard = self._shard([as_raw(gate.weight), as_raw(up.weight)], columns)
        return self._with_bias((shard,), (gate, up), columns, len(gate.weight))

    def unpack(self, matrix: PackedMatrix, gated: bool) -> Linear:
        columns = np.hstack(gated_columns(matrix.outputs)) if gated else np.arange(matrix.outputs)
        parts = in_one_encoding([shard.rows(matrix.inputs) for shard in matrix.shards])
        rows = np.vstack([part.read() for part in parts])[columns]
        bias = None if matrix.bias is None else matrix.bias[columns]
        return Linear(RawMatrix.of(parts[0].encoding, matrix.inputs, rows), bias)

    def vector(self, weight: Array) -> Array:
        vector = self.arena.zeros(round_up(len(weight), PANEL), np.float32)
        vector[: len(weight)] = self._rounded(weight)
        return vector

    def _rounded(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            return values.astype(self._dtype)

    def _with_bias(
        self, shards: tuple[Shard, ...], parts: Sequence[Linear], columns: list[Array], outputs: int
    ) -> PackedMatrix:
        matrix = PackedMatrix(shards, None, outputs, parts[0].weight.shape[1])
        if parts[0].bias is None:
            return matrix
        bias = self.arena.zeros(matrix.width, np.float32)
        for part, places in zip(parts, columns, strict=True):
            if part.bias is not None:
                bias[places] = self._rounded(part.bias)
        return attrs.evolve(matrix, bias=bias)

    def _shard(self, parts: list[RawMatrix], columns: list[Array]) -> Shard:
        parts = in_one_encoding(parts)
        encodings = {part.encoding for part in parts}
        if layout := parts[0].encoding.layout:
            read_as = encodings.pop() if len(encodings) == 1 else Encoding.canonical(layout)
            return self._pack_spans(_Source(parts, columns, read_as))
        # What is stored as float16 stays so, although it is computed with as float32.
        if self._dtype == np.float32 and encodings == {Encoding.plain(np.float16)}:
            return self._pack_plain(
                _Source(parts, columns, encodings.pop()), 2, packing.pack_halves
            )
        source = _Source(parts, columns, Encoding.plain(self._dtype))
        if self._dtype == BFLOAT16 and ISA.packs_12_bits and _has_few_outliers(source):
            return self._pack_twelve_bits(source)
        return self._pack_plain(source, 4, packing.pack_words)

    def _pack_plain(self, source: _Source, size: int, pack: Callable[..., None]) -> Shard:
        """A step has `size` bytes of each row."""
        steps = source.row_bytes // size
        data = self._allocate(source.panels, steps, size)

        def pack_panels(first: int, end: int) -> None:
            for panel, rows in source.batches(first, end):
                pack(address(rows), len(rows) // PANEL, steps, *_target(data, panel))

        self._on_all_threads(source.panels, pack_panels)
        return Shard(source.encoding, data, source.row_bytes // source.encoding.block_bytes)

    def _pack_twelve_bits(self, source: _Source) -> Shard:
        steps = source.row_bytes // 4
        data = self._allocate(source.panels, steps, 4, PACKED_STREAMS)
        edges = self.arena.zeros(source.panels + 1, np.int64)

        def pack_panels(first: int, end: int) -> Array:
            # Room for the worst case, of which only what is used is ever committed.
            arena, count = Arena(0, huge_pages=False), 0
            scratch = arena.zeros(packing.SCRATCH_BYTES, np.uint8)
            outliers = arena.zeros((end - first) * PANEL * 2 * steps, np.uint32)
            for panel, rows in source.batches(first, end):
                lists = address(scratch), address(edges[panel + 1 :]), address(outliers[count:])
                count += packing.pack_twelve_bits(
                    address(rows), len(rows) // PANEL, steps, *_target(data, panel), *lists
                )
            return outliers[:count]

        found = self._on_all_threads(source.panels, pack_panels)
        edges.cumsum(out=edges)
        outliers = self.arena.zeros(int(edges[-1]) + 1, np.uint32)
        np.concatenate(found, out=outliers[:-1])
        return Shard(source.encoding, data, 2 * steps, edges, outliers)

    def _pack_spans(self, source: _Source) -> Shard:
        layout, stored_bytes = source.encoding.layout, source.encoding.block_bytes
        assert layout
        spans, (fields, moves) = source.row_bytes // stored_bytes, moves_for(source.encoding)
        data = self._allocate(source.panels, spans, sum(size for _, size in fields_of(layout)))
        program = stored_bytes, address(fields), len(fields), address(moves)

        def pack_panels(first: int, end: int) -> None:
            scratch = np.empty(packing.SCRATCH_BYTES, np.uint8)
            for panel, rows in source.batches(first, end):
                places = *_target(data, panel), address(scratch)
                packing.pack_spans(address(rows), len(rows) // PANEL, spans, *places, *program)

        self._on_all_threads(source.panels, pack_panels)
        return Shard(Encoding.canonical(layout), data, spans * layout.span)

    def _allocate(self, panels: int, steps: int, column_bytes: int, streams: int = LINES) -> Array:
        shape = streams, panels, steps, STRIP * column_bytes
        return self.arena.zeros(math.prod(shape), np.uint8).reshape(shape)

    def _on_all_threads(self, panels: int, pack: Callable[[int, int], Result]) -> list[Result]:
        """Each takes one run of panels, so that they mostly touch different huge pages first."""
        threads = min(self._threads, panels)
        edges = [panels * thread // threads for thread in range(threads + 1)]
        with ThreadPoolExecutor(threads, thread_name_prefix="callboard-load") as pool:
            others = pool.map(pack, edges[1:-1], edges[2:])
            return [pack(0, edges[1]), *others]


def _target(data: Array, panel: int) -> tuple[int, int]:
    """Where a panel starts in the first stream, and how far apart the streams are."""
    return address(data[0, panel]), data.strides[0]


def _side_by_side(parts: list[RawMatrix]) -> list[Array]:
    edges = itertools.accumulate(map(len, parts), initial=0)
    return [np.arange(first, end) for first, end in itertools.pairwise(edges)]


def _has_few_outliers(source: _Source) -> bool:
    """Judged by a sample of rows. Pruned matrices are full of them."""
    sample = np.zeros((len(source.parts), _SAMPLED_ROWS, source.row_bytes), np.uint8)
    for part, rows in zip(source.parts, sample, strict=True):
        for index in range(_SAMPLED_ROWS):
            row = len(part) * index // _SAMPLED_ROWS
            source.read(part, row, row + 1, rows[index : index + 1])
    return bool(np.mean(sample.view(np.uint16) & DROPPED != USUAL) < _MOST_OUTLIERS)
