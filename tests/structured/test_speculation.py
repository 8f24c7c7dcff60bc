"""Speculation changes how tokens fall into ticks, and nothing else."""

import itertools
import random

import pytest

import callboard
from callboard.testing import ScriptedModel, tiny_model
from callboard.testing.vocabulary import CHAT_TEMPLATE
from callboard_runtime.scheduling.drafts import MAX_DRAFTS, ModelDrafter, NgramDrafter
from callboard_runtime.scheduling.jobs import Job
from callboard_runtime.scheduling.plan import Sampling
from tests.structured.kit import (
    LLAMA_TEMPLATE,
    TOOLS,
    FixedDrafter,
    closed,
    fallible_oracle,
    hermes_call,
    llama_call,
    reply_to,
)
from tests.support import assert_clean, bits, deltas_of, gather, read_events, user

pytestmark = pytest.mark.anyio
EOS = 257

CONSTRAINTS = [
    {},
    {},
    {"regex": "(ab|c[0-9]){4,30}"},
    {"json_schema": closed(a={"items": {"enum": [1, 22]}, "type": "array", "maxItems": 9})},
    {"grammar": 'start: "(" start* ")"'},
    {"tools": TOOLS[:2], "tool_choice": "required"},
]
EXTRAS = [
    {"repetition_penalty": 1.3},
    {"presence_penalty": 0.5, "frequency_penalty": 0.2},
    {"window": callboard.SinkWindow(3, 37)},
    {"thinking": True, "reasoning_budget": 9},
    {"stop": ["bab", "cc"]},
    {"stop_token_ids": [50], "min_tokens": 10},
    {"bad_words": ["aab"]},
    {"logprobs": 3},
    {"top_k": 5, "top_p": 0.9},
]


def random_requests(seed, count):
    draws, requests = random.Random(seed), []
    for number in range(count):
        options = {"seed": number, "max_tokens": draws.randint(12, 90), "thinking": False}
        options["temperature"] = draws.choice([0, 0.3, 1])
        # A narrow alphabet makes random weights repeat themselves, as n-gram drafts need.
        options["logit_bias"] = dict.fromkeys(b"abc(", 6)
        for more in (draws.choice(CONSTRAINTS), *draws.sample(EXTRAS, draws.randint(0, 4))):
            options |= more
        requests.append((user("abc" * draws.randint(0, 20) + str(number)), options))
    return requests


async def run_all(model, requests, *, at_once=3, **settings):
    """Stream each request, and check that its deltas add up to its result."""

    async def run(prompt, options):
        async with runtime.stream(prompt, **options) as request:
            deltas = deltas_of(await read_events(request))
            result = await request.result()
        assert "".join(delta.text for delta in deltas) == result.text
        assert "".join(delta.reasoning for delta in deltas) == result.reasoning
        assert [p for delta in deltas for p in delta.logprobs] == result.logprobs
        fragments = [fragment.arguments for delta in deltas for fragment in delta.tool_calls]
        assert "".join(fragments) == "".join(call.arguments for call in result.tool_calls)
        return result

    async with callboard.open_runtime(model, max_running=at_once, **settings) as runtime:
        results = await gather(*(run(*request) for request in requests))
        await assert_clean(runtime)
        return results, runtime.statistics()


def assert_same_with_real_drafting(results, expected):
    assert list(map(bits, results)) == list(map(bits, expected))
    accepted = sum(result.usage.accepted_tokens for result in results)
    assert 20 < accepted < sum(result.usage.draft_tokens for result in results)
    assert not any(result.usage.draft_rounds for result in expected)


