"""Runs single matmuls and lookups on the kernels, with NumPy alone."""

import contextlib

import numpy as np

from callboard_runtime.backends.cpu import matmuls
from callboard_runtime.backends.cpu.kernels.native import dtype_of
from callboard_runtime.backends.cpu.kernels.records import Tick
from callboard_runtime.backends.cpu.memory import address
from callboard_runtime.backends.cpu.packer import PanelPacker
from callboard_runtime.backends.cpu.recorder import Recorder
from callboard_runtime.backends.cpu.runner import precision_for
from callboard_runtime.backends.cpu.thread_pool import ThreadPool
from callboard_runtime.models import canonical
from callboard_runtime.models.raw import BFLOAT16, Encoding, RawMatrix
from callboard_runtime.models.weights import Linear


def pack(*weights, dtype=BFLOAT16):
    return PanelPacker(np.dtype(dtype)).matrix(*map(Linear, weights))


def quantized(layout, codes, scale, offset, sub_scale, sub_offset):
    """The factors are functions from a shape to an array."""
    spans = codes.astype(np.uint8).reshape(-1, layout.span)
    each_span, each_group = (len(spans), 1), (len(spans), layout.span // layout.group)
    steps, offsets = layout.has_steps, layout.has_offsets
    data = canonical.join(
        layout,
        spans,
        scale(each_span).astype(np.float16),
        offset(each_span).astype(np.float16) if offsets else None,
        sub_scale(each_group).astype(np.int8) if steps else None,
        sub_offset(each_group).astype(np.int8) if steps and offsets else None,
    )
    return RawMatrix.of(Encoding.canonical(layout), codes.shape[1], data.reshape(len(codes), -1))


def random_quantized(layout, outputs, inputs, seed=0):
    rng = np.random.default_rng(seed)
    size = inputs**-0.5 / (64 if layout.has_steps else 1)

    def steps(shape):
        return rng.integers(-128, 128, shape)

    return quantized(
        layout,
        rng.integers(0, 2**layout.bits, (outputs, inputs)),
        lambda shape: rng.normal(0, 2 * size / 2**layout.bits, shape),
        lambda shape: rng.normal(0, size, shape),
        steps,
        steps,
    )


def multiply(x, matrix, dtype=BFLOAT16, threads=1):
    """`x` should hold only values that bfloat16 does, since some instruction sets round to it."""
    precision, recorder = precision_for(np.dtype(dtype)), Recorder(len(x))
    source = recorder.activations(matrix.inputs, precision.operand, False)
    typed = source.buffer.view(BFLOAT16 if precision.operand.itemsize == 2 else np.float32)
    typed[:, : matrix.inputs] = x
    out = recorder.activations(matrix.width, np.float32, False)
    matmuls.record_matmul(recorder, precision, source, matrix, out)
    _run(recorder, threads, np.zeros(len(x), np.int32))
    return out.buffer[:, : matrix.outputs].copy()


def look_up(matrix, tokens, dtype=BFLOAT16):
    recorder = Recorder(len(tokens))
    out = matmuls.record_embed(recorder, precision_for(np.dtype(dtype)), matrix)
    _run(recorder, 1, np.array(tokens, np.int32))
    return out.buffer[:, : matrix.inputs].copy()


def random_rows(rows, inputs, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, inputs))
    return values.astype(BFLOAT16).astype(np.float32)


def _run(recorder, threads, tokens):
    ops, tick = recorder.assemble(recorder.plain), np.zeros(1, dtype_of(Tick))
    tick["rows"], tick["tokens"] = len(tokens), address(tokens)
    scratch = matmuls.scratch_floats(len(tokens))
    with contextlib.closing(ThreadPool(threads, len(ops) + 1, scratch)) as pool:
        pool.finish(pool.publish(ops, address(tick), 0, 0))
