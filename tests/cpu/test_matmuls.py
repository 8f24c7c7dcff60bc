"""Each format of weights against NumPy, on whatever instruction set this process compiles for."""

import itertools
import re

import numpy as np
import pytest

from callboard_runtime.backends.cpu.kernels.compiling import compile_operation
from callboard_runtime.backends.cpu.kernels.float_matmul import matmul
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.kernels.quantized_format import QuantizedFormat
from callboard_runtime.backends.cpu.kernels.quantized_matmul import quantized_matmul
from callboard_runtime.backends.cpu.runner import precision_for
from callboard_runtime.models.layout import BLOCK, Layout
from callboard_runtime.models.raw import BFLOAT16, RawMatrix
from tests.cpu.kit import look_up, multiply, pack, quantized, random_quantized, random_rows

K_QUANT = {"span": 256, "has_steps": True}
LAYOUTS = {
    "Q8_0": Layout(8, 128),
    "Q4_0": Layout(4, 8),
    "Q4_1": Layout(4, 0, has_offsets=True),
    "Q5_0": Layout(5, 16),
    "Q5_1": Layout(5, 0, has_offsets=True),
    "Q4_K": Layout(4, 0, has_offsets=True, **K_QUANT),
    "Q5_K": Layout(5, 0, has_offsets=True, **K_QUANT),
    "Q6_K": Layout(6, 32, group=16, **K_QUANT),
    "TQ2_0": Layout(2, 1, span=256),
    "all of them joined": Layout(8, 128, group=16, has_steps=True, has_offsets=True),
}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_rows_are_independent(x, matrix, **settings):
    """Every size of tile, packed and unpacked slabs, and threads that share rows or columns."""
    whole = multiply(x, matrix, **settings)
    for rows, threads in [*zip(range(1, 14), itertools.cycle([1, 2, 3])), (40, 5), (len(x), 2)]:
        part = multiply(x[-rows:], matrix, threads=threads, **settings)
        assert np.array_equal(part, whole[-rows:]), (rows, threads)


def rounding_steps(x, layout):
    """For each value, the coarsest step that it may be quantised with."""
    blocks = np.abs(x.astype(np.float64)).reshape(len(x), -1, BLOCK)
    largest = blocks.max(-1, keepdims=True) * (2 if layout.bits == 8 else 1)
    return np.broadcast_to(largest / 127, blocks.shape).reshape(x.shape)


@each_layout
def test_quantised_sums_err_by_no_more_than_rounding_the_activations_does(layout):
    inputs = 768 if layout.span == 256 else 608  # The last slab is not whole.
    weight, x = random_quantized(layout, 150, inputs), random_rows(200, inputs)
    x[::2, 5::256] *= 64  # Real activations have such outliers, which must not coarsen a span.
    values, matrix = weight.widen().astype(np.float64), pack(weight)
    deviations = np.sqrt(rounding_steps(x, layout) ** 2 @ values.T**2 / 12)
    errors = (multiply(x, matrix) - x @ values.T) / deviations
    assert errors.std() < 1.05
    assert np.abs(errors).max() < 6
    assert_rows_are_independent(x, matrix)


@each_layout
def test_extreme_activations_and_codes_cannot_saturate_a_sum(layout):
    top = 2**layout.bits - 1
    code_patterns = [[top], [0], [top, 0], [0, top], [top, top, 0, 0], [0, 0, top, top]]
    codes = np.array([np.resize(pattern, 256) for pattern in code_patterns])
    patterns = [[1], [1, -1], [1, 0], [1, 2**-8], [1, 1, -1, -1], [1, 1, 0, 0], [0.5, 0.5, 1, 0]]
    x = np.array([np.resize(pattern, 256) for pattern in patterns], np.float32)
    x = np.vstack([x * size for size in (1, -1, 2.0**90, -(2.0**-90))])
    for step in (-128, 127):
        steps = lambda shape: np.full(shape, step)  # noqa: B023, E731
        weight = quantized(layout, codes, np.ones, np.ones, steps, steps)
        values, matrix = weight.widen().astype(np.float64), pack(weight)
        bound = 0.501 * rounding_steps(x, layout) @ np.abs(values).T
        for rows in (x, x[:1], x[7:9]):
            first = 7 * (len(rows) == 2)
            errors = np.abs(multiply(rows, matrix) - rows @ values.T)
            assert (errors <= bound[first:][: len(rows)]).all()


