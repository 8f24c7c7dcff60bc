"""Architectures that callboard leaves to transformers' modules."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import transformers

import callboard
from callboard import InvalidRequest, ModelError
from tests.loading.scoring import oracle_scores
from tests.support import assert_clean, edit_json, gather, save_random_checkpoint

pytestmark = pytest.mark.anyio
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "head_dim": 8, "num_hidden_layers": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
FAMILIES = {
    "gpt2": (True, {"scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": (True, {}),
    "phi3": (True, {"pad_token_id": 0, "sliding_window": 9}),
    "gemma2": (True, {"sliding_window": 9, "attn_logit_softcapping": 0.5}),
    "gpt_oss": (True, {"sliding_window": 9, **EXPERTS}),
    "mixtral": (True, EXPERTS),
    "bloom": (False, {}),
    "mamba": (False, {}),
    "lfm2": (False, {"layer_types": ["conv", "full_attention"]}),
}


@pytest.fixture
def anyio_backend():
    return "trio"


def save(folder, family, **config):
    oracle = save_random_checkpoint(folder, family, **SIZES | config)
    oracle.set_attn_implementation("eager")
    return oracle


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_busy_runtime_matches_transformers(tmp_path, family):
    paged, config = FAMILIES[family]
    oracle = save(tmp_path, family, **config)
    model = callboard.load_model(tmp_path, device="cpu")
    info = model.info
    assert (info.backend, info.architecture, info.paged) == ("transformers", family, paged)
    shared = list(range(3, 40))
    prompts = [[*shared, 50], [9, 8, 7], [*shared, 60, 61], shared[:20]]
    few_pages = 7 * model._network.footprint().page_bytes
    async with callboard.open_runtime(model, max_batch_tokens=24, kv_cache_bytes=few_pages) as rt:
        options = {"max_tokens": 12, "n": 2, "seed": 1, "logprobs": 0}
        results = await gather(*(rt.generate(prompt, **options) for prompt in prompts))
        scored = await rt.generate(shared, max_tokens=0, prompt_logprobs_from=0)
        await assert_clean(rt)
    assert scored.prompt_logprobs[1:] == pytest.approx(oracle_scores(oracle, shared), abs=2e-4)
    assert any(result.usage.cached_tokens for result in results)
    for prompt, result in zip(prompts, results, strict=True):
        for choice in result.choices:
            expected = oracle_scores(oracle, prompt + list(choice.token_ids))[-12:]
            assert choice.logprobs == pytest.approx(expected, abs=2e-4)


async def test_distilgpt2_matches_transformers_in_one_pass_a_tick(capfd):
    name, prompts = "distilbert/distilgpt2", ["The capital of France", "One, two, three,"]
    async with callboard.open_runtime(name, device="cpu", speculate=False) as runtime:
        assert not capfd.readouterr().err
        options = {"max_tokens": 8, "temperature": 0}
        results = await gather(*(runtime.generate(prompt, **options) for prompt in prompts))
        assert runtime.statistics().forward_passes < 12
        with pytest.raises(InvalidRequest, match="window"):
            await runtime.generate("A", window=callboard.SinkWindow(4, 64), max_tokens=1)
        for change in runtime.load_adapter, runtime.update_weights:
            with pytest.raises(callboard.CallboardError, match="transformers"):
                await change(name)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name)
    for result in results:
        prompt = torch.tensor([result.prompt_token_ids])
        expected = oracle.generate(prompt, max_new_tokens=8, do_sample=False)[0, -8:]
        assert list(result.token_ids) == expected.tolist()


def test_a_family_of_ours_goes_there_only_when_asked(tmp_path):
    save(tmp_path, "llama", hidden_act="relu")
    with pytest.raises(ModelError, match="hidden_act"):
        callboard.load_model(tmp_path)
    info = callboard.load_model(tmp_path, backend="transformers", dtype="bfloat16").info
    assert (info.backend, info.dtype, info.paged) == ("transformers", "bfloat16", True)


def test_what_it_cannot_honour_is_refused(tmp_path):
    save(tmp_path, "gpt2")
    for settings in ({"quantize": "int8"}, {"max_weight_bytes": 999}, {"max_state_bytes": 999}):
        with pytest.raises(ModelError, match=next(iter(settings))):
            callboard.load_model(tmp_path, **settings)
    tensors = safetensors.torch.load_file(path := tmp_path / "model.safetensors")
    del tensors["transformer.ln_f.bias"]
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, path)
    with pytest.raises(ModelError, match=r"no tensor named transformer\.ln_f\.bias"):
        callboard.load_model(tmp_path)


def test_an_encoder_is_refused(tmp_path):
    save(tmp_path, "bert")
    with pytest.raises(ModelError, match="not causal"):
        callboard.load_model(tmp_path)


def test_a_checkpoint_s_own_code_is_never_run(tmp_path):
    save(tmp_path, "gpt2")
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / "config.json", auto_map={"AutoConfig": "own.Config"}, model_type="own")
    with pytest.raises(ModelError, match="transformers cannot read"):
        callboard.load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_without_the_extra_it_says_what_to_install(tmp_path):
    save(tmp_path, "gpt2")
    script = "import sys, callboard; sys.modules['transformers'] = None; callboard.load_model('.')"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert b"`transformers` extra" in done.stderr
