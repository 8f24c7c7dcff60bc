"""`callboard.testing` under pytest-trio, as its users have it."""

import pytest
import trio

import callboard
from callboard.testing import ScriptedModel
from tests.support import user

pytestmark = pytest.mark.trio


async def test_ticks_take_time_on_a_mock_clock(autojump_clock):
    async with callboard.open_runtime(
        ScriptedModel("abcd", tick_seconds=10), max_running=1
    ) as runtime:
        async with runtime.stream("first"), runtime.stream("second") as second:
            timings = (await second.result()).timings
        assert (timings.queue, timings.prefill, timings.decode) == (50, 20, 40)
        assert (timings.first_token, timings.total) == (70, 110)
        with pytest.raises(callboard.Aborted) as caught:
            await runtime.generate("x", timeout=35)
        assert (caught.value.partial.text, trio.current_time()) == ("ab", 145)


async def test_replies_go_in_turn_and_may_depend_on_the_prompt(scripted_model, scripted_runtime):
    scripted_model.script(["two", " tokens"], str.upper)
    results = [await scripted_runtime.generate(prompt) for prompt in ("a", "echo", "c")]
    assert [result.text for result in results] == ["two tokens", "ECHO", "two tokens"]
    assert results[0].usage.output_tokens == 3
    assert scripted_model.prompts == ["a", "echo", "c"]


async def test_the_tiny_model_is_real_and_repeatable(tiny_runtime):
    options = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
    texts = [(await tiny_runtime.generate(user(q), **options)).logprobs for q in "aab"]
    assert texts[0] == texts[1] != texts[2]