def oracle_for(results, seed):
    answers = {tuple(result.prompt_token_ids): result.token_ids for result in results}
    return fallible_oracle(answers, seed, vocab_size=258)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("template", "call"),
    [(CHAT_TEMPLATE, hermes_call), (LLAMA_TEMPLATE, llama_call)],
    ids=["hermes", "llama"],
)
async def test_any_splitting_into_ticks_gives_the_same_reply(template, call, seed, monkeypatch):
    draws = random.Random(seed)
    phrases = ["<think>", "</think>", "</th", "<tool", "\n", " ", "EN", "END", "é🦊", "words", ";"]
    phrases += [call("count", '{"n": 3}'), call("say", '{"s":"</tool_call>"}')]
    scripts, requests = {}, []
    for number in range(30):
        data = "".join(draws.choices(phrases, k=9)).encode()
        cuts = [0, *sorted(draws.sample(range(1, len(data)), len(data) // 2)), len(data)]
        scripts[number] = [data[start:end] for start, end in itertools.pairwise(cuts)]
        options = {"seed": 0, "logprobs": 2, "max_tokens": draws.randint(5, 120)}
        choices = {"tools": TOOLS, "stop": "END", "stop_token_ids": [59], "min_tokens": 5}
        choices |= {"thinking": draws.random() < 0.5, "reasoning_budget": 6, "stream_interval": 4}
        options |= {name: value for name, value in choices.items() if draws.random() < 0.6}
        requests.append((user(f"#{number}#"), options))
    model = ScriptedModel(*scripts.values(), chat_template=template)
    model.script(lambda prompt: scripts[int(prompt.split("#")[1])] if "#" in prompt else "!")

    expected, _ = await run_all(model, requests, speculate=False)
    assert any(result.reasoning for result in expected)
    assert {result.finish_reason for result in expected} == {"stop", "length"}
    for splitting in range(3):
        oracle_for(expected, splitting).install(monkeypatch)
        assert_same_with_real_drafting((await run_all(model, requests))[0], expected)


@pytest.mark.parametrize("anyio_backend", ["trio", "asyncio"])
@pytest.mark.parametrize("drafter", ["ngram", "oracle", "model"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"max_batch_tokens": 7}, {"at_once": 16, "kv_cache_bytes": "tight"}],
    ids=["roomy", "chunked", "tight"],
)
async def test_speculation_on_equals_speculation_off(
    drafter, settings, anyio_backend, monkeypatch, request
):
    model = tiny_model()
    requests = random_requests(request.node.name, count=24)
    # These start small, together, and grow, so a tight cache has to retract some.
    growing = {"max_tokens": 150, "allowed_token_ids": [97, 98], "priority": -100}
    requests += [([i], {"seed": i, **growing}) for i in range(8)]
    expected, _ = await run_all(model, requests, speculate=False)
    if drafter == "oracle":
        oracle_for(expected, seed=0).install(monkeypatch)
    if "kv_cache_bytes" in settings:
        page_bytes = model._network.footprint().page_bytes * (2 if drafter == "model" else 1)
        settings = settings | {"kv_cache_bytes": 32 * page_bytes}
    speculate = tiny_model(seed=1) if drafter == "model" else True
    make_draft_models_free(monkeypatch)
    results, statistics = await run_all(model, requests, speculate=speculate, **settings)
    assert_same_with_real_drafting(results, expected)
    assert statistics.retractions or "kv_cache_bytes" not in settings


def make_draft_models_free(monkeypatch):
    """A draft model as large as its target would otherwise hardly be asked."""
    monkeypatch.setattr("callboard.runtime.ModelDrafter", lambda rows, cost: ModelDrafter(rows, 0))


async def test_the_reference_back_end_verifies_drafts_too(monkeypatch):
    model, requests = tiny_model(backend="reference", dtype="float32"), random_requests(0, count=6)
    expected, _ = await run_all(model, requests, speculate=False)
    oracle_for(expected, seed=0).install(monkeypatch)
    results, _ = await run_all(model, requests)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert all(result.usage.draft_rounds for result in results)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"max_batch_tokens": 6}, {}),
        ({}, {"window": callboard.SinkWindow(4, 24)}),
    ],
    ids=["plain", "chunked", "window"],
)
async def test_a_model_that_drafts_for_itself_is_always_right(settings, options, monkeypatch):
    """A wrong or missing entry in the draft model's cache would show as a rejection."""
    make_draft_models_free(monkeypatch)
    model, prompt = tiny_model(), list(range(70))
    options = {"temperature": 0.05, "max_tokens": 60, "ignore_eos": True, **options}
    async with callboard.open_runtime(model, speculate=model, **settings) as runtime:
        results = [await runtime.generate([*prompt, i], seed=i, **options) for i in range(3)]
    assert results[1].usage.cached_tokens or "window" in options
    for result in results:
        assert result.usage.accepted_tokens == result.usage.draft_tokens > 40


