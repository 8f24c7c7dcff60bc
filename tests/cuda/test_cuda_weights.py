"""Adapters, updates and the newer families under the actors, against PEFT and transformers."""

import pytest
from cuda_harness import DEVICE, EXACT, TOLERANCE

import callboard
from tests.architectures.kit import assert_matches, save_family, tokens
from tests.support import bits, gather, oracle_logprobs
from tests.weights.kit import save_adapter

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["trio"])]

PLACEMENT = {"backend": "cuda", "device": str(DEVICE), "dtype": EXACT, "max_batch_tokens": 32}
SMALL = {"hidden_size": 40, "num_attention_heads": 2, "num_key_value_heads": 1}
CLOSE = {"tolerance": 4 * TOLERANCE[EXACT], "max_tokens": 2}
HYBRID = SMALL | {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
}


async def test_adapters_in_one_batch_and_over_new_weights(tmp_path):
    sizes = SMALL | {"num_hidden_layers": 1, "intermediate_size": 260}
    save_family(tmp_path, "llama", seed=1, **sizes)
    plain = save_family(tmp_path / "new", "llama", **sizes)
    wide = save_adapter(tmp_path / "wide", plain, r=18, scale=0.5)
    narrow = save_adapter(tmp_path / "narrow", plain, r=1, target_modules=["v_proj", "up_proj"])
    async with callboard.open_runtime(tmp_path, **PLACEMENT) as runtime:
        a, b = [await runtime.load_adapter(tmp_path / name) for name in ("wide", "narrow")]
        for step in range(2):
            await runtime.update_weights(dict(list(plain.state_dict().items())[step::2]))
        results = await gather(
            assert_matches(runtime, wide, tokens(19), adapter=a, adapter_scale=0.5, **CLOSE),
            assert_matches(runtime, plain, tokens(3), **CLOSE),
            assert_matches(runtime, narrow, tokens(4), adapter=b, **CLOSE),
        )
        assert [result.weight_version for result in results] == [2, 2, 2]


@pytest.mark.parametrize("quantize", [None, "int8"])
async def test_an_adapter_changes_no_bit_of_its_neighbour(tmp_path, quantize):
    plain = save_family(tmp_path, "llama", num_hidden_layers=1, **SMALL)
    oracle = save_adapter(tmp_path / "lora", plain)
    settings = PLACEMENT | {"dtype": "float16", "deterministic": True, "quantize": quantize}
    async with callboard.open_runtime(tmp_path, **settings) as runtime:
        adapter, options = (
            await runtime.load_adapter(tmp_path / "lora"),
            {"max_tokens": 2, "seed": 1},
        )
        alone = await runtime.generate(tokens(3), **options)
        beside, adapted = await gather(
            runtime.generate(tokens(3), **options),
            assert_matches(
                runtime, oracle, tokens(4), adapter=adapter, tolerance=0.1, max_tokens=2
            ),
        )
    assert bits(beside) == bits(alone)
    assert len(adapted.token_ids) == 2


async def test_gemma(tmp_path):
    oracle = save_family(tmp_path, "gemma3_text", **SMALL)
    async with callboard.open_runtime(tmp_path, **PLACEMENT) as runtime:
        await assert_matches(runtime, oracle, tokens(14), **CLOSE)


async def test_a_state_follows_chunks_drafts_checkpoints_choices_and_the_host(tmp_path):
    oracle = save_family(tmp_path, "qwen3_5_text", **HYBRID)
    prompt, options = [5, 6] * 13, {"temperature": 0, "allowed_token_ids": [5, 6]}
    settings = PLACEMENT | {"max_batch_tokens": 20, "max_running": 2, "host_cache_bytes": 2**20}
    async with callboard.open_runtime(tmp_path, **settings) as runtime:
        drafted = await assert_matches(
            runtime, oracle, prompt, **options, **CLOSE | {"max_tokens": 7}
        )
        assert drafted.usage.draft_tokens
        async with runtime.stream(prompt[:18], n=2, max_tokens=4, seed=1) as request:
            await anext(aiter(request))
            await runtime.pause()
            runtime._batch.scheduler.roster.retract(request._actor.job)
            assert runtime.statistics().host_pages_held
            runtime.resume()
            result = await request.result()
    assert result.usage.cached_tokens == 16
    for choice in result.choices:
        logprobs = oracle_logprobs(oracle, prompt[:18] + choice.token_ids)[17:-1]
        expected = logprobs[range(4), choice.token_ids].tolist()
        assert choice.logprobs == pytest.approx(expected, abs=CLOSE["tolerance"])
