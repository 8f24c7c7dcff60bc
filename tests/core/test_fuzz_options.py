"""Any value for any option gives an answer or a refusal, and never upsets the engine."""

import math
from collections import Counter
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

import callboard
from tests.mutation import rounds
from tests.samples import CONVERSATION, FUNCTION, OPTIONS, odd_request
from tests.support import assert_clean

pytestmark = pytest.mark.anyio

ODD_PYTHON = [
    *[math.nan, math.inf, -math.inf, 10**5000, Fraction(1, 3), Decimal(1), 1j, b"a", bytearray(1)],
    *[np.int64(2), np.float32(0.5), np.bool_(True), np.array(1), np.arange(3), np.ones((2, 2))],
    *[(), (1, "a"), {1, 2}, range(3), range(10**6), int, object, object(), len, ...],
    *[{1: np.ones(2)}, {1: -math.inf}, {(1,): 1}, {"name": 1}, [10**5000], {"a": {1}}],
]
SAMPLES = [
    {"prompt": prompt, "max_tokens": 3, **options}
    for prompt in ("hi", [1, 2, 3], CONVERSATION[:1])
    for options in [
        *(each for each in OPTIONS if not {"window", "logit_bias"} & each.keys()),
        {"allowed_token_ids": [49, 50], "bad_words": ["2"], "logit_bias": {49: 1}},
        {"window": callboard.SinkWindow(1, 20), "logprobs": 2, "prompt_logprobs_from": 0},
    ]
] + [
    {"prompt": CONVERSATION, "tools": [FUNCTION], "tool_choice": {"name": "f"}, "max_tokens": 3},
    {"prompt": CONVERSATION, "thinking": True, "reasoning_budget": 1, "max_tokens": 3},
] * 3


@pytest.fixture
def anyio_backend():
    return "trio"


async def test_fuzz_options(tiny_runtime):
    outcomes = Counter()
    for draws in rounds(600):
        options = odd_request(draws, SAMPLES)
        prompt = options.pop("prompt", "hi")
        if options and draws.random() < 0.4:
            options[draws.choice([*options])] = draws.choice(ODD_PYTHON)
        if (limit := options.get("max_tokens")) is None or (type(limit) is int and limit > 3):
            options["max_tokens"] = 3
        try:
            await tiny_runtime.generate(prompt, **options)
            outcomes["answered"] += 1
        except callboard.InvalidRequest:
            outcomes["refused"] += 1
        except callboard.Aborted as error:
            if (
                not isinstance(error.__cause__, callboard.InvalidRequest)
                and "timeout" not in options
            ):
                raise
    assert min(outcomes["answered"], outcomes["refused"]) > outcomes.total() / 10
    assert not tiny_runtime.statistics().restarts
    await assert_clean(tiny_runtime)
