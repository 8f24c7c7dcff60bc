"""LoRA adapters: against PEFT, beside each other, and through their lives."""

import gc
import shutil
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import callboard
from callboard.testing import ScriptedModel, tiny_model
from tests.architectures.kit import assert_matches, save_family, tokens
from tests.support import assert_clean, bits, edit_json, gather, oracle_logprobs
from tests.weights.kit import save_adapter

pytestmark = pytest.mark.anyio
on_trio = pytest.mark.parametrize("anyio_backend", ["trio"])

WEIGHTS = "adapter_model.safetensors"
LONG = {"max_tokens": 300, "seed": 1}


def edit_tensors(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


@on_trio
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("family", "scale", "config"),
    [
        ("llama", 1.0, {"r": 1}),
        ("qwen2", 0.5, {"r": 33, "use_rslora": True}),
        ("qwen3", 2.0, {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 30}}),
        ("llama", 1.0, {"target_modules": ["k_proj", "down_proj"], "layers_to_transform": [2]}),
        ("gemma3_text", 1.0, {}),
        ("qwen3_5_text", 1.0, {}),
    ],
)
async def test_logprobs_match_peft(tmp_path, backend, family, scale, config):
    plain = save_family(tmp_path, family)
    oracle = save_adapter(tmp_path / "lora", plain, scale=scale, **config)
    settings = {"backend": backend, "device": "cpu", "max_batch_tokens": 19}
    async with callboard.open_runtime(tmp_path, **settings) as runtime:
        adapter = await runtime.load_adapter(tmp_path / "lora")
        await assert_matches(runtime, oracle, tokens(30), adapter=adapter, adapter_scale=scale)
        await assert_matches(runtime, plain, tokens(30))
    assert (oracle_logprobs(oracle, tokens(30)) - oracle_logprobs(plain, tokens(30))).std() > 0.01


@on_trio
@pytest.mark.parametrize("precision", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}])
async def test_a_mixed_batch_gets_the_bits_of_solo_runs(base, tmp_path, precision):
    oracle = save_adapter(tmp_path, base.oracle, seed=1)
    async with callboard.open_runtime(base.folder, device="cpu", **precision) as runtime:
        a, b = await runtime.load_adapter(base.a), await runtime.load_adapter(base.b)
        assert (a.rank, b.rank) == (5, 20)
        await assert_matches(runtime, oracle, tokens(20), adapter=a, tolerance=0.3)
        kinds = [{}, {"adapter": a}, {"adapter": b, "n": 2}, {"adapter": a, "adapter_scale": 0.5}]
        requests = [
            (tokens(3 + i), {"max_tokens": 20, "seed": i, "prompt_logprobs_from": 1} | kinds[i % 4])
            for i in range(40)
        ]
        alone = [bits(await runtime.generate(prompt, **options)) for prompt, options in requests]
        together = await gather(*(runtime.generate(p, **options) for p, options in requests))
        assert [bits(result) for result in together] == alone


async def test_pages_are_shared_only_within_one_loaded_adapter_and_scale(base, tmp_path):
    shutil.copytree(base.a, named := tmp_path / "named")

    async def run_all(runtime):
        a, b = await runtime.load_adapter(base.a), await runtime.load_adapter(base.b)
        first = await runtime.load_adapter(shutil.copytree(base.b, named, dirs_exist_ok=True))
        await runtime.generate(tokens(64), max_tokens=1, adapter=first)
        await runtime.unload_adapter(first)
        save_adapter(named, base.oracle, seed=3)
        renamed = await runtime.load_adapter(named)
        kinds = [(None, None), (a, None), (b, None), (a, 0.5), (renamed, None), (a, 1), (b, 0)]
        return [
            await runtime.generate(tokens(64), max_tokens=8, seed=1, adapter=x, adapter_scale=scale)
            for x, scale in kinds
        ]

    async with callboard.open_runtime(base.model) as runtime:
        warm = await run_all(runtime)
    async with callboard.open_runtime(base.model, prefix_cache=False) as runtime:
        assert list(map(bits, warm)) == list(map(bits, await run_all(runtime)))
    assert [result.usage.cached_tokens for result in warm] == [0, 0, 0, 0, 0, 48, 48]
    assert len({tuple(result.logprobs) for result in warm}) == 5
    assert warm[1].options["adapter_scale"] == 1


async def test_a_live_request_keeps_its_adapter_through_unloading_and_a_restart(base):
    async with callboard.open_runtime(base.model) as runtime:
        adapter = await runtime.load_adapter(base.a)
        memory = weakref.ref(runtime._batch.weights.lora(adapter, 1).weights)
        expected = await runtime.generate(tokens(20), adapter=adapter, **LONG)
        await runtime.reset()
        async with runtime.stream(tokens(20), adapter=adapter, **LONG) as request:
            await anext(aiter(request))
            await runtime.pause()
            await runtime.unload_adapter(adapter)
            await runtime.unload_adapter(adapter)
            with pytest.raises(callboard.InvalidRequest, match=r"adapter: .* is unloaded"):
                await runtime.generate([1], adapter=adapter)
            gc.collect()
            await runtime.reset()
            assert runtime.statistics().tokens_generated < 600
            runtime.resume()
            assert bits(await request.result()) == bits(expected)
        del request
        await assert_clean(runtime)
        gc.collect()
        assert memory() is None


