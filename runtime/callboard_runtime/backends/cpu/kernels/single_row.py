"""Multiplies one row with weights in 12 bits, straight from the registers that they unpack into.

A lone row uses each weight once, so writing a slab out would take longer than the arithmetic. The
bits that were dropped come from a small buffer in the order of plain steps. It holds the usual
bits everywhere, and a slab's outliers are flipped in it before the slab and back after it.
"""

from numba.core import cgutils, types

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.emitting import (
    CACHE_LINE,
    F32,
    REGISTER_BYTES,
    Builder,
    loop,
    pinned,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import (
    FLOAT_REGISTER,
    PANEL,
    WORD_REGISTER,
    emit_multiply_add,
    emit_operand,
)
from callboard_runtime.backends.cpu.kernels.matmul import (
    LEAD_BYTES,
    Matmul,
    Portion,
    Streams,
    emit_stream,
    finish_row,
    prefetch_target,
    stored_at,
)
from callboard_runtime.backends.cpu.kernels.native import Pointer, Value, address_of, primitive
from callboard_runtime.backends.cpu.kernels.records import Precision
from callboard_runtime.backends.cpu.kernels.twelve_bit import (
    PACKED_STREAMS,
    USUAL,
    emit_kept_bits,
    first_outlier,
    flip_outliers,
)
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    counting_from,
    reinterpret,
    splat,
    store,
)

_SLAB_STEPS = 64


@inlined
def multiply_row(
    op: Matmul, portion: Portion, x: Pointer, scratch: Pointer, precision: Precision
) -> None:
    weights, steps, sums = op.weights, op.weights.depth >> 1, scratch + _SLAB_STEPS * PANEL
    dropped = Streams(address_of(scratch), _SLAB_STEPS * CACHE_LINE)
    for i in range(0, _SLAB_STEPS * PANEL, LANES):
        store(scratch + i, reinterpret((counting_from(0) & 0) + USUAL * 0x0001_0001))
    for panel in range(portion.first_panel, portion.end_panel):
        prefetch_target(op, panel, 0, 1)
        for i in range(0, PANEL, LANES):
            store(sums + i, splat(0.0))
        outlier = first_outlier(weights, panel)
        for step in range(0, steps, _SLAB_STEPS):
            count = min(_SLAB_STEPS, steps - step)
            following = flip_outliers(weights, panel, step, count, outlier, dropped)
            _add_slab(
                x + 2 * step, stored_at(weights, panel, step), dropped, count, sums, precision
            )
            if following > outlier:
                outlier = flip_outliers(weights, panel, step, count, outlier, dropped)
        finish_row(op, panel, 0, sums, precision.operand)


@primitive(types.void)
def _add_slab(
    builder: Builder,
    x: Value,
    packed: Value,
    dropped: Value,
    steps: Value,
    sums: Value,
    spec: Value,
) -> None:
    precision: Precision = spec.spec
    words_of_x = 2 // precision.operands_per_word
    variables = {
        place: cgutils.alloca_once_value(builder, (sums.address + place).load(FLOAT_REGISTER))
        for place in range(0, 4 * PANEL, REGISTER_BYTES)
    }
    with loop(builder, 0, steps.integer) as step:
        for stream in range(PACKED_STREAMS):
            (emit_stream(packed, stream).plus(step, CACHE_LINE) + LEAD_BYTES).prefetch(level=1)
        at = x.address.plus(step, 4 * words_of_x)
        lefts = [(at + 4 * half).load_broadcast(F32) for half in range(words_of_x)]
        for place, kept in emit_kept_bits(builder, packed, step):
            line = emit_stream(dropped, place // CACHE_LINE).plus(step, CACHE_LINE)
            words = builder.or_(kept, (line + place % CACHE_LINE).load(WORD_REGISTER))
            total = builder.load(variables[place])
            for half, left in enumerate(lefts):
                right = emit_operand(builder, precision, words, half)
                total = emit_multiply_add(builder, precision, left, right, total)
                total = pinned(builder, total, right)
            builder.store(total, variables[place])
    for place, variable in variables.items():
        (sums.address + place).store(builder.load(variable))
