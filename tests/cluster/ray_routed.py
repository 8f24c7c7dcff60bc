"""The router's rules, on both event loops, with scripted replicas that start quickly."""

import threading
from functools import partial

import anyio
import pytest

import callboard
from callboard import Paused, Resumed
from callboard.cluster import open_cluster
from callboard.cluster.connection import connection
from callboard.testing import ScriptedModel
from tests.cluster.kit import STORY, kill, read_tokens, settled, until_replaced
from tests.support import assert_clean, gather, read_events, text_of, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("local_ray")]

REPLY = "abcdefghij" * 10
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}
scripted = partial(ScriptedModel, REPLY, tick_seconds=0.002)


@pytest.fixture(scope="module", params=["trio", "asyncio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="module")
async def shared(anyio_backend):
    settings = {"max_backlog": 150, "speculate": False, "kv_cache_bytes": 2**16}
    async with open_cluster(scripted, replicas=2, **settings) as cluster:
        yield cluster


@pytest.fixture
async def cluster(shared):
    yield shared
    await assert_clean(shared)


def given(cluster):
    return {each.pid: each.requests for each in cluster.replica_statistics()}


def given_since(cluster, before):
    return sorted(count - before[pid] for pid, count in given(cluster).items())


async def test_load_is_spread_and_outputs_cross_once_a_tick(cluster, monkeypatch):
    calls = []
    for name in ("call", "poll"):
        monkeypatch.setattr(
            connection, name, partial(count_calls, getattr(connection, name), calls)
        )
    before, passes = given(cluster), cluster.statistics().forward_passes
    results = await gather(*(cluster.generate([number] * 20) for number in range(32)))
    assert [result.text for result in results] == [REPLY] * 32
    assert given_since(cluster, before) == [16, 16]
    ticks = (await settled(cluster)).forward_passes - passes
    assert 0 < len(calls) <= ticks + 2 * 32  # An order and its answer for each request.
    assert ticks < 32 * len(REPLY) / 4


async def count_calls(call, calls, method, *arguments):
    calls.append(method)
    return await call(method, *arguments)


async def test_conversations_keep_their_prefix_hits(cluster):
    async def converse(runtime, number):
        messages, hits = [{"role": "system", "content": STORY}], 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number}: {turn}, {STORY}"})
            result = await runtime.generate(messages, max_tokens=20 + number)
            messages.append(result.choices[0].message)
            hits += result.usage.cached_tokens
        return hits

    async with callboard.open_runtime(ScriptedModel(REPLY)) as runtime:
        control = sum(await gather(*(converse(runtime, number) for number in range(24))))
    before = given(cluster)
    assert sum(await gather(*(converse(cluster, number) for number in range(24)))) >= 0.9 * control
    assert given_since(cluster, before)[0] >= 24


async def test_a_cancel_stops_the_remote_work(cluster):
    start = (await settled(cluster)).forward_passes
    await cluster.generate("control", ignore_eos=True, max_tokens=300)
    control = (await settled(cluster)).forward_passes
    assert control - start == 300
    with anyio.CancelScope() as scope:
        async with cluster.stream("control", **ENDLESS) as request:
            await read_tokens(request, 3)
            scope.cancel()
            await anyio.sleep_forever()
    stopped = await settled(cluster)
    assert stopped.forward_passes - control < 300
    assert stopped.pages_held == 0
    await cluster.generate("next", max_tokens=5)
    assert (await settled(cluster)).forward_passes == stopped.forward_passes + 5


async def test_a_timeout_ends_the_request(cluster):
    with pytest.raises(callboard.Aborted, match="timeout") as caught:
        await cluster.generate("x", timeout=0.05, **ENDLESS)
    assert caught.value.code == 522


async def test_a_reader_that_stops_parks_the_remote_job(cluster):
    async with cluster.stream("x", ignore_eos=True, max_tokens=400) as request:
        await until(lambda: cluster.statistics().paused)
        assert (await settled(cluster)).running == 0
        events = await read_events(request)
    assert events[1:3] == [Paused("backpressure"), Resumed()]
    assert len((await request.result()).token_ids) == 400


async def test_pause_freezes_every_replica_and_holds_new_requests(cluster):
    async with cluster.stream("a") as first, cluster.stream("b") as second:
        begun = await read_tokens(first, 2)
        await cluster.pause()
        frozen = cluster.statistics()
        async with cluster.stream("c") as late:
            assert await anext(late) == Paused("runtime")
            await anyio.sleep(0.05)
            assert frozen.ticks_in_flight == 0
            assert cluster.statistics().forward_passes == frozen.forward_passes
            cluster.resume()
            assert (await late.result()).text == (await second.result()).text == REPLY
        events = begun + await read_events(first)
    assert text_of(events) == REPLY
    assert events[events.index(Paused("runtime")) + 1] == Resumed()


async def test_a_drain_waits_for_all_but_those_paused_alone(cluster):
    async with cluster.stream("a") as running, cluster.stream("b", **ENDLESS) as held:
        held.pause()
        await cluster.pause("wait")
        assert (cluster.statistics().running, cluster.statistics().paused) == (0, 1)
        assert (await running.result()).text == REPLY
        await cluster.pause("abort")
        with pytest.raises(callboard.Aborted, match="paused"):
            await held.result()
        cluster.resume()


async def test_a_session_stays_with_its_cache_through_forks_and_rollbacks(cluster):
    before = given(cluster)
    async with cluster.session() as session:
        first = await session.send("one", max_tokens=14)
        async with session.stream("dropped", **ENDLESS) as turn:
            await read_tokens(turn, 2)
        async with session.fork() as twin:
            session.close()
            assert (await settled(cluster)).pages_held > 0
            second = await twin.send("two", max_tokens=9)
    # Not a whole number of pages, so it came from the session and not from the prefix index.
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 13
    assert second.usage.cached_tokens % 16
    assert given_since(cluster, before) == [0, 3]


async def test_what_cannot_cross_is_refused_by_name(cluster):
    lock = threading.Lock()
    with pytest.raises(callboard.InvalidRequest, match="logits_processor"):
        await cluster.generate("x", logits_processor=lambda ids, logits: lock and logits)
    with pytest.raises(callboard.InvalidRequest, match="load_adapter"):
        await cluster.load_adapter("nobody/nothing")
    with pytest.raises(callboard.InvalidRequest, match="replicas"):
        async with callboard.open_runtime(cluster.model):
            pass


async def test_an_option_that_a_replica_cannot_unpickle_ends_its_request_alone(cluster):
    class Processor:
        def __call__(self, ids, logits):
            return logits

        def __reduce__(self):
            return int, ("not a number",)

    broken, sound = await gather(
        cluster.generate("x", logits_processor=Processor()), cluster.generate("x")
    )
    assert (broken.code, sound.text) == (522, REPLY)


async def test_requests_and_sessions_outlive_every_replica_at_once(cluster):
    async with cluster.session() as session, cluster.stream("a", n=2) as request:
        await session.send("one", max_tokens=3)
        request.pause()
        restarts, victims = cluster.statistics().restarts, cluster.replica_statistics()
        for victim in victims:
            kill(victim)
        assert (await session.send("two")).text == REPLY
        for victim in victims:
            await until_replaced(cluster, victim)
        assert cluster.statistics().paused == 1
        request.resume()
        events = await read_events(request)
    assert text_of(events, 0) == text_of(events, 1) == REPLY
    assert cluster.statistics().restarts == restarts + 2


async def test_waiters_hear_when_no_replica_comes_back_and_reset_tries_again(tmp_path):
    (reply := tmp_path / "reply").write_text(REPLY)

    def load():
        return ScriptedModel(reply.read_text(), tick_seconds=0.002)

    async with open_cluster(load, max_running=1, max_waiting=1) as cluster:
        async with cluster.stream("a", **ENDLESS) as running, cluster.stream("b", **ENDLESS):
            with pytest.raises(callboard.Overloaded):
                await cluster.generate("c")
            reply.unlink()
            kill(cluster.replica_statistics()[0])
            with pytest.raises(callboard.EngineFailed, match="FileNotFoundError"):
                await running.result()
        assert not cluster.statistics().healthy
        with pytest.raises(callboard.EngineFailed):
            await cluster.reset()
        reply.write_text("back")
        await cluster.reset()
        assert (await cluster.generate("a")).text == "back"
        left = await cluster.stream("a", **ENDLESS).__aenter__()
    with pytest.raises(callboard.Aborted, match="closed"):
        await left.result()
    with pytest.raises(callboard.RuntimeClosed):
        await cluster.generate("a")
