"""Work stops, in every state and by every means. Each test counts what the engine really did."""

import asyncio
import threading

import anyio
import pytest

import callboard
from callboard import Delta, Finished, open_runtime
from callboard.request_actor import RequestActor
from callboard.testing import ScriptedModel
from tests.support import assert_clean, deltas_of, read_events, until

pytestmark = pytest.mark.anyio

LONG = {"max_tokens": 400, "ignore_eos": True, "seed": 1}
PROMPT = [5, 6, 7]


async def by_break(runtime, on_third_token):
    async with runtime.stream(PROMPT, **LONG) as request:
        await read_tokens(request, 3)
        on_third_token()
    return request


async def by_exception(runtime, on_third_token):
    with pytest.raises(KeyError):  # noqa: PT012
        async with runtime.stream(PROMPT, **LONG) as request:
            await read_tokens(request, 3)
            on_third_token()
            raise KeyError
    return request


async def by_scope(runtime, on_third_token):
    with anyio.CancelScope() as scope:
        async with runtime.stream(PROMPT, **LONG) as request:
            await read_tokens(request, 3)
            on_third_token()
            scope.cancel()
            await anyio.sleep_forever()
    return request


async def by_abort(runtime, on_third_token):
    async with runtime.stream(PROMPT, **LONG) as request:
        await read_tokens(request, 3)
        on_third_token()
        request.abort()
        await read_events(request)
    return request


async def read_tokens(request, count):
    async for event in request:
        count -= len(event.token_ids) if isinstance(event, Delta) else 0
        if count <= 0:
            return


@pytest.mark.parametrize("cancel", [by_break, by_exception, by_scope, by_abort])
async def test_a_decoding_request_stops_within_the_ticks_in_flight(tiny_model, cancel):
    async with open_runtime(tiny_model, speculate=False) as runtime:
        control = await runtime.generate(PROMPT, **LONG)
        assert runtime.statistics().forward_passes == 400
        seen = []
        request = await cancel(runtime, lambda: seen.append(runtime.statistics().forward_passes))
        counts = runtime.statistics()
        partial = await request.result()
        await until(lambda: not runtime.statistics().ticks_in_flight)
        assert runtime.statistics().forward_passes == counts.forward_passes + counts.ticks_in_flight
        # A scope's cancellation takes the loop a turn to deliver, in which two more can be planned.
        assert runtime.statistics().forward_passes - seen[0] <= (4 if cancel is by_scope else 2)
        assert partial.finish_reason == "abort"
        assert 3 <= len(partial.token_ids) < 400
        assert partial.token_ids == control.token_ids[: len(partial.token_ids)]
        assert control.text.startswith(partial.text)
        await assert_clean(runtime)


async def test_a_request_cancelled_before_its_first_tick_costs_nothing(tiny_runtime):
    async with tiny_runtime.stream(PROMPT, **LONG):
        pass
    with anyio.CancelScope() as scope:
        scope.cancel()
        await tiny_runtime.generate("text that is tokenized on a thread")
    await anyio.wait_all_tasks_blocked()
    assert tiny_runtime.statistics().ticks_in_flight == 0
    assert tiny_runtime.statistics().forward_passes == 0
    await assert_clean(tiny_runtime)


async def test_a_queued_request_never_reaches_the_model():
    model = ScriptedModel("a" * 500, manual=True)
    async with open_runtime(model, max_running=1) as runtime, runtime.stream("A") as first:
        async with runtime.stream("B", n=3):
            await model.step(2)
            assert (runtime.statistics().running, runtime.statistics().waiting) == (1, 1)
        assert runtime.statistics().waiting == 0
        await model.step(3)
        first.abort()
        assert model.prompts == ["A"]
        assert runtime.statistics().tokens_computed == 5


async def test_a_running_request_loses_all_its_choices_at_once():
    model = ScriptedModel("a" * 500, manual=True)
    async with open_runtime(model, max_running=1) as runtime:
        async with runtime.stream("B", n=3) as request:
            await model.step(4)
            request.abort()
            assert runtime.statistics().pages_held == 0
            events = await read_events(request)
        assert events[-3:] == [Finished(index, "abort") for index in range(3)]
        await model.step(5)
        assert runtime.statistics().tokens_computed == (4 + 2) * 3


async def test_only_the_chunk_in_flight_completes():
    model = ScriptedModel(manual=True)
    async with open_runtime(model, max_batch_tokens=128) as runtime:
        async with runtime.stream([9] * 4096):
            await model.step()
            assert runtime.statistics().tokens_computed == 128
        await model.step(5)
        counts = runtime.statistics()
        assert (counts.tokens_computed, counts.pages_held) == (256, 0)


