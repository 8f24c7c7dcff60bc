"""Gemma 3 and Qwen3.5 against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import callboard
from tests.architectures.kit import SETTINGS, assert_matches, save_family, tokens
from tests.support import edit_json, oracle_logprobs

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3_text", {}),
        ("gemma3_text", {"attention_bias": True, "tie_word_embeddings": False}),
        ("qwen3_5_text", {}),
        (
            "qwen3_5_text",
            {
                "attention_bias": True,
                "tie_word_embeddings": True,
                "linear_conv_kernel_dim": 3,
                "linear_num_value_heads": 2,
                "linear_value_head_dim": 16,
                "partial_rotary_factor": 0.5,
                "layer_types": ["linear_attention", "linear_attention", "full_attention"],
            },
        ),
    ],
)
async def test_logprobs_match_transformers(tmp_path, backend, family, changes):
    oracle = save_family(tmp_path, family, **changes)
    settings = {"backend": backend, "device": "cpu", "max_batch_tokens": 29}
    async with callboard.open_runtime(tmp_path, **settings) as runtime:
        await assert_matches(runtime, oracle, tokens(75))


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}])
async def test_lower_precisions_stay_close(tmp_path, family, precision):
    oracle, ids = save_family(tmp_path, family), tokens(100)
    async with callboard.open_runtime(tmp_path, device="cpu", **precision) as runtime:
        result = await runtime.generate(ids, max_tokens=0, prompt_logprobs_from=0)
    expected = oracle_logprobs(oracle, ids)[range(99), ids[1:]]
    error = (torch.tensor(result.prompt_logprobs[1:]) - expected).abs().mean()
    assert 0 < error < expected.std() / 9


@pytest.mark.parametrize(
    ("family", "prefix", "foreign"),
    [
        ("gemma3_text", "language_model.model.", "vision_tower.encoder.layers.0.mlp.fc1.weight"),
        ("gemma3_text", "model.language_model.", "model.multi_modal_projector.weight"),
        ("qwen3_5_text", "model.language_model.", "model.visual.pos_embed.weight"),
        ("qwen3_5_text", "model.language_model.", "mtp.layers.0.input_layernorm.weight"),
    ],
)
async def test_the_text_model_of_a_multimodal_checkpoint(tmp_path, family, prefix, foreign):
    oracle = save_family(tmp_path, family, eos_token_id=205)
    path = tmp_path / "model.safetensors"
    renamed = {name.replace("model.", prefix, 1): each for name, each in load_file(path).items()}
    save_file(renamed | {foreign: torch.zeros(3)}, path)
    (tmp_path / "generation_config.json").unlink()
    wrapper = transformers.AutoConfig.for_model(
        family.removesuffix("_text"), text_config=oracle.config.to_dict()
    )
    wrapper.architectures = [type(wrapper).__name__.replace("Config", "ForConditionalGeneration")]
    wrapper.tie_word_embeddings = oracle.config.tie_word_embeddings
    wrapper.save_pretrained(tmp_path)
    async with callboard.open_runtime(tmp_path, device="cpu") as runtime:
        info = runtime.model.info
        assert (info.architecture, info.backend, info.eos_token_ids) == (family, "cpu", {205})
        await assert_matches(runtime, oracle, tokens(20))


async def test_gemma_with_the_keys_that_it_was_published_with(tmp_path):
    oracle = save_family(tmp_path, "gemma3_text")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {
        "sliding_window_pattern": 2,
        "rope_theta": 5000,
        "rope_local_base_freq": 300,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    async with callboard.open_runtime(tmp_path, device="cpu") as runtime:
        await assert_matches(runtime, oracle, tokens(40))


async def test_gemma_in_a_sink_window_agrees_across_back_ends(tmp_path):
    save_family(tmp_path, "gemma3_text")
    scores = []
    for backend, window in [("reference", (3, 20)), ("cpu", (3, 20)), ("cpu", (3, 99))]:
        async with callboard.open_runtime(tmp_path, device="cpu", backend=backend) as runtime:
            options = {"window": callboard.SinkWindow(*window), "prompt_logprobs_from": 0}
            result = await runtime.generate(tokens(70), max_tokens=0, **options)
            scores.append(result.prompt_logprobs[1:])
    assert scores[1] == pytest.approx(scores[0], abs=2e-4)
    assert scores[2] != pytest.approx(scores[0], abs=1e-2)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma3_text", "final_logit_softcapping", 30.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "hidden_activation", "relu"),
        ("gemma3_text", "rope_parameters", {"full_attention": {"rope_type": "yarn"}}),
        ("qwen3_5_text", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5_text", "layer_types", ["sliding_attention"] * 3),
        ("qwen3_5_text", "linear_num_key_heads", 3),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, family, key, value):
    save_family(tmp_path, family)
    edit_json(tmp_path / "config.json", **{key: value})
    with pytest.raises(callboard.ModelError, match=key):
        callboard.load_model(tmp_path, device="cpu", backend="cpu")
