"""A damaged file either loads or raises `ModelError`."""

import json
import shutil

import pytest
import tokenizers
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

import callboard
from callboard.testing.vocabulary import CHAT_TEMPLATE
from callboard_runtime.models import tokenizer_json
from callboard_runtime.models.adapters import CONFIG, WEIGHTS, read_adapter
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.vocabulary import read_text
from callboard_runtime.models.stock import Part
from tests.architectures.kit import save_family
from tests.loading.gguf_files import byte_level_metadata, save_random_gguf, write_gguf
from tests.mutation import corrupt, mutate, rounds
from tests.support import edit_json, user

CONFIG_KEYS = [
    *("rope_scaling", "rope_theta", "partial_rotary_factor", "rope_type", "factor", "text_config"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types", "top_k"),
    *("sliding_window_pattern", "full_attention_interval", "eos_token_id", "chat_template"),
]


def small_tokenizer():
    pieces = [*'ab,"]1Ġ', "ab", '",', '"]', '"],', "1,", ",,", "Ġab"]
    merges = [("a", "b"), ('"', ","), ('"', "]"), ('"]', ","), ("1", ","), (",", ","), ("Ġ", "ab")]
    vocabulary = {piece: id_ for id_, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|start|>", "<|end|>"])
    backend.add_tokens([tokenizers.AddedToken('"merges": [', lstrip=True, normalized=False)])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|start|> $A", special_tokens=[("<|start|>", len(pieces))]
    )
    return backend


def load_and_tokenize(source):
    parts = callboard.load_model(source, backend="reference", device="cpu")._parts
    use_text(parts)


def use_text(side):
    try:
        if side.tokenizer:
            side.tokenizer.decode(side.tokenizer.encode("ab ab?", add_special_tokens=True))
        if side.chat:
            side.chat.encode(side.chat.render(user("ab<|end|>")))
    except callboard.InvalidRequest:
        pass


def assert_loads_or_refuses(count, attempt):
    refusals = []
    for draws in rounds(count):
        try:
            attempt(draws)
        except callboard.ModelError as error:
            refusals.append(str(error))
    assert len(set(refusals)) > 3, "the damage does not reach the reader"


def damage(draws, path, keys=(), load=load_and_tokenize):
    original = path.read_bytes()
    if path.suffix == ".json" and draws.random() < 0.9:
        path.write_text(json.dumps(mutate(draws, json.loads(original), keys)))
    else:
        header = 8 + int.from_bytes(original[:8], "little")  # That is all of a JSON file.
        path.write_bytes(corrupt(draws, original, min(len(original), header)))
    try:
        load(path.parent)
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "qwen3_5_text"])
def test_fuzz_a_config(tmp_path, family):
    save_family(tmp_path, family)
    assert_loads_or_refuses(40, lambda draws: damage(draws, tmp_path / "config.json", CONFIG_KEYS))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    oracle = save_family(folder / "whole", "llama", num_hidden_layers=1)
    oracle.save_pretrained(folder, max_shard_size="100KB")
    shutil.rmtree(folder / "whole")
    small_tokenizer().save(str(folder / "tokenizer.json"))
    named = [{"name": name, "template": CHAT_TEMPLATE} for name in ("default", "tool_use")]
    edit_json(
        folder / "tokenizer_config.json", chat_template=named, eos_token={"content": "<|end|>"}
    )
    edit_json(folder / "generation_config.json", temperature=0.6, top_p=0.9, eos_token_id=[1, 2])
    load_and_tokenize(folder)
    return folder


@pytest.mark.parametrize(
    "name", ["*.index.json", "*00001-of*", "tokenizer.json", "tokenizer_c*", "generation_c*"]
)
def test_fuzz_the_files_beside_it(folder, name):
    (path,) = folder.glob(name)
    assert_loads_or_refuses(50, lambda draws: damage(draws, path, CONFIG_KEYS))


