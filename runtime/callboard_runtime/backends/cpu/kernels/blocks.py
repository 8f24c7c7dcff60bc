"""Products with quantised matrices, for which rows of activations are quantised to int8.

A panel is a run of spans. Each holds the arrays of `Blocks` for 64 columns, transposed, at the
places that its matrix's LAYOUT record gives.
"""

import numpy as np

from callboard_runtime.backends.cpu.kernels.byte_tiles import (
    GROUP_WORDS,
    NIBBLE_ROWS,
    multiply_bytes,
    multiply_nibbles,
)
from callboard_runtime.backends.cpu.kernels.native import (
    Element,
    Pointer,
    Record,
    address_of,
    inlined,
    kernel,
    pointer,
)
from callboard_runtime.backends.cpu.kernels.records import LAYOUT
from callboard_runtime.backends.cpu.kernels.tiles import LINES, PANEL, STEP_BYTES
from callboard_runtime.backends.cpu.kernels.vectors import (
    LANES,
    counting_from,
    fma,
    largest_magnitude,
    load,
    load_bytes,
    load_halves,
    load_widened,
    reinterpret,
    splat,
    store,
    store_bytes,
    to_nearest,
    total_of_words,
    where,
)

SLAB = 256
"""The inputs that are multiplied at a time: whole spans, which as bytes fit the L1 cache."""
_LONG_SLAB, _MANY_TILES = 3 * SLAB, 8
"""With many tiles, fewer passes over their sums are worth more than the L1 cache."""
_SCALES, _OFFSETS, _CODES = (i * _LONG_SLAB // LANES * PANEL for i in range(3))
"""Where a slab is written out in scratch memory."""
_STREAM_AHEAD = 4096


def quantized_words(depth: int, group: int) -> int:
    return depth // 4 + depth // group * GROUP_WORDS


@kernel
def quantize_row(op: Record, row: int, operand: Element) -> None:
    """Each group gets a scale of its own, which is not finite if one of its values is not."""
    layout = pointer(op.layout, LAYOUT)[0]
    source = pointer(op.source, operand) + row * op.source_stride
    target = pointer(op.target, np.float32) + row * op.target_stride
    codes, about = pointer(target, np.int8), target + op.depth // 4
    size, zero, width = layout.group, layout.zero, op.width
    for first in range(0, op.depth, size):
        last = first + size - LANES  # A group is two vectors, or one that is taken twice.
        a = where(counting_from(first) < width, load_widened(source + first), 0.0)
        b = where(counting_from(last) < width, load_widened(source + last), 0.0)
        scale = largest_magnitude(a, b) * np.float32(1 / 127)
        inverse = np.float32(1) / max(scale, np.float32(1e-37))
        a, b = to_nearest(a * inverse), to_nearest(b * inverse)
        store_bytes(codes + first, a)
        store_bytes(codes + last, b)
        total = total_of_words(a + b) >> (size == LANES)
        about[0], about[2] = scale, scale * np.float32(total)
        pointer(about, np.int32)[1] = -zero * total
        about += GROUP_WORDS


@inlined
def _write_factors(
    layout: Record, spans: int, count: int, at: int, steps: int, to: Pointer
) -> None:
    """Each group's scales, or its offsets, as float32."""
    span_bytes, groups, has_steps = layout.span_bytes, layout.span_groups, layout.has_steps
    for span in range(spans, spans + count * span_bytes, span_bytes):
        for group in range(groups):
            for i in range(0, PANEL, LANES):
                factors = load_halves(span + at + 2 * i)
                if has_steps:
                    factors = factors * load_bytes(span + steps + group * PANEL + i)
                store(to + i, factors)
            to += PANEL


@inlined
def _write_codes(layout: Record, spans: int, count: int, to: Pointer) -> None:
    """One byte for each code."""
    low_bits, high_bits, span_bytes = layout.low_bits, layout.high_bits, layout.span_bytes
    low_mask, high_mask = (((1 << low_bits) - 1) * 0x01010101, ((1 << high_bits) - 1) * 0x01010101)
    steps, low_at, high_at = layout.span // 4, layout.low, layout.high
    for span in range(spans, spans + count * span_bytes, span_bytes):
        for step in range(steps):
            bit = step * low_bits
            low = pointer(span + low_at + (bit >> 3) * STEP_BYTES, np.float32)
            high = pointer(span + high_at + (step * high_bits >> 3) * STEP_BYTES, np.float32)
            for i in range(0, PANEL, LANES):
                codes = reinterpret(load(low + i)) >> (bit & 7) & low_mask
                if high_bits:
                    above = reinterpret(load(high + i)) >> (step * high_bits & 7) & high_mask
                    codes = codes ^ (above << 4)
                store(to + i, reinterpret(codes))
            to += PANEL


@kernel
def _write_slab(layout: Record, spans: int, count: int, with_codes: bool, scratch: Pointer) -> None:
    _write_factors(layout, spans, count, layout.scales, layout.scale_steps, scratch + _SCALES)
    if layout.has_offsets:
        offsets = scratch + _OFFSETS
        _write_factors(layout, spans, count, layout.offsets, layout.offset_steps, offsets)
    if with_codes:
        _write_codes(layout, spans, count, scratch + _CODES)


@kernel
def read_column(op: Record, column: int, target: Pointer, scratch: Pointer) -> None:
    layout, lane = pointer(op.layout, LAYOUT)[0], column % PANEL
    span = op.weight + column // PANEL * op.panel_bytes
    codes = pointer(scratch + (_CODES + lane), np.uint8)
    for _ in range(op.depth // layout.span):
        _write_slab(layout, span, 1, True, scratch)
        for group in range(layout.span_groups):
            scale = scratch[_SCALES + group * PANEL + lane]
            offset = scratch[_OFFSETS + group * PANEL + lane] if layout.has_offsets else 0.0
            for i in range(group * layout.group, (group + 1) * layout.group):
                code = codes[(i >> 2) * STEP_BYTES + (i & 3)]
                target[i] = scale * np.float32(code - layout.zero) + np.float32(offset)
        span += layout.span_bytes
        target += layout.span


@kernel
def multiply_blocks(
    op: Record,
    first_row: int,
    rows: int,
    tiles: int,
    low: int,
    high: int,
    panel: int,
    afterwards: int,
    sums: Pointer,
    stride: int,
    scratch: Pointer,
) -> None:
    """Multiply the tiles from `low` to `high` with a panel. The weights `afterwards` are next."""
    layout = pointer(op.layout, LAYOUT)[0]
    x_stride, size = 4 * op.source_stride, layout.group
    x = op.source + first_row * x_stride
    evenly_spaced = layout.span_groups == 1 or layout.span == SLAB
    nibbles = evenly_spaced and layout.bits == 4 and rows <= NIBBLE_ROWS
    in_place = nibbles or (layout.span_groups == 1 and layout.bits == 8)
    group_stride = size * PANEL // (2 if nibbles else 1)
    pace = layout.span_bytes * 16 // (group_stride * layout.span_groups) * LINES
    pace = (pace + LINES + high - low - 1) // (high - low)
    if in_place and layout.span_groups == 1:
        group_stride = layout.span_bytes

    # Offsets are added slab by slab, so with them its length is part of the order of a sum.
    slab = _LONG_SLAB if tiles > _MANY_TILES and not layout.has_offsets else SLAB
    spans, about = op.weight + panel * op.panel_bytes, x + op.depth
    for first in range(0, op.depth, slab):
        count = min(slab, op.depth - first) // layout.span
        groups, slab_bytes = count * layout.span_groups, count * layout.span_bytes
        _write_slab(layout, spans, count, not in_place, scratch)
        codes = spans + layout.low if in_place else address_of(scratch + _CODES)
        ahead = spans + slab_bytes
        if tiles == 1 and in_place:
            ahead = spans + _STREAM_AHEAD
        elif first + slab >= op.depth:
            ahead = afterwards
        for tile in range(low, high):
            row, end_row = rows * tile // tiles, rows * (tile + 1) // tiles
            for each in range(row, end_row if first == 0 else row):
                for i in range(0, PANEL, LANES):
                    store(sums + (each * stride + i), splat(0.0))
            left = x + row * x_stride + first, about + row * x_stride, x_stride
            right = codes, group_stride, address_of(scratch + _SCALES), groups, size
            rest = address_of(sums + row * stride), 4 * stride, ahead, pace
            if nibbles:
                multiply_nibbles(end_row - row, *left, *right, *rest)
            else:
                multiply_bytes(end_row - row, *left, *right, *rest)
            ahead += groups * size * pace
            for each in range(row, end_row if layout.has_offsets else row):
                totals = pointer(about + each * x_stride, np.float32) + 2
                _add_offsets(sums + each * stride, scratch + _OFFSETS, totals, groups)
        spans += slab_bytes
        about += 4 * GROUP_WORDS * groups


@inlined
def _add_offsets(sums: Pointer, offsets: Pointer, totals: Pointer, groups: int) -> None:
    a, b, c, d = load(sums), load(sums + LANES), load(sums + 2 * LANES), load(sums + 3 * LANES)
    for group in range(groups):
        at, total = offsets + group * PANEL, totals[group * GROUP_WORDS]
        a, b = fma(load(at), total, a), fma(load(at + LANES), total, b)
        c, d = fma(load(at + 2 * LANES), total, c), fma(load(at + 3 * LANES), total, d)
    store(sums, a)
    store(sums + LANES, b)
    store(sums + 2 * LANES, c)
    store(sums + 3 * LANES, d)