async def test_a_draft_model_needs_the_same_vocabulary():
    with pytest.raises(callboard.InvalidRequest, match=r"speculate.*vocabulary"):
        async with callboard.open_runtime(tiny_model(), speculate=ScriptedModel()):
            pass


@pytest.mark.parametrize(
    ("options", "text", "tokens", "reason"),
    [
        ({}, "abcdef", 7, "stop"),
        ({"stop_token_ids": [ord("d")]}, "abc", 4, "stop"),
        ({"stop": "cd"}, "ab", 4, "stop"),
        ({"regex": "[a-z]{4}"}, "abcd", 4, "stop"),
        ({"max_tokens": 4}, "abcd", 4, "length"),
    ],
)
async def test_a_round_is_cut_exactly_at_the_ending(options, text, tokens, reason, monkeypatch):
    FixedDrafter(lambda sequence, drawn: [*b"abcdef", EOS, *b"abc"][drawn:]).install(monkeypatch)
    result = await reply_to("abcdef", prompt=[1], **options)
    assert (result.text, result.finish_reason) == (text, reason)
    assert len(result.token_ids) == len(result.logprobs) == result.usage.output_tokens == tokens
    assert (result.usage.draft_rounds, result.usage.accepted_tokens) == (1, tokens - 1)


async def test_choices_and_logits_processors_do_not_draft():
    options = {"allowed_token_ids": [97], "max_tokens": 40}
    async with callboard.open_runtime(tiny_model()) as runtime:
        assert (await runtime.generate("a", **options)).usage.draft_rounds
        for more in ({"n": 2}, {"logits_processor": lambda ids, logits: logits}):
            assert not (await runtime.generate("a", **options, **more)).usage.draft_rounds


def sequence_of(tokens):
    job = Job(list(tokens), max_tokens=99)
    job.add_choice(Sampling())
    return job.sequences[0]


def quoting(matched):
    return sequence_of([*range(1000, 1100), 5, *range(1000, 1000 + matched)])


def test_ngram_drafts_go_on_from_the_earlier_copy():
    drafter, sequence = NgramDrafter(free_rows=24), quoting(30)
    assert drafter.propose(sequence, 3, batch=1) == [1030, 1031, 1032]
    sequence.pending = 1
    assert drafter.propose(sequence, 3, batch=1) == [1031, 1032, 1033]
    assert drafter.propose(sequence_of([7, 8] * 9), 5, batch=1) == [7, 8, 7, 8, 7]
    assert drafter.propose(sequence_of(range(50)), 5, batch=1) == []


def test_ngram_drafts_shrink_with_the_match_and_as_the_batch_grows():
    def length(matched, batch):
        return len(NgramDrafter(free_rows=24).propose(quoting(matched), MAX_DRAFTS, batch))

    assert length(30, 1) > length(3, 1) > length(3, 32) == 0
    assert length(30, 1) > length(30, 16) > length(30, 256) == 0


@pytest.mark.parametrize("drafter", [NgramDrafter(24), ModelDrafter(24, relative_cost=0.1)])
def test_drafts_back_off_after_rejections_and_come_back(drafter):
    sequence = quoting(4)

    def length_after(rounds, acceptance):
        for _ in range(rounds):
            if drafted := len(drafter.propose(sequence, MAX_DRAFTS, batch=1)):
                drafter.observe(sequence, drafted, drafted * acceptance)
        return len(drafter.propose(sequence, MAX_DRAFTS, batch=1))

    at_first = length_after(0, 0)
    assert length_after(30, 0) <= 1 < at_first < length_after(100, 1)