@pytest.mark.parametrize("state", ["paused", "frozen", "parked", "retracted"])
async def test_a_request_at_rest_costs_nothing_more(state):
    model = ScriptedModel("a" * 900, tick_seconds=0.0002)
    settings = {"kv_cache_bytes": 1024, "max_backlog": 20 if state == "parked" else 1000}
    async with open_runtime(model, **settings) as runtime:
        async with runtime.stream([1] * 100) as request:
            await read_tokens(request, 1)
            if state == "frozen":
                await runtime.pause()
            elif state != "parked":
                request.pause()
            await until(lambda: state == "frozen" or runtime.statistics().paused)
            if state == "retracted":
                await runtime.generate([2] * 1000, max_tokens=2)
                assert runtime.statistics().retractions == 1
            await until(lambda: not runtime.statistics().ticks_in_flight)
            before = runtime.statistics().forward_passes
        runtime.resume()
        request.resume()
        await anyio.wait_all_tasks_blocked()
        assert runtime.statistics().ticks_in_flight == 0
        assert runtime.statistics().forward_passes == before
        await assert_clean(runtime)


async def test_another_task_or_thread_can_abort_and_twice_is_once():
    model = ScriptedModel("abcdefgh", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x") as request:
        events = []

        async def read():
            events.extend(await read_events(request))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read)
            await model.step(3)
            thread = threading.Thread(target=lambda: (request.abort(), request.abort()))
            thread.start()
            thread.join()
        request.abort()
        assert [delta.text for delta in deltas_of(events)] == ["a", "b", "c"]
        assert events[3:] == [Finished(0, "abort")]
        assert (await request.result()).text == "abc"
        assert await read_events(request) == []


async def test_a_label_is_not_an_identity(scripted_runtime):
    async with scripted_runtime.stream("x", label="job") as first:
        async with scripted_runtime.stream("x", label="job") as second:
            first.abort()
            third = await scripted_runtime.generate("x", label="job")
            assert (await second.result()).text == third.text == "Hello!"
        assert (await first.result()).finish_reason == "abort"


async def test_a_request_may_be_entered_in_one_task_and_read_in_another(scripted_runtime):
    async def texts():
        async with scripted_runtime.stream("x", max_tokens=5000, ignore_eos=True) as request:
            async for event in request:
                yield event.text

    stream = texts()
    assert (await anext(stream)).startswith("H")

    async def read_on_and_leave():
        await anext(stream)
        await stream.aclose()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(read_on_and_leave)
    await assert_clean(scripted_runtime)
    assert scripted_runtime.statistics().forward_passes < 100


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_native_asyncio_cancellation_stops_work_and_loses_no_event(anyio_backend):
    script = "".join(map(str, range(150)))
    async with open_runtime(ScriptedModel(script)) as runtime:
        task = asyncio.create_task(runtime.generate("x", max_tokens=8000, ignore_eos=True))
        await until(lambda: runtime.statistics().forward_passes)
        task.cancel()
        await asyncio.wait([task])
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.002):
                await runtime.generate("x", max_tokens=8000, ignore_eos=True)
        await assert_clean(runtime)
        assert runtime.statistics().forward_passes < 4000

        text, races = "", 0
        async with runtime.stream("x") as request:
            while not text.endswith("149"):
                read = asyncio.create_task(anext(request))
                for _ in range(races % 7):
                    await asyncio.sleep(0)
                races += read.cancel()
                await asyncio.wait([read])
                if read.cancelled():
                    continue
                text, races = text + read.result().text, races + 1
        assert text == script


async def test_a_timeout_raises_after_the_pending_deltas():
    async with open_runtime(ScriptedModel("a" * 5000, tick_seconds=0.001)) as runtime:
        text = ""
        async with runtime.stream("x", timeout=0.05, stream_interval=1000) as request:
            with pytest.raises(callboard.Aborted, match="timeout") as caught:  # noqa: PT012
                async for event in request:
                    text += event.text
        assert (caught.value.code, caught.value.retryable) == (522, False)
        assert text == caught.value.partial.text
        assert len(text) > 1
        await assert_clean(runtime)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_reader_that_is_cancelled_as_its_last_token_comes_strands_nothing(monkeypatch):
    """That reader was woken in place of the request's actor."""
    deliver = RequestActor.deliver

    def deliver_and_cancel(actor, advanced):
        deliver(actor, advanced)
        reader.cancel()

    monkeypatch.setattr(RequestActor, "deliver", deliver_and_cancel)
    model = ScriptedModel("a", manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x", max_tokens=1) as request:
        reader = asyncio.create_task(read_events(request))
        await model.step()
        assert reader.cancelled()
        with anyio.fail_after(5):
            assert (await request.result()).text == "a"
