"""Two replicas of a real model against one runtime."""

import shutil
from contextlib import AsyncExitStack

import pytest
import torch
from safetensors.torch import save_file

import callboard
from callboard.cluster import open_cluster
from callboard.testing.tiny import tiny_model
from tests.cluster.kit import (
    LONG,
    STORY,
    assert_same_bits,
    kill,
    noise,
    on_loop,
    on_replica,
    read_tokens,
    save_adapter,
    streamed_tokens,
    until_replaced,
)
from tests.support import assert_clean, bits, gather, read_events, user

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("local_ray")]
anyio_backend = on_loop("trio")


@pytest.fixture(scope="module")
async def pair(anyio_backend):
    async with (
        open_cluster(tiny_model, replicas=2, threads=1, max_backlog=50) as cluster,
        callboard.open_runtime(tiny_model(), threads=1) as control,
    ):
        yield cluster, control


async def test_same_bits_as_one_runtime(pair):
    cluster, control = pair
    await assert_same_bits(cluster, control)
    assert all(each.counts.tokens_generated for each in cluster.replica_statistics())
    assert await cluster.tokenize(user("<|end|>")) == await control.tokenize(user("<|end|>"))
    await assert_clean(cluster)


async def test_a_refused_update_changes_nothing(pair):
    cluster, _ = pair
    with pytest.raises(callboard.ModelError, match="norm"):
        await cluster.update_weights({"model.norm.weight": torch.ones(3)})
    ours, theirs = [await each.generate(STORY, seed=1, max_tokens=9) for each in pair]
    assert (bits(ours), ours.weight_version) == (bits(theirs), 0)


async def test_a_killed_replica_loses_no_token_and_comes_back_with_the_same_weights(pair, tmp_path):
    cluster, control = pair
    folder = save_adapter(tmp_path / "adapter")
    save_file({"model.norm.weight": 1 + noise(48, seed=3)}, tmp_path / "model.safetensors")
    adapters = {}
    for runtime in pair:
        adapters[runtime] = [await runtime.load_adapter(folder) for _ in range(2)]
        await runtime.update_weights({"model.norm.weight": noise(48, seed=4)})
        await runtime.update_weights({"model.layers.1.input_layernorm.weight": noise(48, seed=5)})
        assert await runtime.update_weights(tmp_path) == 3
    assert list(cluster._fleet._updates) == [2, 3]
    shutil.rmtree(tmp_path)

    def requests(runtime):
        kinds = [
            {"adapter": adapters[runtime][0], "adapter_scale": 0.5},
            {"n": 3, "presence_penalty": 1.0, "logprobs": 2, "prompt_logprobs_from": 3},
            {"regex": "([a-z]{5}[0-9]{2}){80}"},
            {"window": callboard.SinkWindow(4, 40)},
        ]
        twice = [kind for kind in kinds for _ in range(2)]
        return [(f"{i}{STORY}", {**LONG, "seed": i, **kind}) for i, kind in enumerate(twice)]

    expected = await gather(*(control.generate(p, **options) for p, options in requests(control)))
    async with AsyncExitStack() as stack:
        streams = [
            await stack.enter_async_context(cluster.stream(prompt, **options))
            for prompt, options in requests(cluster)
        ]
        begun = [await read_tokens(stream, 5) for stream in streams]
        await cluster.unload_adapter(adapters[cluster][0])
        victim = cluster.replica_statistics()[0]
        assert victim.counts.pages_held
        kill(victim)
        rests = await gather(*map(read_events, streams))
        for stream, first, rest, result in zip(streams, begun, rests, expected, strict=True):
            assert bits(await stream.result()) == bits(result)
            for choice in result.choices:
                assert streamed_tokens(first + rest, choice.index) == choice.token_ids

    await until_replaced(cluster, victim)
    ours, theirs = [
        await gather(
            *(
                each.generate([i], seed=i, max_tokens=30, adapter=adapters[each][1])
                for i in range(6)
            )
        )
        for each in pair
    ]
    assert [(bits(r), r.weight_version) for r in ours] == [(bits(r), 3) for r in theirs]
    assert all(each.counts.tokens_generated for each in cluster.replica_statistics())
    assert cluster.statistics().restarts == 1
    await assert_clean(cluster)
    assert await on_replica(cluster, "decode", lambda stage: len(stage.adapters)) == 1
