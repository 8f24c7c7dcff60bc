"""Adds low-rank (LoRA) products to a matmul's sums, for a few rows of one adapter at a time.

Both factors are stored as [strip of 16 columns][step][16 words], with steps like a panel's. A sum
takes its steps in order, and so does not depend on which rows share its group.
"""

from typing import NamedTuple

import numpy as np
from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    F32,
    REGISTER_BYTES,
    Address,
    Builder,
    loop,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import FLOAT_REGISTER, emit_multiply_add
from callboard_runtime.backends.cpu.kernels.matmul import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.native import (
    Pointer,
    Value,
    address_of,
    divide_up,
    pointer,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.records import (
    GROUP_ROWS,
    AdapterGroup,
    Precision,
    Rows,
    Share,
    Tick,
)
from callboard_runtime.backends.cpu.kernels.vectors import LANES, load, store

_LEAD_BYTES = 4096

# A thread's scratch memory, in floats.
_STARTS = 0
_SUMS = _STARTS + 2 * GROUP_ROWS
_HIDDEN = _SUMS + GROUP_ROWS * LANES


def scratch_floats(max_rank: int) -> int:
    return _HIDDEN + GROUP_ROWS * max_rank


class Factors(NamedTuple):
    """An adapter has these for each of the model's parts. The rank is 0 where it adds nothing."""

    down: int
    up: int
    rank: int


class Columns(NamedTuple):
    """Where a part's outputs lie among a matmul's: in runs of half a panel, `pitch` apart."""

    first: int
    width: int
    pitch: int


class Adapt(NamedTuple):
    source: Rows
    target: Rows
    inputs: int
    first_part: int
    parts: int
    columns: int
    on_outputs: bool


@primitive(types.void)
def _multiply_strip(
    builder: Builder, starts: Value, strip: Value, steps: Value, sums: Value, spec: Value
) -> None:
    """Multiply the GROUP_ROWS rows whose addresses are at `starts` with one strip."""
    pointers = ((starts.address + 8 * row).load(cgutils.voidptr_t) for row in range(GROUP_ROWS))
    rows = [Address(builder, each) for each in pointers]
    variables = [cgutils.alloca_once(builder, FLOAT_REGISTER) for _ in rows]
    with loop(builder, 0, CACHE_LINE, REGISTER_BYTES) as at:
        for variable in variables:
            builder.store(FLOAT_REGISTER(None), variable)
        with loop(builder, 0, steps.integer) as step:
            line = strip.address.plus(step, CACHE_LINE)
            (line + _LEAD_BYTES).prefetch(level=1)
            right = (line + at).load(FLOAT_REGISTER)
            for row, variable in zip(rows, variables, strict=True):
                left, so_far = row.plus(step, 4).load_broadcast(F32), builder.load(variable)
                builder.store(emit_multiply_add(builder, spec.spec, left, right, so_far), variable)
        for index, variable in enumerate(variables):
            (sums.address + at + index * CACHE_LINE).store(builder.load(variable))


def adapt(op: Adapt, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    """A unit is one group of rows and one part of the matrix."""
    groups = tick.output_adapter_groups if op.on_outputs else tick.adapter_groups
    for unit in range(share.first, share.end):
        group, part = pointer(groups.address, AdapterGroup)[unit // op.parts], unit % op.parts
        factors = pointer(group.factors, Factors)[op.first_part + part]
        if factors.rank:
            _project_down(op, group, factors, scratch, precision)
            _project_up(op, group, factors, pointer(op.columns, Columns)[part], scratch, precision)


@inlined
def _hidden(factors: Factors, row: int, scratch: Pointer, precision: Precision) -> Pointer:
    stride = divide_up(factors.rank, LANES) * LANES
    return pointer(scratch + _HIDDEN, precision.operand) + row * stride


@inlined
def _project_down(
    op: Adapt, group: AdapterGroup, factors: Factors, scratch: Pointer, precision: Precision
) -> None:
    starts, sums = pointer(scratch + _STARTS, np.int64), scratch + _SUMS
    x, steps = (
        pointer(op.source.address, precision.operand),
        divide_up(op.inputs, precision.operands_per_word),
    )
    for i in range(GROUP_ROWS):
        starts[i] = address_of(x + group.rows[i] * op.source.stride)
    for first in range(0, factors.rank, LANES):
        _multiply_strip(starts, factors.down + first * steps * 4, steps, sums, precision)
        for i in range(GROUP_ROWS):
            hidden = _hidden(factors, i, scratch, precision)
            store(hidden + first, load(sums + i * LANES) * group.scale)


@inlined
def _project_up(
    op: Adapt,
    group: AdapterGroup,
    factors: Factors,
    columns: Columns,
    scratch: Pointer,
    precision: Precision,
) -> None:
    starts, sums = pointer(scratch + _STARTS, np.int64), scratch + _SUMS
    steps = divide_up(factors.rank, precision.operands_per_word)
    for i in range(GROUP_ROWS):
        starts[i] = address_of(_hidden(factors, i, scratch, precision))
    for first in range(0, columns.width, LANES):
        _multiply_strip(starts, factors.up + first * steps * 4, steps, sums, precision)
        column = columns.first + first // HALF_PANEL * columns.pitch + first % HALF_PANEL
        targets, left = pointer(op.target.address, np.float32) + column, columns.width - first
        for i in range(group.size):
            target = targets + group.rows[i] * op.target.stride
            store(target, load(target, left) + load(sums + i * LANES), left)