def test_fuzz_a_gguf_header(tmp_path):
    metadata = byte_level_metadata(small_tokenizer(), "qwen2") | {
        "tokenizer.chat_template": "{{ messages[0].content }}<|end|>",
        "tokenizer.ggml.eos_token_id": 15,
        "general.sampling.temp": 0.5,
    }
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
    path, _ = save_random_gguf(tmp_path, kind=Type.Q8_0, metadata=metadata, **sizes)
    original, header = path.read_bytes(), GgufFile(path)._start
    load_and_tokenize(path)

    def attempt(draws):
        path.write_bytes(corrupt(draws, original, header))
        load_and_tokenize(path)

    assert_loads_or_refuses(300, attempt)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_fuzz_a_gguf_vocabulary(tmp_path, kind):
    metadata = byte_level_metadata(small_tokenizer(), "llama3")
    metadata |= {f"tokenizer.ggml.{role}_token_id": 14 for role in ("bos", "eos", "unknown")}
    metadata |= {"tokenizer.ggml.model": kind, "tokenizer.ggml.scores": [-1.0] * 17}
    metadata["tokenizer.chat_template"] = "{{ bos_token + messages[0].content }}"
    values = [0, 1, 3, 5, 99, -1, 0.5, float("nan"), True, "a", " ", "a a", "ab ab", "x" * 2000]

    def attempt(draws):
        damaged = mutate(draws, metadata, values=[*values, [1], ["a"], [0.5] * 17, ["a"] * 17])
        # The writer takes only lists of one type.
        kept = {
            key: value
            for key, value in damaged.items()
            if not isinstance(value, list) or set(map(type, value)) in ({int}, {str}, {float})
        }
        use_text(read_text(GgufFile(write_gguf(tmp_path / "text.gguf", "llama", kept, {}))))

    assert_loads_or_refuses(100, attempt)


@pytest.mark.parametrize(
    ("key", "skipped", "limit"), [(b"list", 8, "items"), (b"text", 4, "header")]
)
def test_a_damaged_count_does_not_read_the_weights_as_a_header(tmp_path, key, skipped, limit):
    path = write_gguf(tmp_path / "large.gguf", "llama", {"list": [1.0], "text": "x"}, {})
    data = path.read_bytes()
    place = data.index(key) + len(key) + skipped
    with path.open("wb") as file:
        file.write(data[:place] + (2**27).to_bytes(8, "little"))
        file.truncate(2**28)
    with pytest.raises(callboard.ModelError, match=f"{limit}.*limit"):
        GgufFile(path)


@pytest.fixture
def read_lora(tmp_path):
    name = "model.layers.0.self_attn.q_proj"
    factors = {"A": torch.ones(2, 4), "B": torch.full((4, 2), 1e20)}
    save_file({f"{name}.lora_{k}.weight": v for k, v in factors.items()}, tmp_path / WEIGHTS)
    patterns = {"rank_pattern": {r"layers\.\d+.*(q|k)_proj": 2}, "alpha_pattern": {"q_proj": 4}}
    edit_json(tmp_path / CONFIG, peft_type="LORA", r=3, lora_alpha=4, use_rslora=True, **patterns)

    def read(folder):
        (pair,) = read_adapter(folder, [Part(name, 4, 4)])
        assert pair.up.isfinite().all()

    read(tmp_path)
    return read


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_fuzz_an_adapter(tmp_path, read_lora, name):
    keys = ["(", "a{99999999999}", "(?i)x", "bias", "task_type", "use_dora"]
    assert_loads_or_refuses(200, lambda draws: damage(draws, tmp_path / name, keys, read_lora))


@pytest.mark.parametrize(
    "pattern", [{"(.*)*x": 1}, {".*" * 20 + "x": 1}, {"(.|.)" * 31 + "x": 1}, {"q_proj": 1e29}]
)
def test_an_adapter_cannot_hang_the_reader_or_overflow(tmp_path, read_lora, pattern):
    edit_json(tmp_path / CONFIG, alpha_pattern=pattern)
    with pytest.raises(callboard.ModelError, match="alpha"):
        read_lora(tmp_path)


@pytest.mark.parametrize("source", ["./" + "x" * 5000, "./\0", "~nobody-at-all/model.gguf"])
def test_a_name_that_no_file_could_have_is_refused(source):
    with pytest.raises(callboard.ModelError, match="is not a"):
        callboard.load_model(source)


@pytest.mark.parametrize("pairs_as_text", [False, True])
@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"sort_keys": True, "separators": ",:"}])
def test_a_tokenizer_read_in_slices_is_the_same(monkeypatch, pairs_as_text, style):
    expected = small_tokenizer().to_str()
    written = json.loads(expected)
    if pairs_as_text:
        written["model"]["merges"] = [" ".join(pair) for pair in written["model"]["merges"]]
    for size in range(1, 120):
        monkeypatch.setattr(tokenizer_json, "_SLICE", size)
        assert tokenizer_json.parse_tokenizer(json.dumps(written, **style)).to_str() == expected
