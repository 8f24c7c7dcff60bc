"""Caps, pins, and what `model.info` reports."""

import hashlib

import pytest
from gguf import GGMLQuantizationType as Type

import callboard
from callboard import InvalidRequest, ModelError
from callboard_runtime.models.stored import StoredTensors
from tests.loading.gguf_files import SIZES, save_random_gguf
from tests.support import save_random_checkpoint


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bounds")
    path, oracle = save_random_gguf(folder, kind=Type.Q4_0, vocab_size=128)
    return {"gguf": path, "folder": folder / "original", "parameters": oracle.num_parameters()}


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("kind", "settings", "formats"),
    [
        ("gguf", {}, ("Q4_0", "bfloat16")),
        ("folder", {}, ("float32",)),
        ("folder", {"dtype": "float16"}, ("float16",)),
        ("folder", {"quantize": "int4"}, ("int4", "int8", "float32")),
    ],
)
def test_caps_are_exact_and_come_before_any_weight_is_read(
    files, monkeypatch, kind, settings, formats
):
    def load(**caps):
        return callboard.load_model(files[kind], backend="reference", **settings, **caps).info

    info = load()
    assert (info.weight_formats, info.parameters) == (formats, files["parameters"])
    assert (info.path, info.quantize) == (str(files[kind]), settings.get("quantize"))
    assert info.state_bytes == 1024 * 2 * 2 * 64 * (4 if info.dtype == "float32" else 2)
    assert load(max_weight_bytes=info.weight_bytes, max_state_bytes=info.state_bytes) == info
    assert load(max_state_bytes=info.state_bytes // 2, context_length=512).context_length == 512

    monkeypatch.delattr(StoredTensors, "read_matrix")
    with pytest.raises(ModelError, match=f"max_weight_bytes=.* the {info.weight_bytes:,} bytes"):
        load(max_weight_bytes=info.weight_bytes - 1)
    with pytest.raises(ModelError, match=f"max_state_bytes=.* the {info.state_bytes:,} bytes"):
        load(max_state_bytes=info.state_bytes - 1)


def test_padding_counts_against_the_cap(tmp_path):
    unpadded = 4 * save_random_checkpoint(tmp_path).num_parameters()
    with pytest.raises(ModelError, match="once packed"):
        callboard.load_model(tmp_path, device="cpu", max_weight_bytes=unpadded)


@pytest.mark.parametrize("kind", ["gguf", "folder"])
def test_a_digest_pins_the_weights(files, kind):
    right = digest(files["gguf"] if kind == "gguf" else files["folder"] / "model.safetensors")
    callboard.load_model(files[kind], sha256=right.upper())
    with pytest.raises(ModelError, match=f"has the digest {right}, not 0000"):
        callboard.load_model(files[kind], sha256="0" * 64)


def test_shards_need_a_digest_each_and_other_files_may_have_one(tmp_path):
    save_random_checkpoint(tmp_path, shard_size="1MB", **SIZES)
    digests = {path.name: digest(path) for path in sorted(tmp_path.iterdir())}
    callboard.load_model(tmp_path, sha256=digests)
    with pytest.raises(ModelError, match="no digest for model-00002"):
        callboard.load_model(tmp_path, sha256=digest(min(tmp_path.glob("*.safetensors"))))
    with pytest.raises(ModelError, match=r"config\.json has the digest"):
        callboard.load_model(tmp_path, sha256=digests | {"config.json": "0" * 64})


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"sha256": "abc"}, InvalidRequest),
        ({"sha256": {"model.gguf": 1}}, InvalidRequest),
        ({"quantize": "int3"}, InvalidRequest),
        ({"max_weight_bytes": -1}, InvalidRequest),
        ({"quantize": "int8"}, ModelError),
        ({"context_length": 1025}, ModelError),
        ({"revision": "main"}, ModelError),
        ({"backend": "transformers"}, ModelError),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(files, settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        callboard.load_model(files["gguf"], **settings)