@each_layout
def test_an_activation_that_is_not_finite_spoils_its_own_row_alone(layout):
    x, matrix = random_rows(8, 512), pack(random_quantized(layout, 64, 512))
    clean = multiply(x, matrix)
    x[2, 300], x[5, 0] = np.nan, np.inf
    sums = multiply(x, matrix)
    assert not np.isfinite(sums[[2, 5]]).any()
    assert np.array_equal(np.delete(sums, [2, 5], 0), np.delete(clean, [2, 5], 0))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K", "all of them joined"])
def test_a_lookup_gives_a_quantised_row(name):
    weight, tokens = random_quantized(LAYOUTS[name], 150, 512), [0, 149, 17, 63, 64]
    assert np.allclose(look_up(pack(weight), tokens), weight.widen()[tokens], rtol=1e-6, atol=1e-8)


def test_projections_of_different_types_keep_them():
    parts = [random_quantized(LAYOUTS[name], 64, 256) for name in ("Q4_K", "Q4_K", "Q6_K")]
    x, joined, apart = random_rows(7, 256), pack(*parts), [pack(part) for part in parts]
    assert [shard.layout.bits for shard in joined.shards] == [4, 6]
    assert np.array_equal(multiply(x, joined), np.hstack([multiply(x, each) for each in apart]))


@pytest.mark.parametrize(
    ("stored", "dtype", "zeros"),
    [
        (np.float32, np.float32, 0),
        (np.float16, np.float32, 0),
        (BFLOAT16, BFLOAT16, 0.005),
        (BFLOAT16, BFLOAT16, 0.5),
    ],
    ids=["float32", "float16", "bfloat16 with a few outliers", "pruned bfloat16"],
)
def test_float_weights_lose_nothing(stored, dtype, zeros):
    rng = np.random.default_rng(0)
    values = rng.normal(0, 0.1, (150, 1211))
    unusual = rng.choice([0, 0, -1e-6, 2, -3.5], values.shape)
    values = np.where(rng.random(values.shape) < zeros, unusual, values).astype(stored)
    x, matrix = random_rows(200, 1211), pack(RawMatrix.of_floats(values), dtype=dtype)
    assert (matrix.shards[0].outliers is not None) == (ISA.packs_12_bits and zeros == 0.005)
    assert np.array_equal(look_up(matrix, range(150), dtype), values.astype(np.float32))
    assert np.allclose(multiply(x, matrix, dtype), x @ values.astype(np.float64).T, atol=1e-4)
    assert_rows_are_independent(x, matrix, dtype=dtype)


MNEMONICS = {
    "avx512-bf16": (r"vpdpbusd.*zmm", r"vdpbf16ps.*zmm"),
    "avx512-vnni": (r"vpdpbusd.*zmm", r"vfmadd.*zmm"),
    "avx512": (r"vpmaddubsw.*zmm", r"vfmadd.*zmm"),
    "avx-vnni": (r"vpdpbusd.*ymm", r"vfmadd.*ymm"),
    "avx2": (r"vpmaddubsw.*ymm", r"vfmadd.*ymm"),
    "neon-bf16": (r"(?s)smmla.*sdot|sdot.*smmla", r"bfdot"),
    "neon-dot": (r"sdot", r"fmla"),
}


@pytest.mark.skipif(ISA.name not in MNEMONICS, reason="it has no dot products")
def test_the_machine_code_has_the_dot_products():
    """Nothing is run, so this works for instruction sets that the processor lacks too."""
    precision = precision_for(BFLOAT16)
    kernels = (quantized_matmul, QuantizedFormat(LAYOUTS["Q4_K"], precision)), (matmul, precision)
    for kernel, mnemonic in zip(kernels, MNEMONICS[ISA.name], strict=True):
        library = compile_operation(*kernel).library
        assembly = library.codegen._tm.emit_assembly(library._get_module_for_linking().clone())
        assert re.search(mnemonic, assembly)
