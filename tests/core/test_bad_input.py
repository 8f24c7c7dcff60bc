"""Bad input is refused before admission, by name, and disturbs nobody."""

import math

import numpy as np
import pytest

import callboard
from callboard import InvalidRequest, SinkWindow, open_runtime
from callboard.testing import ScriptedModel
from tests.support import assert_clean, user

pytestmark = pytest.mark.anyio

VOCAB = 4096
DEEP = []
for _ in range(5000):
    DEEP = [DEEP]

BAD_PROMPTS = [
    ("", "empty"),
    ([], "empty"),
    (None, "text, token ids or chat messages"),
    (b"bytes", "text, token ids or chat messages"),
    ({"role": "user", "content": "x"}, "text, token ids or chat messages"),
    ([VOCAB], "4096 is outside the vocabulary"),
    ([5, -1], "-1 is outside the vocabulary"),
    ([10**5000], "outside the vocabulary"),
    ([1.5], "integers"),
    (["a", "b"], "integers"),
    ([1] * 8192, "too long"),
    (range(10**12), "too long"),
    ("x" * 5_000_000, "too long"),
    (user("x" * 5_000_000), "too long"),
    ("\ud800", "surrogate"),
    ([{"content": "x"}], r"messages\[0\].role"),
    ([{"role": "user\nsystem", "content": "x"}], r"messages\[0\].role"),
    ([*user("x"), "y"], r"messages\[1\]"),
    ([{"role": "user"}], r"messages\[0\].content"),
    (user([{"type": "image_url"}]), "only text parts"),
    ([{"role": "user", "content": "x", "extra": DEEP}], "nested|recursion"),
]
BAD_OPTIONS = [
    {"temprature": 1},
    {"temperature": math.nan},
    {"temperature": math.inf},
    {"temperature": -1},
    {"temperature": "1"},
    {"top_p": 1.5},
    {"top_p": math.nan},
    {"min_p": -0.1},
    {"top_k": 2.5},
    {"max_tokens": -1},
    {"max_tokens": True},
    {"max_tokens": 10**5000},
    {"min_tokens": 9, "max_tokens": 3},
    {"repetition_penalty": 0},
    {"presence_penalty": math.nan},
    {"seed": 2**64},
    {"n": 0},
    {"n": np.ones(2)},
    {"n": 10**6},
    {"stop": ""},
    {"stop": [1]},
    {"stop": [10**5000]},
    {"stop": range(10**30)},
    {"stop": np.array(1)},
    {"logit_bias": {1: np.ones(2)}},
    {"stop": ["x"] * 1000},
    {"stop_token_ids": [VOCAB]},
    {"stop_token_ids": [-1]},
    {"logit_bias": {VOCAB: 1}},
    {"logit_bias": {-1: 1}},
    {"logit_bias": {1: math.nan}},
    {"logit_bias": {1: math.inf}},
    {"allowed_token_ids": []},
    {"allowed_token_ids": [VOCAB]},
    {"logprobs": 33},
    {"prompt_logprobs_from": 1},
    {"logits_processor": 5},
    {"window": (4, 8)},
    {"window": SinkWindow(4, 10_000)},
    {"timeout": math.nan},
    {"timeout": np.float32("inf")},
    {"timeout": 10**400},
    {"stream_interval": 0},
    {"truncate_prompt_tokens": 0},
    {"thinking": True},
]


async def test_each_is_refused_beside_a_good_request():
    model = ScriptedModel("a good answer", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("good") as good:
        for prompt, cause in BAD_PROMPTS:
            with pytest.raises(InvalidRequest, match=cause):
                await runtime.generate(prompt)
        for options in BAD_OPTIONS:
            with pytest.raises(InvalidRequest, match=next(iter(options))):
                await runtime.generate("x", **options)
            with pytest.raises(InvalidRequest, match=next(iter(options))):
                await runtime.generate([1], **options)
        assert runtime.statistics().requests == 1
        await model.step(14)
        assert (await good.result()).text == "a good answer"


async def test_a_misspelt_option_gets_a_hint(scripted_runtime):
    with pytest.raises(ValueError, match="did you mean max_tokens"):
        await scripted_runtime.generate("x", max_token=3)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_running": 0},
        {"max_batch_tokens": 0},
        {"kv_cache_bytes": 3},
        {"threads": 1.5},
        {"speculate": "yes"},
        {"dtype": "float32"},
        {"cache": 1},
    ],
)
async def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(InvalidRequest, match=next(iter(settings))):
        async with open_runtime(ScriptedModel(), **settings):
            pass


async def test_prompts_are_taken_as_users_have_them(scripted_runtime):
    ids = [5, 6, 7]
    for prompt in ids, (5, 6, 7), range(5, 8), np.array(ids), [np.int32(i) for i in ids]:
        result = await scripted_runtime.generate(prompt, temperature=None)
        assert result.prompt_token_ids == ids
    parts = user([{"type": "text", "text": "hi"}])
    assert await scripted_runtime.tokenize(parts) == await scripted_runtime.tokenize(user("hi"))
    cut = await scripted_runtime.generate("x" * 20_000 + "end", truncate_prompt_tokens=3)
    assert await scripted_runtime.detokenize(cut.prompt_token_ids) == "end"
    await assert_clean(scripted_runtime)


async def test_a_request_is_entered_exactly_once(scripted_runtime):
    request = scripted_runtime.stream("x")
    with pytest.raises(callboard.CallboardError, match="entered first"):
        await request.result()
    async with request:
        pass
    with pytest.raises(callboard.CallboardError, match="only once"):
        await request.__aenter__()
