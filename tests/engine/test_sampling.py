import math
from collections import Counter

import pytest
import torch
import transformers

import callboard
from callboard import open_runtime
from callboard.testing import tiny_model as build_tiny_model
from tests.support import assert_clean, gather

pytestmark = pytest.mark.anyio

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 2.5, "top_k": 7},
    {"temperature": 0.7, "top_p": 0.8},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 40, "top_p": 0.5, "min_p": 0.05},
    {"temperature": 1.0, "top_p": 0.0},
]


@pytest.fixture
def anyio_backend():
    return "trio"


def fixed(logits):
    return lambda token_ids, model_logits: logits


def transformers_distribution(logits, temperature, top_k=258, top_p=1.0, min_p=0.0):
    scores = logits[None] / temperature
    for warper in (
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(-1)


@pytest.mark.parametrize("options", FILTERS)
async def test_draws_follow_the_distribution_that_transformers_gives(tiny_runtime, options):
    logits, draws = torch.randn(258, generator=torch.Generator().manual_seed(0)) * 2, 3000
    result = await tiny_runtime.generate(
        [1],
        n=30,
        max_tokens=100,
        ignore_eos=True,
        seed=5,
        logits_processor=fixed(logits),
        **options,
    )
    counts = Counter(token for choice in result.choices for token in choice.token_ids)
    for token, chance in enumerate(transformers_distribution(logits, **options).tolist()):
        slack = 4.5 * math.sqrt(draws * chance * (1 - chance)) + 2 * (chance > 0)
        assert abs(counts[token] - draws * chance) <= slack


async def test_the_tuned_sampler_draws_what_the_reference_does(tiny_runtime):
    def tied_logits(token_ids, logits):
        generator = torch.Generator().manual_seed(len(token_ids))
        return (torch.randn(258, generator=generator) * 8).round() / 4

    async with open_runtime(build_tiny_model(backend="reference")) as reference:
        for options in [*FILTERS, {"temperature": 0}, {"temperature": 1e-4}, {"top_k": 1}]:
            options = {"max_tokens": 40, "ignore_eos": True, "seed": -7, **options}
            options |= {"logit_bias": {3: 2.0, 4: -math.inf}, "frequency_penalty": 0.25}
            ours, theirs = await gather(
                *(
                    r.generate([1], logits_processor=tied_logits, **options)
                    for r in (tiny_runtime, reference)
                )
            )
            assert ours.token_ids == theirs.token_ids


async def test_a_seed_is_drawn_reported_and_offset_for_each_choice(tiny_runtime):
    options = {"max_tokens": 20, "ignore_eos": True}
    first, second = [await tiny_runtime.generate("x", n=3, **options) for _ in range(2)]
    assert first.token_ids != second.token_ids
    assert (await tiny_runtime.generate("x", **first.options)).choices == first.choices
    third = await tiny_runtime.generate("x", seed=first.seed + 2, **options)
    assert (third.token_ids, third.logprobs) == (
        first.choices[2].token_ids,
        first.choices[2].logprobs,
    )


async def test_choices_share_one_prefill(tiny_runtime):
    await tiny_runtime.generate([7] * 100, n=8, max_tokens=5, ignore_eos=True)
    assert tiny_runtime.statistics().tokens_computed == 99 + 8 * 5


async def test_presence_frequency_and_bias_follow_their_formula(tiny_runtime):
    logits = torch.linspace(0, 30, 258)
    result = await tiny_runtime.generate(
        [257, 256],
        max_tokens=60,
        temperature=0,
        ignore_eos=True,
        logits_processor=fixed(logits),
        presence_penalty=0.4,
        frequency_penalty=0.17,
        logit_bias={10: 28.5},
    )
    counts = torch.zeros(258)
    for token in result.token_ids:
        scores = logits - 0.4 * (counts > 0) - 0.17 * counts + 28.5 * (torch.arange(258) == 10)
        assert token == scores.argmax()
        counts[token] += 1
    assert counts[10] > 0


async def test_logprobs_are_taken_before_temperature_and_masks(tiny_runtime):
    plain = await tiny_runtime.generate("x", max_tokens=1, logprobs=5, temperature=0)
    top = plain.choices[0].top_logprobs[0]
    fourth = list(top)[3]
    forced = await tiny_runtime.generate(
        "x", max_tokens=1, logprobs=5, temperature=0.3, top_k=1, allowed_token_ids=[fourth]
    )
    assert (forced.token_ids, forced.logprobs) == ([fourth], [top[fourth]])
    assert forced.choices[0].top_logprobs == [top]


async def test_bad_words_never_appear(tiny_runtime):
    options = {"max_tokens": 300, "temperature": 50, "allowed_token_ids": [*b"abc"], "seed": 1}
    free = (await tiny_runtime.generate("x", **options)).text
    bound = (await tiny_runtime.generate("x", bad_words=["ab", "cca"], **options)).text
    assert ("ab" in free, "cca" in free) == (True, True)
    assert ("ab" in bound, "cca" in bound, "ba" in bound, "cc" in bound) == (
        False,
        False,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("processor", "code", "cause"),
    [
        (lambda ids, logits: logits if len(ids) < 4 else 1 / 0, 522, ZeroDivisionError),
        (lambda ids, logits: logits[:5], 522, TypeError),
        (lambda ids, logits: logits * math.nan, 523, type(None)),
        (lambda ids, logits: logits - math.inf, 523, type(None)),
    ],
)
async def test_a_faulty_processor_ends_only_its_own_request(tiny_runtime, processor, code, cause):
    options = {"max_tokens": 30, "ignore_eos": True, "seed": 2}
    alone = await tiny_runtime.generate([2], **options)
    error, beside = await gather(
        tiny_runtime.generate([1], logits_processor=processor, **options),
        tiny_runtime.generate([2], **options),
    )
    assert (type(error), error.code, type(error.__cause__)) == (callboard.Aborted, code, cause)
    assert beside.choices == alone.choices
    assert tiny_runtime.statistics().restarts == 0
    await assert_clean(tiny_runtime)
