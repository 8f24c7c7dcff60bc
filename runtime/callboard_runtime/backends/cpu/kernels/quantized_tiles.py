"""The inner loop of quantised matmuls: a few rows of int8 times 64 columns of codes.

A group's products are summed exactly, as integers, and multiplied with its sub-scale. Floats come
after that: the activations' scale for each group, and the weights' scale and offsets for each span.
"""

from collections.abc import Iterator

import attrs
from numba.core import types

from callboard_runtime.backends.cpu.kernels.byte_dots import (
    Operands,
    emit_narrow_sums,
    emit_sums,
    emit_widen,
)
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    F32,
    I32,
    I64,
    REGISTER_BYTES,
    Address,
    Builder,
    Cell,
    Cursor,
    Ir,
    emit_fma,
    emit_for_each_count,
    emit_outer_product,
    loop,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import (
    FLOAT_REGISTER,
    LINES,
    PANEL,
    VECTORS_PER_LINE,
    WORD_REGISTER,
    lines_per_pass,
)
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.matmul import emit_stream
from callboard_runtime.backends.cpu.kernels.native import Value, primitive
from callboard_runtime.backends.cpu.kernels.quantized_format import SLAB, QuantizedFormat
from callboard_runtime.backends.cpu.kernels.quantized_spans import (
    BLOCK_STEPS,
    PackedSpan,
    UnpackedSpan,
)
from callboard_runtime.models.layout import BLOCK

TILE_ROWS = ISA.byte_tile[0]


