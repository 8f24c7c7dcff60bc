import anyio
import pytest

import callboard
from callboard import Delta, Finished, Paused, Resumed, open_runtime
from callboard.testing import ScriptedModel
from tests.support import assert_clean, gather, read_events, text_of, until

pytestmark = pytest.mark.anyio

SCRIPT = "abcdefghijklmnopqrstuvwxyz" * 4


def notices(events):
    return [event for event in events if not isinstance(event, Delta)]


def assert_silent_while_paused(events):
    paused = False
    for event in events:
        paused = isinstance(event, Paused) or (paused and not isinstance(event, Resumed))
        assert not (paused and isinstance(event, Delta))


async def test_keep_freezes_requests_with_their_pages_and_holds_new_ones():
    async with open_runtime(ScriptedModel(SCRIPT)) as runtime, runtime.stream("x") as request:
        events = [await anext(request)]
        await runtime.pause()
        frozen = runtime.statistics()
        assert (frozen.ticks_in_flight, frozen.running, frozen.pages_held) == (0, 1, 1)
        async with runtime.stream("y") as late:
            await anyio.wait_all_tasks_blocked()
            assert runtime.statistics().forward_passes == frozen.forward_passes
            assert runtime.statistics().waiting == 1
            runtime.resume()
            for seen in events + await read_events(request), await read_events(late):
                assert notices(seen) == [Paused("runtime"), Resumed(), Finished(0, "stop", 257)]
                assert text_of(seen) == SCRIPT
                assert_silent_while_paused(seen)
        assert runtime.statistics().tokens_computed <= 2 * (len(SCRIPT) + 2)


async def test_wait_lets_admitted_requests_finish_but_not_those_paused_alone():
    model = ScriptedModel(SCRIPT)
    async with open_runtime(model, max_running=1) as runtime:
        async with runtime.stream("a") as alone, runtime.stream("b"), runtime.stream("c") as last:
            alone.pause()
            await runtime.pause("wait")
            assert (await last.result()).text == SCRIPT
            assert runtime.statistics().paused == 1
            passes = runtime.statistics().forward_passes
            alone.resume()
            await anyio.wait_all_tasks_blocked()
            assert runtime.statistics().forward_passes == passes
            runtime.resume()
            assert (await alone.result()).text == SCRIPT
        await assert_clean(runtime)


async def test_a_resume_during_a_drain_makes_the_pause_raise():
    model = ScriptedModel("abc", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x"):

        async def resume():
            await model.step()
            async with runtime.stream("held") as held:
                await model.step()
                assert await anext(held) == Paused("runtime")
                assert model.prompts == ["x"]
                runtime.resume()

        error, _ = await gather(runtime.pause("wait"), resume())
        assert isinstance(error, callboard.CallboardError)
        assert "resumed" in str(error)


async def test_a_cancelled_pause_leaves_the_runtime_running():
    async with open_runtime(ScriptedModel(SCRIPT, tick_seconds=0.001)) as runtime:
        async with runtime.stream("x", max_tokens=8000, ignore_eos=True):
            with anyio.move_on_after(0.01) as scope:
                await runtime.pause("wait")
            assert scope.cancelled_caught
        await assert_clean(runtime)


async def test_abort_ends_requests_and_tells_their_callers():
    async with open_runtime(ScriptedModel(SCRIPT), max_running=1) as runtime:
        async with runtime.stream("a") as running, runtime.stream("b") as waiting:
            await anext(running)
            await runtime.pause("abort")
            errors = await gather(running.result(), waiting.result())
        assert [error.code for error in errors] == [522, 522]
        assert SCRIPT.startswith(errors[0].partial.text)
        assert errors[0].partial.text
        assert errors[1].partial.token_ids == []
        runtime.resume()
        await assert_clean(runtime)


async def test_one_request_pauses_alone_and_gives_up_its_slot():
    async with open_runtime(ScriptedModel(SCRIPT), max_running=1) as runtime:
        async with runtime.stream("x") as request:
            events = [await anext(request)]
            request.pause()
            request.pause()
            assert (await runtime.generate("y")).text == SCRIPT
            request.resume()
            request.resume()
            events += await read_events(request)
        assert notices(events) == [Paused("caller"), Resumed(), Finished(0, "stop", 257)]
        assert text_of(events) == SCRIPT
        assert_silent_while_paused(events)


async def test_overlapping_pauses_resume_once():
    async with open_runtime(ScriptedModel(SCRIPT)) as runtime, runtime.stream("x") as request:
        request.pause()
        await runtime.pause()
        runtime.resume()
        await anyio.wait_all_tasks_blocked()
        assert runtime.statistics().forward_passes == 0
        request.resume()
        events = await read_events(request)
        assert events[:3] == [Paused("caller"), Paused("runtime"), Resumed()]


async def test_an_unread_stream_is_parked_alone():
    async with open_runtime(ScriptedModel(SCRIPT), max_backlog=10) as runtime:
        async with runtime.stream("unread") as request:
            assert (await runtime.generate("beside it")).text == SCRIPT
            assert runtime.statistics().paused == 1
            assert runtime.statistics().tokens_generated <= len(SCRIPT) + 1 + 10 + 4
            events = await read_events(request)
        assert events[1:3] == [Paused("backpressure"), Resumed()]
        assert text_of(events) == SCRIPT

        async with runtime.stream("result() counts as reading") as request:
            await until(lambda: runtime.statistics().paused)
            assert (await request.result()).text == SCRIPT


async def test_an_unknown_mode_is_refused(scripted_runtime):
    with pytest.raises(callboard.InvalidRequest, match="mode"):
        await scripted_runtime.pause("later")