@on_trio
async def test_a_draft_model_leaves_the_adapter_to_the_main_one(base, tmp_path):
    save_family(tmp_path, "llama", num_hidden_layers=1, hidden_size=10, intermediate_size=8)
    results = []
    for speculate in (False, callboard.load_model(tmp_path, device="cpu")):
        async with callboard.open_runtime(base.model, speculate=speculate) as runtime:
            adapter = await runtime.load_adapter(base.a)
            results.append(await runtime.generate(tokens(9), adapter=adapter, **LONG))
    assert bits(results[0]) == bits(results[1])
    assert results[1].usage.draft_tokens


async def test_a_prepared_turn_seals_its_adapter(tmp_path):
    model = tiny_model()
    pair = {"lora_A.weight": torch.ones(1, 48), "lora_B.weight": torch.randn(48, 1)}
    save_file(
        {f"model.layers.0.self_attn.q_proj.{k}": v for k, v in pair.items()}, tmp_path / WEIGHTS
    )
    edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=1)
    async with callboard.open_runtime(model, prefix_cache=False) as runtime:
        adapter, session = await runtime.load_adapter(tmp_path), runtime.session(seed=1)
        turn = await session.prepare("hi", adapter=adapter, adapter_scale=0.5, max_tokens=3)
        with pytest.raises(callboard.InvalidRequest, match="adapter_scale was sealed"):
            await session.send(turn, adapter_scale=1.5)
        assert (await session.send(turn)).options["adapter_scale"] == 0.5
        same = await session.send("so", adapter=adapter, adapter_scale=0.5, max_tokens=3)
        other = await session.send("and", adapter=adapter, max_tokens=3)
        assert (same.usage.cached_tokens > 0, other.usage.cached_tokens) == (True, 0)


@on_trio
async def test_an_adapter_of_a_wrapped_model_with_vision_tensors(base, tmp_path):
    oracle = save_adapter(tmp_path, base.oracle)
    vision = {"base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight": torch.ones(2, 2)}
    edit_tensors(
        tmp_path,
        lambda old: vision | {k.replace(".layers", ".language_model.layers"): old[k] for k in old},
    )
    async with callboard.open_runtime(base.model) as runtime:
        adapter = await runtime.load_adapter(tmp_path)
        await assert_matches(runtime, oracle, tokens(9), adapter=adapter)


@on_trio
@pytest.mark.parametrize(
    ("config", "change", "named"),
    [
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"use_dora": True}, None, "use_dora"),
        ({"bias": "all"}, None, "bias"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"a_future_variant": {"on": 1}}, None, "a_future_variant"),
        ({"r": 4}, None, r"lora_A has shape \(5, "),
        ({"r": 0}, None, "r must be"),
        ({"lora_alpha": "8"}, None, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, None, "alpha_pattern"),
        ({}, lambda old: {}, "matches no tensor"),
        ({}, lambda old: {"decoder." + k: v for k, v in old.items()}, "matches no projection"),
        ({}, lambda old: {k: v for k, v in old.items() if "lora_A" in k}, "has no .*lora_B"),
        ({}, lambda old: {k: v / 0 for k, v in old.items()}, "finite"),
        ({}, lambda old: old | {"lm_head.lora_A.weight": torch.ones(5, 70)}, "lm_head"),
        ({}, lambda old: old | {"model.norm.weight": torch.ones(70)}, "model.norm.weight"),
    ],
)
async def test_an_adapter_that_cannot_be_honoured_is_refused(base, tmp_path, config, change, named):
    shutil.copytree(base.a, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **config)
    if change:
        edit_tensors(tmp_path, change)
    async with callboard.open_runtime(base.model) as runtime:
        with pytest.raises(callboard.ModelError, match=named):
            await runtime.load_adapter(tmp_path)


async def test_bad_sources_and_options_are_refused(base, tmp_path):
    shutil.copytree(base.a, tmp_path, dirs_exist_ok=True)
    (tmp_path / WEIGHTS).write_bytes((base.a / WEIGHTS).read_bytes()[:-9])
    async with (
        callboard.open_runtime(base.model) as runtime,
        callboard.open_runtime(ScriptedModel()) as scripted,
    ):
        for source, named in [(tmp_path, "damaged"), (base.folder, "adapter_config"), (7, "int")]:
            with pytest.raises(callboard.ModelError, match=named):
                await runtime.load_adapter(source)
        adapter = await runtime.load_adapter(base.a)
        for scale in (-0.1, 2.1, float("nan"), True):
            with pytest.raises(callboard.InvalidRequest, match="adapter_scale must"):
                await runtime.generate([1], adapter=adapter, adapter_scale=scale)
        with pytest.raises(callboard.InvalidRequest, match="adapter_scale needs"):
            await runtime.generate([1], adapter_scale=1)
        with pytest.raises(callboard.InvalidRequest, match="adapter must"):
            await runtime.generate([1], adapter=str(base.a))
        with pytest.raises(callboard.InvalidRequest, match="another runtime"):
            await scripted.generate([1], adapter=adapter)
        with pytest.raises(callboard.InvalidRequest, match="load_adapter is not supported"):
            await scripted.load_adapter(base.a)
        await assert_clean(runtime)
    with pytest.raises(callboard.RuntimeClosed):
        await runtime.load_adapter(base.a)
