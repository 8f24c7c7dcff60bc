"""Adds low-rank products to a base product's sums, for a few rows of one adapter at a time.

Both factors are stored as strips of 16 columns, in steps like a panel's. A sum takes its steps in
order, and so does not depend on which rows share its group.
"""

from typing import Any

import numpy as np
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.native import (
    CACHE_LINE,
    I64,
    Element,
    Value,
    address_of,
    emit_prefetch,
    entry_point,
    pointer,
    primitive,
    size_of,
)
from callboard_runtime.backends.cpu.kernels.products import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.records import (
    COLUMNS,
    GROUP,
    GROUP_ROWS,
    LOW_RANK,
    OP,
    TICK,
)
from callboard_runtime.backends.cpu.kernels.tiles import emit_dot_pairs, emit_multiply_add
from callboard_runtime.backends.cpu.kernels.vectors import (
    FLOATS,
    LANES,
    WORDS,
    emit_splat,
    load,
    store,
)

_STREAM_AHEAD = 4096

# A thread's scratch memory, in floats.
_STARTS = 0
_SUMS = _STARTS + 2 * GROUP_ROWS
_HIDDEN = _SUMS + GROUP_ROWS * LANES


def scratch_floats(max_rank: int) -> int:
    return _HIDDEN + GROUP_ROWS * max_rank


@primitive(types.void)
def _multiply_strip(
    builder: Any, starts: Value, strip: Value, steps: Value, sums: Value, operand: Value
) -> None:
    """Multiply the GROUP_ROWS rows whose addresses are at `starts` with one strip."""
    multiply_add = emit_dot_pairs if operand.kind == types.uint16 else emit_multiply_add
    addresses = (builder.load(builder.gep(starts.ir, [I64(row)])) for row in range(GROUP_ROWS))
    rows = [builder.inttoptr(address, WORDS.element.as_pointer()) for address in addresses]
    cells = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rows]
    with cgutils.for_range(builder, steps.integer(builder)) as loop:
        line = builder.add(strip.integer(builder), builder.mul(loop.index, I64(CACHE_LINE)))
        emit_prefetch(builder, builder.add(line, I64(_STREAM_AHEAD)), level=1)
        right = builder.load(builder.inttoptr(line, WORDS.as_pointer()), align=CACHE_LINE)
        for row, cell in zip(rows, cells, strict=True):
            left = emit_splat(builder, builder.load(builder.gep(row, [loop.index])))
            builder.store(multiply_add(builder, left, right, builder.load(cell)), cell)
    vectors = builder.bitcast(sums.ir, FLOATS.as_pointer())
    for index, cell in enumerate(cells):
        builder.store(builder.load(cell), builder.gep(vectors, [I64(index)]), align=4)


@entry_point(release_gil=False)
def adapt(op_at: int, tick_at: int, unit: int, scratch_at: int, operand: Element) -> None:
    """A unit is one group of rows and one part of the matrix."""
    op, tick = pointer(op_at, OP)[0], pointer(tick_at, TICK)[0]
    group = pointer(tick.output_groups if op.on_outputs else tick.groups, GROUP)[unit // op.parts]
    pair = pointer(group.pairs, LOW_RANK)[op.first_part + unit % op.parts]
    if not pair.rank:
        return
    columns, rows = pointer(op.weight, COLUMNS)[unit % op.parts], group.rows
    scratch = pointer(scratch_at, np.float32)
    starts, sums = pointer(scratch + _STARTS, np.int64), scratch + _SUMS
    hidden, stride = pointer(scratch + _HIDDEN, operand), -(-pair.rank // LANES) * LANES

    for i in range(GROUP_ROWS):
        starts[i] = address_of(pointer(op.source, operand) + rows[i] * op.source_stride)
    steps = -(-op.depth * size_of(operand) // 4)
    for first in range(0, pair.rank, LANES):
        _multiply_strip(starts, pair.down + first * steps * 4, steps, sums, operand)
        for i in range(GROUP_ROWS):
            store(hidden + (i * stride + first), load(sums + i * LANES) * group.scale)

    for i in range(GROUP_ROWS):
        starts[i] = address_of(hidden + i * stride)
    steps = -(-pair.rank * size_of(operand) // 4)
    for first in range(0, columns.width, LANES):
        _multiply_strip(starts, pair.up + first * steps * 4, steps, sums, operand)
        column = columns.first + first // HALF_PANEL * columns.pitch + first % HALF_PANEL
        left = columns.width - first
        for i in range(group.count):
            target = pointer(op.target, np.float32) + (rows[i] * op.target_stride + column)
            store(target, load(target, left) + load(sums + i * LANES), left)
