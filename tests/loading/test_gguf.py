"""GGUF files: their values, their configs, and what is said of broken ones."""

import random
import struct

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import callboard
from callboard import ModelError
from tests.loading.gguf_files import KEPT, save_random_gguf
from tests.loading.scoring import oracle_scores, score_model

TOKENS = [(11 * i) % 131 for i in range(40)]
EXACTLY = {"backend": "reference", "device": "cpu", "dtype": "float32"}


def assert_matches(model, oracle, tolerance=2e-4):
    assert score_model(model, TOKENS) == pytest.approx(oracle_scores(oracle, TOKENS), abs=tolerance)


@pytest.mark.parametrize("kind", [*KEPT, Type.BF16, Type.F16, Type.F32], ids=lambda kind: kind.name)
def test_each_type_runs_on_the_cpu_at_about_the_size_of_its_file(tmp_path, kind):
    path, oracle = save_random_gguf(tmp_path, kind=kind, vocab_size=192)
    model = callboard.load_model(path, device="cpu")
    assert_matches(model, oracle, 2e-4 if kind in (Type.F16, Type.F32) else 0.15)
    assert model.info.weight_bytes < 1.05 * path.stat().st_size
    names = {Type.BF16: "bfloat16", Type.F16: "float16", Type.F32: "float32"}
    assert model.info.weight_formats[0] == names.get(kind, kind.name)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 128}),
        ("qwen2", {"rope_theta": 500.0}),
        ("qwen3", {"head_dim": 128}),
    ],
)
def test_families_match_transformers_with_types_mixed_in_one_matrix(tmp_path, family, config):
    kinds = {"attn_v": Type.Q6_K, "attn_k": Type.Q8_0, "ffn_up": Type.Q3_K, "ffn_down": Type.TQ1_0}
    path, oracle = save_random_gguf(
        tmp_path, family, lambda name: kinds.get(name.split(".")[-2], Type.Q4_K), **config
    )
    assert_matches(callboard.load_model(path, **EXACTLY), oracle)


def test_llama3_frequencies_come_from_their_tensor(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
    rope = {**scaling, "original_max_position_embeddings": 16, "rope_theta": 10_000.0}
    _, oracle = save_random_gguf(tmp_path, rope_parameters=rope)
    factors = 10_000.0 ** -(np.arange(32) / 32) / oracle.model.rotary_emb.inv_freq.numpy()
    tensors = {"rope_freqs.weight": (factors.astype(np.float32), Type.F32)}
    path, oracle = save_random_gguf(tmp_path, rope_parameters=rope, tensors=tensors)
    assert_matches(callboard.load_model(path, **EXACTLY), oracle)


def test_linear_scaling_and_sampling_defaults(tmp_path):
    metadata = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}
    metadata |= {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
    path, oracle = save_random_gguf(tmp_path, metadata=metadata, rope_parameters=rope)
    model = callboard.load_model(path, **EXACTLY)
    assert_matches(model, oracle)
    assert (model._defaults["temperature"], model._defaults["top_k"]) == (0.5, 7)


ONES = np.ones(256, np.float32), Type.F32


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "architecture 'rwkv7'"),
        ({"metadata": {"llama.expert_count": 8}}, "llama.expert_count=8"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, "dimension_count=32"),
        ({"metadata": {"llama.rope.scaling.type": "yarn"}}, "model.gguf: .*yarn"),
        ({"metadata": {"llama.block_count": None}}, "llama.block_count is missing"),
        ({"metadata": {"llama.block_count": "one"}}, "llama.block_count is not of type int"),
        ({"metadata": {"llama.block_count": 2}}, "no tensor named model.layers.1"),
        ({"metadata": {"llama.feed_forward_length": 512}}, r"ffn_gate.weight has shape \(256"),
        ({"metadata": {"split.count": 2}}, "split"),
        ({"metadata": {"general.sampling.top_p": 2.0}}, "general.sampling: top_p"),
        ({"metadata": {"tokenizer.ggml.model": "bert"}}, "tokenizer 'bert'"),
        ({"metadata": {"tokenizer.ggml.tokens": ["a"] * 132}}, "132 tokens"),
        ({"tensors": {"blk.0.extra.weight": ONES}}, "no place for .* blk.0.extra.weight"),
        ({"tensors": {"rope_freqs.weight": ONES}}, "32 positive numbers"),
        ({"tensors": {"output_norm.weight": (np.ones(272, np.uint8), Type.Q8_0)}}, "as Q8_0"),
        ({"tensors": {"token_embd.weight": None}}, "no tensor named token_embd"),
        ({"tensors": {"output_norm.weight": (np.ones(256, np.int32), None)}}, "stored as I32"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, changes, cause):
    path, _ = save_random_gguf(tmp_path, **changes)
    with pytest.raises(ModelError, match=cause):
        callboard.load_model(path, **EXACTLY)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return save_random_gguf(tmp_path_factory.mktemp("gguf"), kind=Type.Q4_0)[0].read_bytes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: b"PK" + data[2:], "not a GGUF file"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "version"),
        (lambda data: data[:300], "truncated inside its header"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "truncated inside"),
        (lambda data: data[:-40], "truncated: .* do not hold output.weight"),
        (lambda data: data.replace(b"attn_k.", b"attn_v."), "attn_v.weight' twice"),
    ],
)
def test_a_damaged_file_names_the_cause(tmp_path, whole, damage, cause):
    (path := tmp_path / "damaged.gguf").write_bytes(damage(whole))
    with pytest.raises(ModelError, match=cause):
        callboard.load_model(path)


def test_any_damage_to_the_header_is_harmless_or_a_model_error(tmp_path, whole):
    chance, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole)
        data[chance.randrange(1200)] = chance.choice([0, 1, 2, 64, 255])
        (path := tmp_path / "damaged.gguf").write_bytes(data)
        try:
            callboard.load_model(path, **EXACTLY)
        except ModelError:
            refused += 1
    assert refused > 100


def test_a_file_on_the_hub_is_fetched_alone(tmp_path, whole, monkeypatch):
    asked = []

    def download(repository, *, allow_patterns, revision, **_):
        asked.append((repository, allow_patterns, revision))
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    (tmp_path / "small").mkdir()
    (tmp_path / "small" / "q4.gguf").write_bytes(whole)
    model = callboard.load_model("owner/repo/small/q4.gguf", revision="v1", **EXACTLY)
    assert asked == [("owner/repo", ["small/q4.gguf"], "v1")]
    assert model.info.path == str(tmp_path / "small" / "q4.gguf")
    with pytest.raises(ModelError, match=r"owner/repo has no file named q5\.gguf"):
        callboard.load_model("owner/repo/q5.gguf")
    with pytest.raises(ModelError, match="is not a file"):
        callboard.load_model("missing.gguf")
