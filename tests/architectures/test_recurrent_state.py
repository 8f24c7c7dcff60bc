"""A hybrid model's state follows everything that can happen to a request, bit for bit."""

import math
import random
from collections import Counter

import anyio
import pytest

import callboard
from callboard.testing.vocabulary import BASE_SIZE, CHAT_TEMPLATE, TURN_END, ByteTokenizer
from callboard_runtime.models.random_tensors import RandomTensors
from callboard_runtime.parts import assemble
from callboard_runtime.text.chat import ChatTemplate
from tests.architectures.kit import assert_matches, save_family, tokens
from tests.support import assert_clean, bits, gather

pytestmark = pytest.mark.anyio

ALONE = {"prefix_cache": False, "speculate": False, "threads": 1}


def load_chatty(folder, family, seed=0):
    save_family(folder, family, vocab_size=BASE_SIZE, seed=seed)
    model, tokenizer = callboard.load_model(folder, device="cpu"), ByteTokenizer()
    chat = ChatTemplate(CHAT_TEMPLATE, None, tokenizer, {})
    parts = assemble(model.info, tokenizer, chat, frozenset({TURN_END}), {})
    return callboard.Model(parts, model._network)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return load_chatty(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def state_bytes(model):
    return model._network.footprint().recurrent_bytes


def random_request(rng, prefixes):
    prompt = rng.choice(prefixes)[: rng.choice([0, 20, 33, 64])] + tokens(
        rng.randint(1, 9), rng.random()
    )
    options = {"max_tokens": rng.choice([1, 10, 70]), "seed": rng.randrange(99), "ignore_eos": True}
    return prompt, options | rng.choice(
        [
            {"n": 2},
            {"temperature": 0, "allowed_token_ids": [5, 6, 7]},  # It repeats, and so it drafts.
            {"temperature": 0.3, "allowed_token_ids": [5, 6]},
            {"prompt_logprobs_from": len(prompt) // 2},
            {"priority": 5},
        ]
    )


async def meddle(runtime, rng):
    """Between ticks, retract running requests and now and then restart the engine."""
    roster = runtime._batch.scheduler.roster
    for _ in range(12):
        await anyio.sleep(0.001)
        await runtime.pause()
        if rng.random() < 0.1:
            await runtime.reset()
        elif roster.running:
            roster.retract(rng.choice(roster.running))
            runtime._batch._fan_out()
        runtime.resume()


async def test_a_crowd_gets_the_bits_of_its_solo_runs(tmp_path):
    save_family(tmp_path, "qwen3_5_text", linear_value_head_dim=20)
    hybrid, seen = callboard.load_model(tmp_path, device="cpu"), Counter()
    async with callboard.open_runtime(hybrid, **ALONE) as alone:
        for seed in range(10):
            rng = random.Random(seed)
            prefixes = [tokens(64, rng.random()) for _ in range(2)]
            requests = [random_request(rng, prefixes) for _ in range(10)]
            expected = [bits(await alone.generate(p, **options)) for p, options in requests]
            settings = {
                # The smallest leaves few pages beside five states, and so retracts.
                "kv_cache_bytes": state_bytes(hybrid) * [10, 13, 60][seed % 3],
                "host_cache_bytes": state_bytes(hybrid) * [0, 30][seed % 2],
                "max_batch_tokens": rng.choice([3, 16, 37, 400]),
            }
            async with callboard.open_runtime(hybrid, **settings) as runtime:
                results = await gather(
                    *(runtime.generate(p, **o) for p, o in requests), meddle(runtime, rng)
                )
                assert [bits(result) for result in results[:10]] == expected, seed
                for usage in (result.usage for result in results[:10]):
                    seen["cached"] += usage.cached_tokens
                    seen["accepted"] += usage.accepted_tokens
                    seen["rejected"] += usage.draft_tokens - usage.accepted_tokens
                seen[f"retractions {seed % 2}"] += runtime.statistics().retractions
                await assert_clean(runtime)
    assert min(seen.values()) > 0, seen


@pytest.mark.parametrize("host_states", [0, 4])
async def test_a_paused_request_gives_up_the_only_slot_and_goes_on(hybrid, host_states):
    options = {"max_tokens": 230, "seed": 3, "ignore_eos": True}
    settings = {
        "kv_cache_bytes": 3 * state_bytes(hybrid),
        "host_cache_bytes": host_states * state_bytes(hybrid),
    }
    async with callboard.open_runtime(hybrid, **settings, **ALONE) as runtime:
        expected = await runtime.generate(tokens(30), **options)
        async with runtime.stream(tokens(30), **options) as request:
            await anext(aiter(request))
            request.pause()
            await runtime.generate(tokens(9), max_tokens=4)
            counts = runtime.statistics()
            assert (counts.retractions, counts.host_pages_held > 0) == (1, host_states > 0)
            request.resume()
            assert bits(await request.result()) == bits(expected)


async def test_a_reset_in_the_middle_changes_nothing(hybrid):
    options = {"max_tokens": 200, "seed": 3, "ignore_eos": True, "n": 2}
    async with callboard.open_runtime(hybrid) as runtime:
        expected = await runtime.generate(tokens(30), **options)
        async with runtime.stream(tokens(30), **options) as request:
            await anext(aiter(request))
            await runtime.reset()
            assert runtime.statistics().tokens_generated < 800
            assert bits(await request.result()) == bits(expected)


async def test_a_shared_prefix_is_computed_twice_at_most(hybrid):
    async with callboard.open_runtime(hybrid) as runtime:
        prompts = [tokens(160) + tokens(40, seed) for seed in range(8)]
        results = await gather(*(runtime.generate(prompt, max_tokens=1) for prompt in prompts))
        assert sorted(result.usage.cached_tokens for result in results) == [0, 0, *[160] * 6]
        assert (await runtime.generate(prompts[0], max_tokens=1)).usage.cached_tokens == 192


@pytest.mark.parametrize("main_is_hybrid", [False, True])
@pytest.mark.parametrize("draft_family", ["qwen3_5_text", "llama"])
async def test_draft_models_of_either_kind(hybrid, tmp_path, main_is_hybrid, draft_family):
    main = hybrid if main_is_hybrid else load_chatty(tmp_path / "main", "llama")
    draft = load_chatty(tmp_path / "draft", draft_family)
    options = {"max_tokens": 60, "seed": 2, "ignore_eos": True, "allowed_token_ids": [5, 6, 7]}
    async with callboard.open_runtime(main, **ALONE) as runtime:
        expected = await runtime.generate(tokens(20), **options)
    async with callboard.open_runtime(main, speculate=draft) as runtime:
        runtime._batch.scheduler._drafter._relative_cost = 0  # Or so large a model never drafts.
        result = await runtime.generate(tokens(20), **options)
    assert bits(result) == bits(expected)
    is_twin = draft.info.architecture == main.info.architecture
    assert result.usage.draft_tokens > 10
    assert (result.usage.accepted_tokens == result.usage.draft_tokens) == is_twin


async def test_a_session_reuses_its_state_and_rolls_back(hybrid):
    options = {"max_tokens": 12, "allowed_token_ids": list(b"abcdef")}
    async with (
        callboard.open_runtime(hybrid, prefix_cache=False) as runtime,
        callboard.open_runtime(hybrid, **ALONE) as alone,
    ):

        async def check(session, **more):
            result = await session.send("go on", **options | more)
            assert bits(result) == bits(
                await alone.generate(session.messages[:-1], **result.options)
            )
            return result.usage

        session = runtime.session(system="Say letters.", seed=1)
        first = await check(session)
        with anyio.CancelScope() as scope:
            async with session.stream("never mind", **options | {"max_tokens": 500}) as turn:
                await anext(aiter(turn))
                scope.cancel()
                await turn.result()
        twin = session.fork(seed=2)
        second = await check(session, stop=["a", "b", "c"])
        assert second.cached_tokens == first.prompt_tokens + 11
        assert (await check(twin)).cached_tokens == second.cached_tokens
        # The stop string is not in the history, so the state at the reply's end is of no use.
        assert (await check(session)).cached_tokens == second.prompt_tokens - 8
        session.close()
        twin.close()
        assert not runtime._batch.scheduler.cache.slots.references
        await assert_clean(runtime)


async def test_a_non_finite_state_reaches_nobody_else(hybrid):
    table = RandomTensors(0).read("table", BASE_SIZE, 70)
    table[222] = math.nan
    options = {"max_tokens": 9, "seed": 1, "logit_bias": {222: -math.inf}}
    async with callboard.open_runtime(hybrid, max_batch_tokens=20) as runtime:
        await runtime.update_weights({"model.embed_tokens.weight": table})
        expected = await runtime.generate(tokens(5), **options)
        bad = [*tokens(20), 222, *tokens(40)]
        error, beside = await gather(runtime.generate(bad), runtime.generate(tokens(5), **options))
        assert error.code == 523
        assert not runtime._batch.scheduler.cache.slots.evictable
        # These get the slots that the bad request left full of NaN.
        after = await gather(*(runtime.generate(tokens(5), **options) for _ in range(4)))
        assert [bits(result) for result in (beside, *after)] == [bits(expected)] * 5


async def test_the_reference_saves_and_restores_states_too(tmp_path):
    oracle = save_family(tmp_path, "qwen3_5_text")
    async with callboard.open_runtime(tmp_path, backend="reference", device="cpu") as runtime:
        options = {"temperature": 0, "allowed_token_ids": [5, 6], "max_tokens": 40}
        first = await assert_matches(runtime, oracle, tokens(45), **options)
        again = await runtime.generate(tokens(45), n=2, **options)
    assert first.usage.draft_tokens > 0
    assert again.usage.cached_tokens == 32
    assert again.choices[1].logprobs == pytest.approx(first.logprobs, abs=2e-4)


async def test_what_a_state_rules_out_is_refused_by_name(hybrid):
    with pytest.raises(callboard.InvalidRequest, match="recurrent state"):
        async with callboard.open_runtime(hybrid, kv_cache_bytes=state_bytes(hybrid)):
            pass
    async with callboard.open_runtime(hybrid, kv_cache_bytes=4 * state_bytes(hybrid)) as runtime:
        with pytest.raises(callboard.InvalidRequest, match="window"):
            await runtime.generate([1], window=callboard.SinkWindow(4, 64), max_tokens=1)
        with pytest.raises(callboard.InvalidRequest, match="n=3"):
            await runtime.generate([1], n=3, max_tokens=1)
        await assert_clean(runtime)
