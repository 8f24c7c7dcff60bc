"""A prefill replica and a decode replica of a real model, both with small caches."""

import os
import signal

import anyio
import attrs
import pytest

import callboard
from callboard.cluster import open_cluster
from callboard.cluster.router import MAX_TRANSFERS
from callboard.testing import ScriptedModel
from callboard.testing.tiny import tiny_model
from tests.cluster.kit import (
    STORY,
    assert_same_bits,
    on_loop,
    on_replica,
    save_adapter,
    settled,
    until_replaced,
)
from tests.support import assert_clean, bits, gather, until

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("local_ray")]
anyio_backend = on_loop("asyncio")

PAGES = 48
SHORT = {"max_tokens": 12, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
async def shared(anyio_backend):
    model = tiny_model()
    small = {"kv_cache_bytes": PAGES * model._network.footprint().page_bytes, "threads": 1}
    async with (
        open_cluster(tiny_model, prefill_replicas=1, max_batch_tokens=64, **small) as cluster,
        callboard.open_runtime(model, threads=1) as control,
    ):
        yield cluster, control


@pytest.fixture
async def pair(shared):
    yield shared
    await on_replica(shared[0], "prefill", lambda stage: vars(stage.dock).pop("pack", None) and 0)
    await assert_clean(shared[0])
    assert not any(link.pages_reserved for link in shared[0]._fleet.links)


async def computed(cluster):
    await settled(cluster)
    return {each.role: each.counts.tokens_computed for each in cluster.replica_statistics()}


async def spoil_transfers(cluster, spoil, length, times):
    """Have the next transfers of prompts of one length go through `spoil`."""

    def install(stage):
        pack, stage.spoiled = stage.dock.pack, []

        async def spoiled_pack(key):
            parcel = await pack(key)
            if parcel.length != length or len(stage.spoiled) == times:
                return parcel
            stage.spoiled.append(stage.batch.statistics().pages_held)
            return await spoil(parcel)

        stage.dock.pack = spoiled_pack

    await on_replica(cluster, "prefill", install)


async def break_off(parcel):
    raise ConnectionResetError


async def cut_short(parcel):
    return attrs.evolve(parcel, rows=parcel.rows[:-1])


async def test_same_bits_as_one_runtime(pair):
    await assert_same_bits(*pair)


@pytest.mark.parametrize("options", [{}, {"window": callboard.SinkWindow(4, 48)}])
async def test_the_decode_replica_computes_none_of_the_prompt(pair, options):
    cluster, _ = pair
    before = await computed(cluster)
    options = {**SHORT, **options, "prompt_logprobs_from": 0, "logits_processor": lambda _, x: x}
    result = await cluster.generate(STORY * 3, cache_salt=repr(options), **options)
    after = await computed(cluster)
    assert after["prefill"] - before["prefill"] == result.usage.prompt_tokens
    assert after["decode"] - before["decode"] == 11


async def test_pages_computed_with_an_adapter_serve_that_adapter(pair, tmp_path):
    folder, results = save_adapter(tmp_path / "adapter"), []
    before = await computed(pair[0])
    for runtime in pair:
        adapter = await runtime.load_adapter(folder)
        results.append(bits(await runtime.generate(STORY, adapter=adapter, **SHORT)))
    assert (await computed(pair[0]))["decode"] - before["decode"] < len(STORY)
    assert results[0] == results[1] != bits(await pair[0].generate(STORY, **SHORT))


async def test_a_session_goes_on_where_its_first_turn_was_decoded(pair):
    results = []
    for runtime in pair:
        async with runtime.session(seed=1) as session:
            results.append([bits(await session.send(STORY, max_tokens=9))])
            before = await computed(pair[0])
            results[-1].append(bits(await session.send("More.", max_tokens=9)))
            assert (await computed(pair[0]))["prefill"] == before["prefill"]
    assert results[0] == results[1]


async def test_a_failed_transfer_is_tried_again_from_pinned_pages(pair):
    cluster, _ = pair
    await spoil_transfers(cluster, break_off, 100, times=MAX_TRANSFERS - 1)
    before = await computed(cluster)
    ours, theirs = [await each.generate(list(range(100, 200)), **SHORT) for each in pair]
    assert bits(ours) == bits(theirs)
    assert await on_replica(cluster, "prefill", lambda stage: stage.spoiled) == [7, 7]
    assert (await computed(cluster))["decode"] - before["decode"] < 100


@pytest.mark.parametrize("spoil", [break_off, cut_short])
async def test_a_broken_transfer_ends_its_request_alone_with_521(pair, spoil):
    cluster, control = pair
    await spoil_transfers(cluster, spoil, 100, times=1000)
    prompts = [[1] * 100, [2] * 99]
    broken, sound = await gather(*(cluster.generate(prompt, **SHORT) for prompt in prompts))
    expected = [await control.generate(prompt, **SHORT) for prompt in prompts]
    assert (broken.code, broken.retryable) == (521, True)
    assert broken.partial.token_ids == expected[0].token_ids[:1]
    assert bits(sound) == bits(expected[1])
    assert len(await on_replica(cluster, "prefill", lambda stage: stage.spoiled)) == MAX_TRANSFERS


async def test_a_cancel_in_mid_transfer_unpins_the_pages(pair):
    async def stall(parcel):
        await anyio.sleep_forever()

    cluster, _ = pair
    await spoil_transfers(cluster, stall, 100, times=1)
    async with cluster.stream([3] * 100, **SHORT) as request:
        await anext(request)
        assert (await settled(cluster)).pages_held == 7


async def test_a_request_paused_in_its_prefill_keeps_nobody_waiting(pair):
    cluster, control = pair
    long = (PAGES - 8) * 16
    async with cluster.stream([4] * long, **SHORT) as held:
        held.pause()
        await cluster.generate([5] * long, **SHORT)
        held.resume()
        assert bits(await held.result()) == bits(await control.generate([4] * long, **SHORT))


async def test_a_prefill_replica_that_dies_in_mid_transfer_loses_nothing(pair):
    async def die(parcel):
        os.kill(os.getpid(), signal.SIGKILL)

    cluster, _ = pair
    victim = next(each for each in cluster.replica_statistics() if each.role == "prefill")
    await spoil_transfers(cluster, die, 100, times=1)
    ours, theirs = [await each.generate([6] * 100, **SHORT) for each in pair]
    assert bits(ours) == bits(theirs)
    await until(lambda: cluster.statistics().restarts)
    await until_replaced(cluster, victim)


async def test_a_back_end_that_cannot_hand_over_is_refused():
    with pytest.raises(callboard.InvalidRequest, match="prefill_replicas"):
        async with open_cluster(ScriptedModel, prefill_replicas=1):
            pass
