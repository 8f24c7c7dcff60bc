"""The router and its replicas in one event loop, without Ray, so that messages can be held up."""

import contextlib
import random
from types import SimpleNamespace

import anyio
import anyio.lowlevel
import pytest

import callboard
from callboard.cluster import open_cluster, opening
from callboard.cluster.connection import connection
from callboard.cluster.replica import Replica
from tests.cluster.kit import REQUESTS, STORY, settled
from tests.mutation import rounds
from tests.support import assert_clean, bits, count_calls, gather, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def dawdle(draws):
    for _ in range(draws.choice([0, 0, 1, 3, 30])):
        await anyio.lowlevel.checkpoint()


class Method:
    def __init__(self, function, draws):
        self._function, self._draws = function, draws

    def options(self, **_):
        return self

    async def remote(self, *arguments):
        await dawdle(self._draws)
        answer = await self._function(*arguments)
        await dawdle(self._draws)
        return answer


class Actor:
    def __init__(self):
        self.replica, self._draws = Replica(), random.Random(0)

    def __getattr__(self, name):
        return Method(getattr(self.replica, name), self._draws)


@pytest.fixture
async def without_ray(monkeypatch):
    hired = []

    async def run(function):
        return function()

    def hire(actors, count, claim):
        actors += [Actor() for _ in range(count)]
        hired.extend(actors)

    monkeypatch.delattr("ray.init")
    monkeypatch.setattr("ray.cluster_resources", dict)
    monkeypatch.setattr("ray.get_runtime_context", lambda: SimpleNamespace(get_node_id=str))
    monkeypatch.setattr(opening, "_hire", hire)
    monkeypatch.setattr(connection, "held", contextlib.nullcontext)
    monkeypatch.setattr(connection, "run", run)
    for name in "call", "poll":
        monkeypatch.setattr(connection, name, Method.remote)
    yield
    for actor in hired:
        actor.replica._serving.cancel()
        await until(actor.replica._serving.done)


async def follow(cluster, draws, prompt, options, expected):
    """Disturb a request at random. What it delivers is all that it should, or the start of that."""
    async with cluster.stream(prompt, **options) as request:
        while (roll := draws.random()) < 0.9:
            await dawdle(draws)
            if roll < 0.02:
                request.abort()
            elif roll < 0.3:
                request.pause()
                await dawdle(draws)
                request.resume()
            elif not await anext(request, None):
                break
        result = await request.result()
    if all(choice.finish_reason != "abort" for choice in result.choices):
        assert bits(result) == bits(expected)
    for choice, whole in zip(result.choices, expected.choices, strict=True):
        assert choice.token_ids == whole.token_ids[: len(choice.token_ids)]


async def converse(runtime):
    async with runtime.session(system=STORY, seed=1) as session:
        first = await session.send("Hi", max_tokens=6)
        async with session.fork(seed=2) as fork:
            turns = await gather(*(each.send("More", max_tokens=6) for each in (session, fork)))
    return [bits(turn) for turn in (first, *turns)]


async def disturb(cluster, draws):
    for _ in range(3):
        for _ in range(draws.randrange(20)):
            await dawdle(draws)
        roll, links = draws.random(), cluster._fleet.links
        if roll < 0.4 and links:
            draws.choice(links).fail(ConnectionResetError())
        elif roll < 0.8:
            await cluster.pause(draws.choice(["keep", "wait"]))
            await dawdle(draws)
            cluster.resume()
        else:
            with contextlib.suppress(
                callboard.EngineFailed
            ):  # Its only replica has just been lost.
                await cluster.reset()


@pytest.mark.usefixtures("without_ray")
@pytest.mark.parametrize(("decode", "prefill"), [(2, 0), (1, 1)])
async def test_fuzz_the_order_of_messages(tiny_model, decode, prefill):
    cases = [(p, {"max_tokens": 12, "seed": 1, **options}) for p, options in REQUESTS]
    async with callboard.open_runtime(tiny_model, threads=1) as control:
        solos = await gather(*(control.generate(prompt, **options) for prompt, options in cases))
        conversation = await converse(control)
    async with open_cluster(
        lambda: tiny_model,
        replicas=decode,
        prefill_replicas=prefill,
        kv_cache_bytes=40 * tiny_model._network.footprint().page_bytes,
        max_batch_tokens=64,
    ) as cluster:
        for draws in rounds(6):
            with anyio.fail_after(30):
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(disturb, cluster, draws)
                    for case, solo in draws.choices([*zip(cases, solos, strict=True)], k=12):
                        tasks.start_soon(follow, cluster, draws, *case, solo)
                    assert await converse(cluster) == conversation
            await until(lambda: len(cluster.replica_statistics()) == 2)
            await assert_clean(cluster)
            assert not any(link.pages_reserved or link.sequences for link in cluster._fleet.links)


@pytest.mark.usefixtures("without_ray")
async def test_the_work_of_a_queue_grows_as_the_queue(tiny_model):
    async def queue_and_drop(count):
        async with contextlib.AsyncExitStack() as requests:
            for _ in range(count):
                await requests.enter_async_context(cluster.stream([1] * 99))
            await cluster.pause()
            cluster.resume()
        await settled(cluster)

    cache = {"kv_cache_bytes": 12 * tiny_model._network.footprint().page_bytes}
    async with open_cluster(lambda: tiny_model, prefill_replicas=1, **cache) as cluster:
        for link in cluster._fleet.links:
            link.send = lambda order: None  # So the first request keeps the room that there is.
        few, many = [await count_calls(queue_and_drop(count)) for count in (50, 400)]
    assert many < 10 * few
