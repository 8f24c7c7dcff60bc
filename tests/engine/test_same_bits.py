"""Same seed, same bits: nothing around a request changes its tokens or logprobs."""

import random
from collections import Counter

import anyio
import pytest
import torch

import callboard
from callboard import Finished, SinkWindow, open_runtime
from callboard_runtime.backends.cpu.kernels.isa import ISA
from callboard_runtime.backends.cpu.runner import CpuRunner
from tests.support import assert_clean, bits, gather, save_random_checkpoint, text_of

pytestmark = pytest.mark.anyio


async def test_a_real_model_gives_the_same_bits_in_any_setting(smol):
    rng = random.Random(0)
    prompt = [rng.randrange(100, 40_000) for _ in range(280)]
    options = {"max_tokens": 24, "ignore_eos": True, "seed": 3, "top_p": 0.9, "logprobs": 2}
    async with open_runtime(smol, speculate=False, threads=1) as runtime:
        alone = bits(await runtime.generate(prompt, **options))
        hit = await runtime.generate(prompt, **options)
        assert (bits(hit), hit.usage.cached_tokens) == (alone, 272)

    page_bytes = 16 * 30 * 3 * 64 * 2 * 2
    settings = {"threads": 5, "max_batch_tokens": 37, "kv_cache_bytes": 40 * page_bytes}
    async with open_runtime(smol, prefix_cache=False, **settings) as runtime:

        async def paused_and_retracted():
            async with runtime.stream(prompt, **options) as request:
                await anext(request)
                request.pause()
                await runtime.generate(prompt + prompt[:100], max_tokens=1)
                request.resume()
                return await request.result()

        crowd = [runtime.generate(prompt[i:][:9], max_tokens=40, ignore_eos=True) for i in range(7)]
        result, *_ = await gather(paused_and_retracted(), *crowd)
        assert runtime.statistics().retractions
        assert bits(result) == alone


