"""Each family, on each back end, against transformers."""

import pytest
import torch
import transformers

import callboard
from callboard import SinkWindow, open_runtime
from tests.support import SMOL, edit_json, gather, oracle_logprobs, save_random_checkpoint, user

pytestmark = pytest.mark.anyio

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "shard_size": "60KB"}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.5}}),
    "wide heads": ("llama", {"head_dim": 80, "num_key_value_heads": 10}),
    "mistral": ("mistral", {"sliding_window": 21, "hidden_size": 33}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"num_key_value_heads": 1, "intermediate_size": 900}),
}


@pytest.fixture
def anyio_backend():
    return "trio"


def random_ids(count, seed=0):
    return torch.randint(211, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def oracle_scores(oracle, ids):
    return oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]].tolist()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_family_matches_in_float32(tmp_path, name, backend):
    family, config = FAMILIES[name]
    oracle = save_random_checkpoint(tmp_path, family, **config)
    prompts = [random_ids(length, seed=length) for length in (1, 17, 300)]
    options = {"max_tokens": 12, "temperature": 0, "prompt_logprobs_from": 0, "logprobs": 3}
    async with open_runtime(
        tmp_path, device="cpu", backend=backend, max_batch_tokens=77
    ) as runtime:
        results = await gather(*(runtime.generate(prompt, **options) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        ids = prompt + result.token_ids
        expected = oracle_logprobs(oracle, ids)[:-1]
        assert result.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()
        scores = result.prompt_logprobs[1:] + result.logprobs
        assert scores == pytest.approx(oracle_scores(oracle, ids), abs=2e-4)
        tops = result.prompt_top_logprobs[1:] + result.choices[0].top_logprobs
        best = expected.topk(3).values.flatten().tolist()
        assert [x for top in tops for x in top.values()] == pytest.approx(best, abs=2e-4)


async def test_the_older_spelling_of_rope_settings_reads_alike(tmp_path):
    oracle, ids = save_random_checkpoint(tmp_path, rope_parameters=LLAMA3), random_ids(90)
    scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=500)
    async with open_runtime(tmp_path, device="cpu") as runtime:
        result = await runtime.generate(ids, max_tokens=0, prompt_logprobs_from=0)
    assert result.prompt_logprobs[1:] == pytest.approx(oracle_scores(oracle, ids), abs=2e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("window", [SinkWindow(4, 20), SinkWindow(19, 45), SinkWindow(0, 33)])
@pytest.mark.parametrize("sliding_window", [None, 30])
async def test_a_window_sees_the_sinks_directly_before_it(
    tmp_path, backend, window, sliding_window
):
    # With one layer, that is exactly a fresh run over the tokens that are kept.
    oracle = save_random_checkpoint(
        tmp_path,
        "mistral",
        num_hidden_layers=1,
        max_position_embeddings=64,
        sliding_window=sliding_window,
    )
    ids = random_ids(330)
    async with open_runtime(
        tmp_path, device="cpu", backend=backend, max_batch_tokens=50
    ) as runtime:
        result = await runtime.generate(ids, window=window, max_tokens=0, prompt_logprobs_from=0)
    for length in range(1, len(ids), 7):
        expected = oracle_logprobs(oracle, [ids[p] for p in window.kept(length)])[-1, ids[length]]
        assert result.prompt_logprobs[length] == pytest.approx(expected.item(), abs=2e-4)


async def test_scoring_starts_anywhere_and_uses_the_cache_only_before_that(tmp_path):
    oracle, ids = save_random_checkpoint(tmp_path), random_ids(50)
    expected = oracle_scores(oracle, ids)
    async with open_runtime(tmp_path, device="cpu", max_batch_tokens=11) as runtime:
        await runtime.generate(ids, max_tokens=2)
        for first, cached in (0, 0), (0, 0), (20, 16), (48, 48), (49, 48), (-1, 48):
            async with runtime.stream(ids, max_tokens=0, prompt_logprobs_from=first) as request:
                delta, finished = [event async for event in request]
                result = await request.result()
            assert (result.prompt_logprobs[0], result.usage.cached_tokens) == (None, cached)
            assert result.prompt_logprobs[1:] == pytest.approx(expected[first % 50 :], abs=2e-4)
            assert delta.prompt_logprobs == result.prompt_logprobs
            assert (result.token_ids, finished) == ([], callboard.Finished(0, "length"))


async def test_penalties_and_bans_match_transformers(tmp_path):
    oracle, prompt = save_random_checkpoint(tmp_path), random_ids(30)
    async with open_runtime(tmp_path, device="cpu") as runtime:
        plain = await runtime.generate(prompt, max_tokens=25, temperature=0)
        stop = plain.token_ids[0]
        ours = await runtime.generate(
            prompt,
            max_tokens=25,
            temperature=0,
            repetition_penalty=1.7,
            min_tokens=9,
            stop_token_ids=[stop],
        )
    theirs = oracle.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=25,
        repetition_penalty=1.7,
        min_new_tokens=9,
        eos_token_id=stop,
        pad_token_id=211,
    )
    assert ours.token_ids == theirs[0, 30:].tolist()


@pytest.mark.parametrize("name", [SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct"])
async def test_bfloat16_is_no_further_from_float32_than_transformers_is(name):
    async with open_runtime(name, device="cpu") as runtime:
        assert runtime.model.info.dtype == "bfloat16"
        question = user("Tell me how rivers shape the land.")
        result = await runtime.generate(
            question, max_tokens=160, ignore_eos=True, seed=1, prompt_logprobs_from=0
        )
    ids = result.prompt_token_ids + result.token_ids

    def scores(dtype):
        oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return torch.tensor(oracle_scores(oracle, ids))

    exact = scores(torch.float32)
    ours = (torch.tensor(result.prompt_logprobs[1:] + result.logprobs) - exact).abs().mean()
    theirs = (scores(torch.bfloat16) - exact).abs().mean()
    print(f"{name}: mean logprob error {ours:.4f}, and {theirs:.4f} in transformers' bfloat16")
    assert ours <= theirs
