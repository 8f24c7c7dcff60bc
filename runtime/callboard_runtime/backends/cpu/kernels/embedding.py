"""Looks tokens up as columns of a packed matrix, so that a tied head needs no second copy."""

from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.compiling import inlined
from callboard_runtime.backends.cpu.kernels.emitting import CACHE_LINE
from callboard_runtime.backends.cpu.kernels.float_matmul import read_slab
from callboard_runtime.backends.cpu.kernels.float_tiles import LINES, PANEL, STRIP
from callboard_runtime.backends.cpu.kernels.matmul import Panels, Streams
from callboard_runtime.backends.cpu.kernels.native import Pointer, address_of, divide, pointer
from callboard_runtime.backends.cpu.kernels.quantized_format import QuantizedFormat
from callboard_runtime.backends.cpu.kernels.quantized_spans import unpack_span
from callboard_runtime.backends.cpu.kernels.records import Precision, Result, Rows, Share, Tick
from callboard_runtime.backends.cpu.kernels.twelve_bit import first_outlier
from callboard_runtime.backends.cpu.kernels.vectors import widen

_STEPS_AT_ONCE = 48


class Embed(NamedTuple):
    table: Panels
    target: Rows


@inlined
def _token_of(tick: Tick, row: int) -> int:
    token = pointer(tick.tokens, np.int32)[row]
    return int(token if token >= 0 else pointer(tick.previous_results, Result)[~token].token)


@inlined
def _line_of(token: int) -> int:
    return int(divide(token, STRIP) % LINES)


def embed(op: Embed, tick: Tick, share: Share, scratch: Pointer, precision: Precision) -> None:
    """A unit is a row."""
    per_word = precision.stored_per_word
    buffer = Streams(address_of(scratch), _STEPS_AT_ONCE * CACHE_LINE)
    steps = divide(op.table.depth, per_word)
    for row in range(share.first, share.end):
        token = _token_of(tick, row)
        panel, target = divide(token, PANEL), pointer(op.target.address, np.float32)
        target += row * op.target.stride
        outlier = first_outlier(op.table, panel) if op.table.outliers else 0
        for first in range(0, steps, _STEPS_AT_ONCE):
            count = min(_STEPS_AT_ONCE, steps - first)
            slab, outlier = read_slab(op.table, panel, first, count, 0, outlier, buffer)
            column = slab.address + _line_of(token) * slab.stride + 4 * (token % STRIP)
            for step in range(count):
                word = pointer(column + step * CACHE_LINE, precision.stored)
                for i in range(per_word):
                    target[(first + step) * per_word + i] = widen(word[i])


def embed_quantized(
    op: Embed, tick: Tick, share: Share, scratch: Pointer, format: QuantizedFormat
) -> None:
    """A unit is a row."""
    for row in range(share.first, share.end):
        token = _token_of(tick, row)
        span = op.table.address + divide(token, PANEL) * op.table.panel_bytes
        span += _line_of(token) * op.table.stream_bytes
        target = pointer(op.target.address, np.float32) + row * op.target.stride
        for first in range(0, op.table.depth, format.span):
            unpack_span(span, scratch, format)
            _read_column(address_of(scratch + token % STRIP), target + first, format)
            span += format.span_bytes


@inlined
def _read_column(column: int, target: Pointer, format: QuantizedFormat) -> None:
    """From an unpacked span."""
    codes = pointer(column + format.unpacked_codes_at, np.uint8)
    for group in range(format.groups):
        scale, offset = pointer(column, np.float32)[0], np.float32(0)
        if format.has_sub_scales:
            scale *= np.float32(pointer(column + (1 + group) * CACHE_LINE, np.int8)[0])
        if format.has_offsets:
            offset = pointer(column + format.unpacked_offsets_at, np.float32)[group * STRIP]
        for i in range(group * format.group, (group + 1) * format.group):
            code = codes[(i >> 2) * CACHE_LINE + (i & 3)] ^ format.code_bias
            target[i] = scale * np.float32(code - format.code_bias - format.zero) + offset
