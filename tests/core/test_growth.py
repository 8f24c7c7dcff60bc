"""Work grows no faster than the job. These tests count calls and objects, and never time."""

import gc
import random
import threading

import anyio
import pytest

from callboard import driver, open_runtime
from callboard.request_actor import RequestActor
from callboard.testing import ScriptedModel
from tests.support import count_calls, deltas_of, gather, read_events, text_of, until

pytestmark = pytest.mark.anyio


async def queue(count):
    draws = random.Random(0)
    async with open_runtime(ScriptedModel("ok"), max_running=4) as runtime:
        await gather(
            *(runtime.generate(f"{'x' * 40}{i}", priority=draws.randrange(9)) for i in range(count))
        )


async def pause_and_cancel(count):
    async with open_runtime(ScriptedModel(manual=True), max_running=4) as runtime:
        await runtime.pause()
        async with anyio.create_task_group() as tasks:
            for _ in range(count):
                tasks.start_soon(runtime.generate, [1])
            await anyio.wait_all_tasks_blocked()
            runtime.resume()
            tasks.cancel_scope.cancel()


async def long_output(count):
    async with open_runtime(ScriptedModel("ab")) as runtime:
        await runtime.generate("x", max_tokens=4 * count, ignore_eos=True, stop=["abc", "bb"])


@pytest.mark.parametrize("job", [queue, pause_and_cancel, long_output])
async def test_eight_times_the_job_is_at_most_nine_times_the_work(job):
    await job(1)
    assert await count_calls(job(400)) < 9 * await count_calls(job(50))


async def test_an_unread_delta_is_not_copied_without_end():
    async with (
        open_runtime(ScriptedModel("ab")) as runtime,
        runtime.stream("x", max_tokens=4200, ignore_eos=True) as request,
    ):
        result, events = await request.result(), await read_events(request)
    assert [len(delta.token_ids) for delta in deltas_of(events)] == [4096, 104]
    assert text_of(events) == result.text


async def test_few_of_a_crowd_wait_for_the_text_threads(tiny_runtime, monkeypatch):
    """Each of those keeps waking, to give way to the threads."""
    waiting, go, outcome_of = [], threading.Event(), driver.outcome_of

    async def counted(future):
        waiting.append(future)
        return await outcome_of(future)

    monkeypatch.setattr(driver, "outcome_of", counted)
    async with anyio.create_task_group() as tasks:
        for _ in range(200):
            tasks.start_soon(tiny_runtime._reception.offload, go.wait)
        await until(lambda: len(waiting) >= 16)
        at_once = len(waiting)
        go.set()
    assert (at_once, len(waiting)) == (16, 200)


async def test_tokens_that_wake_nobody_leave_no_objects_for_the_collector():
    def containers():
        gc.collect(1)
        return len(gc.get_objects())

    model = ScriptedModel("a" * 99, manual=True)
    async with open_runtime(model) as runtime, runtime.stream("x", n=9, stream_interval=50):
        await model.step(3)
        before = containers()
        await model.step(20)
        assert containers() - before < 9 * 20


async def test_a_waiting_reader_is_the_only_task_that_a_token_wakes(monkeypatch):
    tasks, on_tokens = [], RequestActor._on_tokens

    def noted(*arguments):
        tasks.append(anyio.get_current_task().name)
        on_tokens(*arguments)

    monkeypatch.setattr(RequestActor, "_on_tokens", noted)
    model = ScriptedModel("abc", manual=True)
    async with (
        open_runtime(model) as runtime,
        runtime.stream("x") as request,
        anyio.create_task_group() as readers,
    ):
        readers.start_soon(read_events, request, name="reader")
        await model.step(4)
    assert tasks == ["reader"] * 4
