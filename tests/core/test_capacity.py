import anyio
import pytest

import callboard
from callboard import Paused, Resumed, open_runtime
from callboard.testing import ScriptedModel
from tests.support import assert_clean, gather, read_events, text_of

pytestmark = pytest.mark.anyio

SCRIPT = "abcdefghij" * 30


async def test_what_can_never_fit_is_refused_and_what_outgrows_the_cache_gets_524():
    async with open_runtime(ScriptedModel(SCRIPT), kv_cache_bytes=8 * 16) as runtime:
        for prompt, options in [
            ([1] * 200, {}),
            ([1] * 100, {"max_tokens": 100, "ignore_eos": True}),
            ([1] * 100, {"n": 3}),
            ([1], {"window": callboard.SinkWindow(4, 512)}),
        ]:
            with pytest.raises(callboard.InvalidRequest, match="never fit"):
                await runtime.generate(prompt, **options)
        assert runtime.statistics().forward_passes == 0

        with pytest.raises(callboard.Aborted, match="cache") as caught:
            await runtime.generate([1] * 100, max_tokens=100)
        assert (caught.value.code, caught.value.retryable) == (524, True)
        assert caught.value.partial.text == SCRIPT[:29]

        filled = await runtime.generate([1] * 100)
        assert (filled.text, filled.finish_reason) == (SCRIPT[:29], "length")
        filled = await runtime.generate([2] * 40, n=3)
        assert [choice.text for choice in filled.choices] == [SCRIPT[:25]] * 3
        await assert_clean(runtime)


@pytest.mark.parametrize("host_bytes", [0, 1024])
async def test_the_low_priority_request_is_retracted_and_told(host_bytes):
    settings = {"kv_cache_bytes": 400, "host_cache_bytes": host_bytes, "prefix_cache": False}
    async with open_runtime(ScriptedModel(SCRIPT), **settings) as runtime:
        async with runtime.stream("a", priority=-1) as low, runtime.stream("b") as high:
            low_events, high_events = await gather(read_events(low), read_events(high))
        assert text_of(low_events) == text_of(high_events) == SCRIPT
        assert low_events.index(Paused("capacity")) + 1 == low_events.index(Resumed())
        assert Paused("capacity") not in high_events
        counts = runtime.statistics()
        assert counts.retractions == 1
        recomputed = counts.tokens_computed - 2 * (len(SCRIPT) + 2)
        assert recomputed <= 0 if host_bytes else recomputed > 150
        await assert_clean(runtime)


async def test_higher_priorities_start_first():
    model = ScriptedModel("ok")
    async with open_runtime(model, max_running=1) as runtime:
        await runtime.pause()
        async with anyio.create_task_group() as tasks:
            for name, priority in ("low", -1), ("first", 0), ("high", 5), ("second", 0):
                tasks.start_soon(lambda n=name, p=priority: runtime.generate(n, priority=p))
                await anyio.wait_all_tasks_blocked()
            runtime.resume()
    assert model.prompts == ["high", "first", "second", "low"]


@pytest.mark.parametrize("max_waiting", [0, 3])
async def test_overloaded_only_past_max_waiting(max_waiting):
    async with open_runtime(
        ScriptedModel(SCRIPT), max_running=2, max_waiting=max_waiting
    ) as runtime:
        results = await gather(*(runtime.generate("x") for _ in range(8)))
        refused = [result for result in results if isinstance(result, callboard.Overloaded)]
        assert len(refused) == 8 - 2 - max_waiting
        await assert_clean(runtime)


async def test_without_max_waiting_a_long_queue_waits_its_turn():
    async with open_runtime(ScriptedModel("ok"), max_running=4) as runtime:
        results = await gather(*(runtime.generate([1]) for _ in range(500)))
        assert {result.text for result in results} == {"ok"}


async def test_the_prefix_cache_is_parted_by_salt(scripted_runtime):
    async def cached(**options):
        return (await scripted_runtime.generate([7] * 50, **options)).usage.cached_tokens

    assert [await cached(), await cached()] == [0, 48]
    assert [await cached(cache_salt=salt) for salt in ("a", "a", "", "b")] == [0, 48, 0, 0]


async def test_a_window_runs_past_the_context_in_constant_memory():
    model = ScriptedModel("a" * 700, context_length=64)
    async with open_runtime(model, kv_cache_bytes=4 * 16) as runtime:
        result = await runtime.generate([1] * 300, window=callboard.SinkWindow(4, 32))
        assert (len(result.text), result.finish_reason) == (700, "stop")
        assert runtime.statistics().tokens_computed <= 300 + 701
        assert runtime.statistics().retractions == 0