async def test_rows_that_read_a_long_prefix_together_give_their_solo_bits(tiny_model):
    rng = random.Random(0)
    prefix = [rng.randrange(256) for _ in range(800)]
    prompts = [
        [*prefix[:length], index] for index, length in enumerate([800, 505, 790, 600, 250, 770, 9])
    ]
    options = {"max_tokens": 30, "ignore_eos": True, "seed": 1, "n": 3}
    async with open_runtime(tiny_model) as runtime:
        together = await gather(*(runtime.generate(prompt, **options) for prompt in prompts))
        for prompt, result in zip(prompts, together, strict=True):
            for index, choice in enumerate(result.choices):
                solo = await runtime.generate(prompt, **options | {"n": 1, "seed": 1 + index})
                assert (choice.token_ids, choice.logprobs) == (solo.token_ids, solo.logprobs)


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_packed_weights_lose_nothing_however_a_product_is_cut(tmp_path, monkeypatch):
    sizes = {"hidden_size": 320, "intermediate_size": 1310, "head_dim": 32}
    oracle, rng = save_random_checkpoint(tmp_path, **sizes), random.Random(0)
    with torch.no_grad():
        for weights in (each.view(-1) for each in oracle.parameters() if each.ndim == 2):
            places = [0, -1, *rng.sample(range(len(weights)), len(weights) // 200)]
            weights[places] = torch.tensor(rng.choices([0, -1e-5, 2, -3.5, 1e-30], k=len(places)))
    oracle.save_pretrained(tmp_path)
    prompt = [rng.randrange(200) for _ in range(330)]

    async def scores(model, **settings):
        async with open_runtime(model, **settings) as runtime:
            result = await runtime.generate(prompt, max_tokens=0, prompt_logprobs_from=0)
            return result.prompt_logprobs

    packed = callboard.load_model(tmp_path, device="cpu", dtype="bfloat16")
    monkeypatch.setattr("callboard_runtime.backends.cpu.packer._has_few_outliers", lambda _: False)
    plain = callboard.load_model(tmp_path, device="cpu", dtype="bfloat16")
    assert (packed.info.weight_bytes < 0.8 * plain.info.weight_bytes) == ISA.packs_12_bits
    expected = await scores(plain, threads=1)
    for rows, threads in (1, 2), (7, 1), (18, 3), (19, 2), (95, 5), (200, 2), (330, 3), (330, 4):
        assert await scores(packed, max_batch_tokens=rows, threads=threads) == expected


async def test_a_window_that_starts_to_slide_inside_a_page_gives_one_threads_bits(tiny_model):
    options = {"max_tokens": 0, "prompt_logprobs_from": 0, "window": SinkWindow(2, 7)}
    prompts = [[first, *range(14)] for first in range(100)]
    scores = []
    for threads in 1, 2:
        async with open_runtime(tiny_model, threads=threads) as runtime:
            scores.append([(await runtime.generate(p, **options)).prompt_logprobs for p in prompts])
    assert scores[0] == scores[1]


def sharpen(token_ids, logits):
    return logits * (1 + len(token_ids) % 3)


def random_request(rng, prefix):
    prompt = prefix[: rng.choice([0, 20, 70])] + [
        rng.randrange(256) for _ in range(rng.randint(2, 30))
    ]
    every_option = {
        "temperature": rng.choice([0, 0.5, 2]),
        "top_k": 5,
        "top_p": 0.8,
        "min_p": 0.1,
        "n": 3,
        "min_tokens": 5,
        "repetition_penalty": 1.3,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.2,
        "logit_bias": {257: 3.0, 65: 2.0},
        "allowed_token_ids": [*b"abc", 257],
        "bad_words": ["ab", "c"],
        "logits_processor": sharpen,
        "stop": ["aa", "b"][rng.randint(0, 1) :],
        "stop_token_ids": [rng.randrange(97)],
        "ignore_eos": True,
        "logprobs": 3,
        "prompt_logprobs_from": rng.randrange(2),
        "window": SinkWindow(3, rng.choice([20, 50])),
        "cache_salt": "salt",
        "truncate_prompt_tokens": 40,
        "stream_interval": 4,
        "priority": rng.randint(-2, 2),
        "timeout": 600,
        "label": "job",
    }
    options = {name: value for name, value in every_option.items() if rng.random() < 0.25}
    return prompt, {"max_tokens": rng.choice([5, 30, 60]), "seed": rng.randrange(99), **options}


async def run_with_mishaps(runtime, rng, prompt, options):
    events = []
    async with runtime.stream(prompt, **options) as request:
        async for event in request:
            events.append(event)
            roll = rng.random()
            if roll < 0.015:
                request.abort()
            elif roll < 0.08:
                request.pause()
                await anyio.sleep(0.002)
                request.resume()
            elif roll < 0.09:
                await runtime.pause()
                runtime.resume()
            elif roll < 0.12:
                await anyio.sleep(0.005)
        return events, await request.result()


@pytest.mark.parametrize("seed", range(4))
async def test_every_option_survives_cancels_pauses_retraction_and_failed_ticks(
    tiny_model, monkeypatch, seed
):
    rng = random.Random(seed)
    prefix = [rng.randrange(256) for _ in range(70)]
    requests = [random_request(rng, prefix) for _ in range(40)]
    async with open_runtime(tiny_model, speculate=False, prefix_cache=False) as runtime:
        solos = [await runtime.generate(prompt, **options) for prompt, options in requests]

    ticks, collect = Counter(), CpuRunner.collect

    def unreliable(runner):
        ticks[runner] += 1
        if ticks[runner] == 60:
            raise OSError("injected")
        return collect(runner)

    async def pause_alone(mode="keep"):
        async with one_pauser:
            await pause(mode)

    monkeypatch.setattr(CpuRunner, "collect", unreliable)
    page_bytes = 16 * 2 * 2 * 12 * 2 * 2
    async with open_runtime(
        tiny_model,
        kv_cache_bytes=24 * page_bytes,
        host_cache_bytes=[0, 12][seed % 2] * page_bytes,
        max_batch_tokens=[5, 23, 64, 400][seed],
        max_backlog=6,
        threads=1 + seed,
    ) as runtime:
        pause, one_pauser, runtime.pause = runtime.pause, anyio.Lock(), pause_alone
        runs = await gather(
            *(
                run_with_mishaps(runtime, random.Random(rng.random()), *request)
                for request in requests
            )
        )
        assert runtime.statistics().restarts
        assert runtime.statistics().retractions
        await assert_clean(runtime)

    for (events, result), solo in zip(runs, solos, strict=True):
        ended = sorted(event.index for event in events if isinstance(event, Finished))
        assert ended == list(range(len(solo.choices)))
        for choice, whole in zip(result.choices, solo.choices, strict=True):
            assert text_of(events, choice.index) == choice.text
            assert choice.logprobs == whole.logprobs[: len(choice.logprobs)]
            assert whole.text.startswith(choice.text)
        if all(choice.finish_reason != "abort" for choice in result.choices):
            assert bits(result) == bits(solo)


@pytest.mark.parametrize(
    ("backend", "dtype"), [("cpu", "bfloat16"), ("cpu", "float32"), ("reference", "float32")]
)
async def test_non_finite_numbers_stay_in_their_own_request(tmp_path, backend, dtype):
    oracle = save_random_checkpoint(tmp_path)
    with torch.no_grad():
        oracle.model.embed_tokens.weight[9] = torch.nan
    oracle.save_pretrained(tmp_path)
    model = callboard.load_model(tmp_path, device="cpu", backend=backend, dtype=dtype)
    good, options = [1, 2, 3], {"max_tokens": 20, "temperature": 0, "logit_bias": {9: -1e6}}
    async with open_runtime(model, max_batch_tokens=20) as runtime:
        alone = await runtime.generate(good, **options)
        bad = [5] * 3 + [9] + [5] * 60
        error, beside = await gather(runtime.generate(bad), runtime.generate(good, **options))
        assert (error.code, error.partial.token_ids) == (523, [])
        assert runtime.statistics().pages_cached == 1  # The good request's.
        # These get the pages that the bad request left full of NaN.
        after = await gather(*(runtime.generate(good, **options) for _ in range(3)))
        assert [result.token_ids for result in (beside, *after)] == [alone.token_ids] * 4
