"""Records the operations that multiply with a packed matrix, and that look tokens up in one."""

import numpy as np

from callboard_runtime.backends.cpu.kernels import float_matmul, quantized_matmul
from callboard_runtime.backends.cpu.kernels.embedding import Embed, embed, embed_quantized
from callboard_runtime.backends.cpu.kernels.matmul import Matmul
from callboard_runtime.backends.cpu.kernels.quantized_format import SLAB, QuantizedFormat
from callboard_runtime.backends.cpu.kernels.quantized_matmul import Quantize, quantize_rows
from callboard_runtime.backends.cpu.kernels.records import Precision, Rows
from callboard_runtime.backends.cpu.kernels.work_queue import Split
from callboard_runtime.backends.cpu.memory import address
from callboard_runtime.backends.cpu.recorder import Activations, Recorder
from callboard_runtime.backends.cpu.weights import PackedMatrix


def scratch_floats(max_rows: int) -> int:
    return max(float_matmul.scratch_floats(max_rows), quantized_matmul.scratch_floats(max_rows))


def record_matmul(
    recorder: Recorder,
    precision: Precision,
    x: Activations,
    matrix: PackedMatrix,
    out: Activations,
    gated: bool = False,
) -> None:
    """Without `gated`, a gated matrix leaves the sums of both its halves."""
    column = 0
    for shard in matrix.shards:
        weights = shard.panels
        target = Rows(out.rows.address + 4 * column, out.rows.stride)
        bias = 0 if matrix.bias is None else address(matrix.bias[column:])
        op = Matmul(x.rows, target, weights, bias, gated, following=weights)
        split = Split(units=weights.panels, weights=shard.width * weights.depth)
        if shard.layout is None:
            recorder.record(float_matmul.matmul, op, precision, split, x.on_outputs)
        else:
            format = QuantizedFormat(shard.layout, precision)
            row_bytes = -(-weights.depth // SLAB) * format.row_bytes
            quantized = recorder.activations(row_bytes, np.uint8, x.on_outputs)
            quantize = Quantize(x.rows, quantized.rows.address, x.width, weights.depth)
            recorder.record(quantize_rows, quantize, format, on_outputs=x.on_outputs)
            op = op._replace(source=quantized.rows)
            recorder.record(quantized_matmul.quantized_matmul, op, format, split, x.on_outputs)
        column += shard.width


def record_embed(recorder: Recorder, precision: Precision, table: PackedMatrix) -> Activations:
    (shard,) = table.shards
    out = recorder.activations(table.inputs, np.float32, on_outputs=False)
    op = Embed(shard.panels, out.rows)
    if shard.layout is None:
        recorder.record(embed, op, precision)
    else:
        recorder.record(embed_quantized, op, QuantizedFormat(shard.layout, precision))
    return out
