"""Matrices as rows of bytes: in files, in memory, and from one encoding to another."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType as Type

import callboard
from callboard import ModelError
from callboard_runtime.models import open_file
from callboard_runtime.models.blocks import concatenate
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.formats import tensor_type
from callboard_runtime.models.open_file import OpenFile
from callboard_runtime.models.quantize import INT4
from callboard_runtime.models.raw import Encoding, RawMatrix, as_raw, in_one_encoding
from callboard_runtime.models.rounding import quantize
from callboard_runtime.models.safetensors_folder import SafetensorsFolder
from callboard_runtime.models.torch_weights import as_torch, dense
from callboard_runtime.models.weights import same_values
from tests.loading.gguf_files import KEPT, encode, save_random_gguf, write_gguf
from tests.loading.layouts import LAYOUTS, random_blocks

VALUES = np.random.default_rng(0).standard_normal((600, 512), np.float32)
BYTES = VALUES.view(np.uint8)


@pytest.fixture
def in_file(tmp_path):
    (path := tmp_path / "rows").write_bytes(b"odd" + VALUES.tobytes())
    return RawMatrix.in_file(Encoding.plain(np.float32), VALUES.shape, OpenFile(path), 3)


def in_gguf(folder, kind):
    data = encode(VALUES, kind)
    path = write_gguf(folder / f"{kind.name}.gguf", "llama", {}, {"matrix": (data, kind)})
    return GgufFile(path).matrix("matrix"), gguf.dequantize(data, kind)


@pytest.mark.parametrize(
    "first", [slice(None), slice(100, 900), slice(None, None, -3), [7, 599, 7, -2, 0, 30, 31]]
)
@pytest.mark.parametrize("second", [slice(1, 6), slice(3, 3), [4, 0, 2], np.array([5, 1])])
def test_selections_compose_as_an_array_s_do(in_file, first, second):
    expected = BYTES[first][second]
    for whole in (in_file, RawMatrix.of_floats(VALUES)):
        matrix = whole[first][second]
        assert matrix.shape == (len(expected), 512)
        assert np.array_equal(matrix.read(), expected)
        padded = np.zeros((len(expected[1:]), matrix.row_bytes + 5), np.uint8)
        matrix.read_into(1, len(matrix), padded[:, :-5])
        assert np.array_equal(padded[:, :-5], expected[1:])


def test_rows_past_the_end_are_refused(in_file):
    with pytest.raises(ValueError, match="rows 8 to 12 of 10"):
        in_file[:10].read_into(8, 12, np.empty((4, in_file.row_bytes), np.uint8))


def test_threads_read_at_once_and_in_several_calls(in_file, monkeypatch):
    monkeypatch.setattr(open_file, "_LARGEST_READ", 1000)
    out = np.zeros_like(BYTES)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: in_file.read_into(i, i + 5, out[i : i + 5]), range(0, 600, 5)))
    assert np.array_equal(out, BYTES)


def test_a_file_that_shrinks_is_a_model_error(in_file, tmp_path):
    os.truncate(tmp_path / "rows", 3 + BYTES.size - 1)
    assert np.array_equal(in_file[:599].read(), BYTES[:599])
    for matrix in (in_file, in_file[[599, 598]]):
        with pytest.raises(ModelError, match="rows: it was truncated"):
            matrix.read()


@pytest.mark.parametrize("name", ["model.gguf", "original"])
def test_a_load_leaves_no_file_open(tmp_path, name):
    save_random_gguf(tmp_path, kind=Type.Q4_0)
    gc.disable()  # A cycle would keep the file open for as long as no collection came.
    try:
        model = callboard.load_model(tmp_path / name, backend="reference", device="cpu")
        paths = [each.path for each in psutil.Process().open_files()]
    finally:
        gc.enable()
    assert not [path for path in paths if path.startswith(os.path.realpath(model.info.path))]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_plain_floats_keep_their_type(tmp_path, dtype):
    tensor = torch.tensor(VALUES[:7, :9]).to(dtype)
    tensors = {"before": torch.ones(3), "matrix": tensor}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    stored = SafetensorsFolder(tmp_path).read_matrix("matrix", 7, 9)
    for matrix in (stored, as_raw(tensor), as_raw(tensor.T.contiguous().T)):
        assert as_torch(matrix).dtype == dtype
        assert torch.equal(as_torch(matrix), tensor)
        assert np.array_equal(matrix.widen(), tensor.float().numpy())


@pytest.mark.parametrize(
    "kind", [*KEPT, Type.F32, Type.F16, Type.BF16, Type.Q3_K], ids=lambda kind: kind.name
)
def test_gguf_types_have_the_values_that_the_gguf_package_gives(tmp_path, kind):
    matrix, expected = in_gguf(tmp_path, kind)
    ours = tensor_type(kind.value)
    assert (ours.name, ours.block_values, ours.block_bytes) == (
        kind.name,
        *gguf.GGML_QUANT_SIZES[kind],
    )
    assert np.array_equal(matrix.widen(), expected)
    assert np.array_equal(dense(matrix).float().numpy(), expected)
    if kind in KEPT:
        assert as_torch(matrix).nbytes <= 1.03 * matrix.read().nbytes


@pytest.mark.parametrize("kind", KEPT, ids=lambda kind: kind.name)
def test_canonical_bytes_only_move_and_flip_bits(kind):
    encoding = tensor_type(kind.value).encoding
    size = 8 * encoding.block_bytes

    def canonical_bits(bits):
        return np.unpackbits(encoding.to_canonical(np.packbits(bits, axis=1)), axis=1)

    flips = canonical_bits(np.zeros((1, size), np.uint8))
    moves = canonical_bits(np.eye(size, dtype=np.uint8)) ^ flips
    assert moves.sum(axis=0).max() == 1
    bits = np.random.default_rng(0).integers(0, 2, (200, size), np.uint8)
    assert np.array_equal(canonical_bits(bits), bits[:, moves.argmax(0)] & moves.max(0) ^ flips)


def test_canonical_bytes_have_the_factors_and_then_the_planes():
    blocks = random_blocks(LAYOUTS["4 bits with steps"], 3, 512)
    blocks = concatenate([blocks, random_blocks(LAYOUTS["6 bits in small groups"], 1, 512)])
    names = ("scales", "offsets", "scale_steps", "offset_steps", "low", "high")
    last_span = b"".join(getattr(blocks, name)[2].chunk(2)[1].numpy().tobytes() for name in names)
    assert as_raw(blocks).read()[2].tobytes().endswith(last_span)


@pytest.mark.parametrize("first", LAYOUTS)
def test_any_two_layouts_come_to_one_without_loss(first):
    for second in LAYOUTS:
        blocks = [random_blocks(LAYOUTS[name], 3, 512) for name in (first, second)]
        parts = in_one_encoding([as_raw(each) for each in blocks])
        assert {part.encoding for part in parts} == {Encoding.canonical(concatenate(blocks).layout)}
        for part, original in zip(parts, blocks, strict=True):
            assert np.array_equal(part[1:].widen(), original[1:].widen().numpy())


def test_parts_are_converted_only_if_they_must_be(tmp_path):
    (q4, q4_values), (q6, q6_values), (half, half_values) = (
        in_gguf(tmp_path, kind) for kind in (Type.Q4_1, Type.Q6_K, Type.F16)
    )
    for parts in ([half, RawMatrix.of_floats(VALUES)], [q4, as_raw(quantize(half, INT4))]):
        assert in_one_encoding(parts) == parts
    floats = in_one_encoding([q6, half])
    assert {part.encoding for part in floats} == {Encoding.plain(np.float32)}
    converted = [*floats, *in_one_encoding([q4[::-1], q6])]
    expected = [q6_values, half_values, q4_values[::-1], q6_values]
    for part, values in zip(converted, expected, strict=True):
        assert np.array_equal(part.widen(), values)


def test_padding_is_not_among_the_values():
    blocks = quantize(torch.tensor(VALUES[:5, :70]), INT4)
    assert np.array_equal(as_raw(blocks).widen(), blocks.widen().numpy())


def test_values_are_compared_whatever_their_encoding():
    halves = np.tile(VALUES.astype(np.float16), (4, 1))
    changed = halves.copy()
    changed[-1, -1] += 1
    matrix = RawMatrix.of_floats(halves)
    for make in (
        RawMatrix.of_floats,
        lambda values: RawMatrix.of_floats(values.astype(np.float32)),
        torch.tensor,
    ):
        assert same_values(matrix, make(halves.copy()))
        assert not same_values(matrix, make(changed))
