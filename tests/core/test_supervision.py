import weakref

import anyio
import pytest

import callboard
from callboard import Finished, open_runtime
from callboard.testing import NOT_FINITE, ScriptedModel
from callboard_runtime.backends.cpu.runner import CpuRunner
from tests.support import assert_clean, gather, read_events, text_of

pytestmark = pytest.mark.anyio

SCRIPT = "abcdefghijklmnopqrstuvwxyz"


async def stream_text(runtime):
    async with runtime.stream("x") as request:
        events = await read_events(request)
    assert sum(isinstance(event, Finished) for event in events) == 1
    return text_of(events)


@pytest.mark.parametrize("times", [1, 3])
async def test_callers_see_no_gap_or_repeat_after_failed_ticks(times):
    model = ScriptedModel(SCRIPT)
    async with open_runtime(model, max_running=3) as runtime:
        model.fail_ticks(OSError("lost the device"), after=4, times=times)
        assert await gather(*(stream_text(runtime) for _ in range(5))) == [SCRIPT] * 5
        assert runtime.statistics().restarts == times
        await assert_clean(runtime)


@pytest.mark.parametrize("cause", ["ticks", "starts"])
async def test_an_engine_that_keeps_failing_tells_every_waiter_and_awaits_reset(cause):
    model, fault = ScriptedModel(SCRIPT), OSError("lost the device")
    async with open_runtime(model, max_running=3) as runtime:
        model.fail_ticks(fault, after=4, times=4 if cause == "ticks" else 1)
        model.fail_starts(fault, times=3 if cause == "starts" else 0)
        async with runtime.stream("paused") as paused:
            paused.pause()
            errors = await gather(paused.result(), *(stream_text(runtime) for _ in range(5)))
        assert {(type(e), e.__cause__) for e in errors} == {(callboard.EngineFailed, fault)}
        assert not runtime.statistics().healthy
        with pytest.raises(callboard.EngineFailed):
            await runtime.generate("x")

        model.fail_starts(fault)
        with pytest.raises(callboard.EngineFailed):
            await runtime.reset()
        await runtime.reset()
        assert runtime.statistics().healthy
        await assert_clean(runtime)


async def test_reset_empties_the_cache_and_live_requests_carry_on():
    async with open_runtime(ScriptedModel(SCRIPT)) as runtime:
        await runtime.generate([1] * 40)
        async with runtime.stream("x") as request:
            await anext(request)
            await runtime.reset()
            assert (await request.result()).text == SCRIPT
        assert (await runtime.generate([1] * 40)).usage.cached_tokens == 0


async def test_a_pause_returns_even_if_its_tick_fails():
    model = ScriptedModel(SCRIPT)
    async with open_runtime(model) as runtime, runtime.stream("x") as request:
        await anext(request)
        model.fail_ticks(OSError())
        with anyio.fail_after(5):
            await runtime.pause()
        runtime.resume()
        assert (await request.result()).text == SCRIPT


async def test_a_non_finite_row_ends_its_own_request():
    async with open_runtime(ScriptedModel(["a", "b", NOT_FINITE, "c"], SCRIPT, "z")) as runtime:
        async with runtime.stream("x") as bad, runtime.stream("y") as good:
            error, result = await gather(bad.result(), good.result())
        assert (error.code, error.partial.text, result.text) == (523, "ab", SCRIPT)
        await assert_clean(runtime)


async def test_a_failed_start_raises_from_open_runtime():
    model = ScriptedModel()
    model.fail_starts(MemoryError("no room"))
    with pytest.raises(MemoryError, match="no room"):
        async with open_runtime(model):
            pass


async def test_a_failed_tick_lets_go_of_its_cache_before_the_next_is_reserved(
    tiny_model, monkeypatch
):
    tapes, alive_at_opening = [], []
    opening, collect = CpuRunner.__init__, CpuRunner.collect

    def watched(runner, *arguments):
        alive_at_opening.append([tape() is not None for tape in tapes])
        opening(runner, *arguments)
        tapes.append(weakref.ref(runner._tape))

    def fails_once(runner):
        tape = runner._tape
        if len(tapes) == 1:
            raise OSError(f"injected, with {len(tape.pages)} pages in a local")
        return collect(runner)

    monkeypatch.setattr(CpuRunner, "__init__", watched)
    monkeypatch.setattr(CpuRunner, "collect", fails_once)
    async with open_runtime(tiny_model) as runtime:
        await runtime.generate([1, 2], max_tokens=2)
    assert alive_at_opening == [[], [False]]
