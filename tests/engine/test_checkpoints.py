"""A checkpoint that is missing, damaged or unsupported is a `ModelError` that names the cause."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from callboard import InvalidRequest, ModelError, load_model, open_runtime
from tests.support import edit_json, save_random_checkpoint, user


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pristine")
    save_random_checkpoint(folder)
    return folder


@pytest.fixture
def folder(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "no_such_family"}, "no_such_family"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "original_max_position_embeddings"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"layer_types": ["chunked_attention"] * 3}, "layer_types"),
        ({"layer_types": 3}, "layer_types"),
        ({"hidden_size": None}, "hidden_size"),
        ({"vocab_size": "many"}, "vocab_size"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"intermediate_size": 100}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 4}, "no tensor named model.layers.3"),
        ({"num_hidden_layers": 2}, "model.layers.2"),
        ({"num_hidden_layers": 2**30}, "num_hidden_layers"),
        ({"head_dim": 2**30}, "head_dim"),
        ({"eos_token_id": "end"}, "eos_token_id"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        load_model(folder, device="cpu")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", None),
        ("config.json", lambda content: content[:-9]),
        ("config.json", lambda content: b"[]"),
        ("generation_config.json", lambda content: b'{"temperature": -1}'),
        ("model.safetensors", None),
        ("model.safetensors", lambda content: content[:-100]),
        ("model.safetensors", lambda content: b"version https://git-lfs.github.com/spec/v1"),
        ("tokenizer.json", lambda content: b"{}"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage):
    path = folder / name
    if damage:
        path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=name):
        load_model(folder, device="cpu")


def test_shards_must_exist_and_stay_in_their_folder(tmp_path):
    save_random_checkpoint(tmp_path, shard_size="60KB")
    shard = min(tmp_path.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        load_model(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"x": "../other.safetensors"})
    with pytest.raises(ModelError, match="same folder"):
        load_model(tmp_path)


def test_integer_weights_are_refused(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(torch.int8)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=r"model\.norm\.weight.*I8"):
        load_model(folder)


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        ("./no/such/folder", {}, "no/such/folder"),
        ("nobody/no-such-model", {"local_files_only": True}, "no-such-model"),
        (None, {"device": "abacus"}, "abacus"),
        (None, {"device": "cpu", "dtype": "int3"}, "int3"),
        (None, {"backend": "quantum"}, "quantum"),
    ],
)
def test_a_bad_source_or_setting_is_named(pristine, source, settings, cause):
    with pytest.raises(ModelError, match=cause):
        load_model(source or pristine, **settings)


def test_a_config_saved_by_a_windows_editor_reads_alike(folder):
    config = folder / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2).replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        config.write_bytes(text.encode(encoding))
        assert load_model(folder, device="cpu").info.vocab_size == 211


@pytest.mark.anyio
async def test_a_model_without_a_tokenizer_works_on_token_ids(pristine):
    async with open_runtime(pristine, device="cpu") as runtime:
        result = await runtime.generate([1, 2], max_tokens=3)
        assert (len(result.token_ids), result.text) == (3, "")
        for prompt, options in ("text", {}), (user("hi"), {}), ([1], {"stop": "x"}):
            with pytest.raises(InvalidRequest, match=r"tokenizer|chat template"):
                await runtime.generate(prompt, **options)