@attrs.frozen
class _Prefetcher:
    """Spreads some prefetches of every stream over the steps of each block."""

    cursor: Cursor
    stride: Ir
    per_block: int
    pace: Ir

    def emit(self, step: int) -> None:
        done, due = (each * self.per_block // BLOCK_STEPS for each in (step, step + 1))
        for _ in range(done, due):
            first = self.cursor.advance(self.pace)
            for stream in range(LINES):
                first.plus(stream, self.stride).prefetch(level=1)


@attrs.frozen
class _SpanOfPass:
    """Emits one span for the rows and the columns of `cells`."""

    builder: Builder
    format: QuantizedFormat
    cells: list[Cell]
    x: Address
    """The first row's slab of activations."""
    span: Ir
    """Counted in the slab."""
    weights: PackedSpan | UnpackedSpan
    sums: Address
    span_sums: Address
    """Room for the span's own sums, since registers are all taken by those of a group."""
    prefetcher: _Prefetcher

    def emit(self) -> None:
        builder, format = self.builder, self.format
        sums = {}
        for (row, vector), unscaled in self._unscaled_sums():
            so_far = self._sum_at(row, vector).load(FLOAT_REGISTER)
            sums[row, vector] = emit_fma(builder, unscaled, self.weights.scales(vector), so_far)
        for group in range(format.groups if format.has_offsets else 0):
            self._add_offsets(sums, I64(group))
        # All loads come first, since one that follows a store may have to wait for it.
        for cell, total in sums.items():
            self._sum_at(*cell).store(total)

    def _unscaled_sums(self) -> Iterator[tuple[Cell, Ir]]:
        """The span's sums, but for the weights' scales and offsets."""
        builder, format = self.builder, self.format
        run = format.narrow_steps or format.group // 4
        if 4 * run == format.span:
            for cell, sums in list(self._run_sums(I64(0), range(run))):
                floats = builder.sitofp(sums, FLOAT_REGISTER)
                yield cell, builder.fmul(floats, self._scale_of(cell[0], I64(0)))
            return
        places = {cell: self.span_sums + i * REGISTER_BYTES for i, cell in enumerate(self.cells)}
        for place in places.values():
            place.store(FLOAT_REGISTER(None))
        with loop(builder, 0, format.span // BLOCK) as block:
            for first in range(0, BLOCK_STEPS, run):
                for cell, sums in self._run_sums(block, range(first, first + run)):
                    floats, place = builder.sitofp(sums, FLOAT_REGISTER), places[cell]
                    scale = self._scale_of(cell[0], block)
                    place.store(emit_fma(builder, floats, scale, place.load(FLOAT_REGISTER)))
        for cell, place in places.items():
            yield cell, place.load(FLOAT_REGISTER)

    def _scale_of(self, row: int, block: Ir) -> Ir:
        before = self.builder.mul(self.span, I64(self.format.span // BLOCK))
        return self._of_row(row, SLAB, self.builder.add(before, block)).load_broadcast(F32)

    def _run_sums(self, block: Ir, steps: range) -> Iterator[tuple[Cell, Ir]]:
        """The sums over some steps of one group, times its sub-scales."""
        builder, format = self.builder, self.format
        group = builder.mul(block, I64(BLOCK // format.group))
        group = builder.add(group, I64(4 * steps.start // format.group))
        sums = dict.fromkeys(self.cells, WORD_REGISTER(None))
        if format.zero:
            for row, vector in self.cells:
                start = self._of_row(row, format.starts_at, self._in_slab(group))
                sums[row, vector] = start.load_broadcast(I32)
        x = self.x.plus(self.span, format.span).plus(block, BLOCK)

        def codes(step: int, vector: int) -> Ir:
            if vector == 0:
                self.prefetcher.emit(step)
            return self.weights.codes(block, step, vector)

        operands = Operands(lambda row, step: x + (row * format.row_bytes + 4 * step), codes)
        (emit_narrow_sums if format.narrow_steps else emit_sums)(builder, sums, operands, steps)

        sub_scales = None
        for row, vector in self.cells:
            if row == 0 and format.has_sub_scales:
                sub_scales = self.weights.sub_scales(group, vector)
            result = sums[row, vector]
            if format.narrow_steps:
                result = emit_widen(builder, result, sub_scales)
            elif sub_scales is not None:
                result = builder.mul(result, sub_scales)
            yield (row, vector), result

    def _add_offsets(self, sums: dict[Cell, Ir], group: Ir) -> None:
        def total(row: int) -> Ir:
            return self._of_row(row, self.format.totals_at, self._in_slab(group)).load_broadcast(
                F32
            )

        emit_outer_product(
            self.builder,
            sums,
            total,
            lambda vector: self.weights.offsets(group, vector),
            lambda *operands: emit_fma(self.builder, *operands),
        )

    def _in_slab(self, group: Ir) -> Ir:
        return self.builder.add(self.builder.mul(self.span, I64(self.format.groups)), group)

    def _of_row(self, row: int, at: int, index: Ir) -> Address:
        return self.x.plus(index, 4) + (row * self.format.row_bytes + at)

    def _sum_at(self, row: int, vector: int) -> Address:
        return self.sums + (4 * row * PANEL + vector * REGISTER_BYTES)


def _emit_tile(
    builder: Builder,
    is_packed: bool,
    rows: Value,
    x: Value,
    slab: Value,
    spans: Value,
    sums: Value,
    span_sums: Value,
    prefetching: Value,
    spec: Value,
) -> None:
    format: QuantizedFormat = spec.spec
    reader = PackedSpan if is_packed else UnpackedSpan
    span_bytes = format.span_bytes if is_packed else format.unpacked_span_bytes
    fewest_tiles = 1 if is_packed else 2
    start = prefetching.field("start")
    ahead, stride = Cursor.at(start.field("address").address), start.field("stride").integer

    def emit_passes(count: int) -> None:
        lines = lines_per_pass(count, ISA.byte_tile)
        cells = [(row, v) for v in range(lines * VECTORS_PER_LINE) for row in range(count)]
        blocks = format.span // BLOCK * LINES // lines  # of a span, over all passes
        per_block = -(-format.span_bytes // (blocks * fewest_tiles * CACHE_LINE))
        rounds = blocks * per_block
        pace = builder.add(prefetching.field("pace").integer, I64(rounds - 1))
        prefetcher = _Prefetcher(ahead, stride, per_block, builder.udiv(pace, I64(rounds)))
        with loop(builder, 0, LINES, lines) as first, loop(builder, 0, spans.integer) as span:
            strips = (emit_stream(slab, builder.add(first, I64(line))) for line in range(lines))
            weights = reader(builder, format, [strip.plus(span, span_bytes) for strip in strips])
            places = sums.address.plus(first, CACHE_LINE), span_sums.address
            _SpanOfPass(
                builder, format, cells, x.address, span, weights, *places, prefetcher
            ).emit()

    # Tiles are about equal, so where there are several, each is more than half full.
    counts = range(1 if is_packed else (TILE_ROWS + 1) // 2, TILE_ROWS + 1)
    emit_for_each_count(builder, rows.integer, counts, emit_passes)


@primitive(types.void)
def multiply_packed(builder: Builder, *arguments: Value) -> None:
    """Add some spans to rows of 64 sums. `slab` is given as `Streams`."""
    _emit_tile(builder, True, *arguments)


@primitive(types.void)
def multiply_unpacked(builder: Builder, *arguments: Value) -> None:
    if arguments[-1].spec.is_worth_unpacking:
        _emit_tile(builder, False, *arguments)
