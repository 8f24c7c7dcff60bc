import gc
import random

import anyio
import pytest
from starlette.middleware.base import BaseHTTPMiddleware

from callboard import Request
from callboard.asgi.exchange import Exchange
from callboard.testing import ScriptedModel
from tests.service.harness import ASKS, COMPLETIONS, ENDLESS, connect, raw_post, serving
from tests.support import assert_clean, until

pytestmark = pytest.mark.anyio


def behind_middleware(app):
    return BaseHTTPMiddleware(app, lambda request, call_next: call_next(request))


@pytest.mark.parametrize("wrap", [lambda app: app, behind_middleware], ids=["bare", "middleware"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_stops_running_and_queued_work(wrap, stream):
    """No tick runs unless the test asks for it, so only the hang-up can end a request."""
    model = ScriptedModel(manual=True)
    async with serving(model, {"max_running": 1}, wrap) as service:
        counts = service.runtime.statistics
        for route, fields in [*ASKS.items(), (COMPLETIONS, {"prompt": ["a", "b"]})]:
            data = raw_post(route, fields | ENDLESS | {"stream": stream})
            model.prompts.clear()
            async with await connect(service.port, data):
                await until(lambda: counts().running)
                before = counts()
                await model.step()
                assert counts().forward_passes == before.forward_passes + 1
                waiting = counts().waiting
                async with await connect(service.port, data):
                    await until(lambda waiting=waiting: counts().waiting > waiting)
                await until(lambda waiting=waiting: counts().waiting == waiting)
            await until(lambda: not counts().running + counts().waiting)
            stopped = counts()
            await model.step(3)
            assert counts().forward_passes <= stopped.forward_passes + stopped.ticks_in_flight
            assert (len(model.prompts), counts().pages_held) == (1, 0)


async def test_a_thousand_hang_ups_leave_no_page_task_or_request():
    draws = random.Random(0)

    async def hang_up_repeatedly():
        for _ in range(20):
            route = draws.choice(list(ASKS))
            data = raw_post(route, ASKS[route] | ENDLESS | {"stream": draws.random() < 0.5})
            sent = draws.randrange(1, len(data)) if draws.random() < 0.2 else len(data)
            async with await connect(service.port, data[:sent]):
                await anyio.sleep(draws.random() * 0.05)

    def alive():
        gc.collect()
        return sum(type(thing) in (Request, Exchange) for thing in gc.get_objects())

    model = ScriptedModel(tick_seconds=0.01)
    async with serving(model, {"max_running": 8}, keep_alive=0.5) as service:
        await service.ask(COMPLETIONS)
        tasks_before, alive_before = len(anyio.get_running_tasks()), alive()
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(hang_up_repeatedly)
        await until(lambda: len(anyio.get_running_tasks()) <= tasks_before)
        assert service.runtime.statistics().requests > 100
        await assert_clean(service.runtime)
        assert alive() <= alive_before
