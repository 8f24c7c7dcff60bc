import os
import signal

import anyio
import pytest
import torch
from safetensors.torch import save_file

import callboard
from tests.support import bits, deltas_of, edit_json, gather, until, user

STORY = "The river ran on past the mill, the bridge and the town, and then on to the sea. "
LONG = {"max_tokens": 600, "ignore_eos": True}


def _favour_vowels(ids, logits):
    logits[list(b"aeiou")] += len(ids) % 5
    return logits


REQUESTS = [
    (STORY, {"temperature": 0}),
    ([7], {}),
    (list(range(32)), {"top_k": 20, "top_p": 0.9, "logprobs": 3}),
    (STORY * 2, {"n": 3, "frequency_penalty": 0.7, "repetition_penalty": 1.2}),
    (STORY * 3, {"prompt_logprobs_from": 5, "logprobs": 2}),
    (STORY, {"prompt_logprobs_from": 0, "max_tokens": 0}),
    (STORY, {"max_tokens": 1}),
    (STORY, {"n": 6, "allowed_token_ids": [65, 66], "stop_token_ids": [65]}),
    (STORY, {"n": 4, "allowed_token_ids": [65, 66, 67], "stop": ["A", "BC"]}),
    (user("A code?"), {"regex": "[a-f]{9}-[0-9]{7}"}),
    (user("A digit?"), {"regex": "[0-9]"}),
    (STORY * 3, {"window": callboard.SinkWindow(4, 48)}),
    (STORY * 3, {"window": callboard.SinkWindow(4, 48), "n": 2}),
    (STORY, {"logits_processor": _favour_vowels, "min_tokens": 10}),
]


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)) / 3


def save_adapter(folder):
    folder.mkdir()
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    tensors = {name.format("A"): noise(4, 96, seed=1), name.format("B"): noise(48, 4, seed=2)}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["down_proj"]}
    edit_json(folder / "adapter_config.json", **config)
    return folder


async def assert_same_bits(cluster, control):
    outcomes = []
    for runtime in (control, cluster):
        requests = (
            runtime.generate(prompt, **{"max_tokens": 40, "seed": seed, **options})
            for seed, (prompt, options) in enumerate(REQUESTS)
        )
        outcomes.append([bits(result) for result in await gather(*requests)])
    assert outcomes[1] == outcomes[0]


async def read_tokens(request, count):
    events = []
    while sum(len(e.token_ids) for e in events if isinstance(e, callboard.Delta)) < count:
        events.append(await anext(request))
    return events


def streamed_tokens(events, index=0):
    return [token for delta in deltas_of(events, index) for token in delta.token_ids]


def kill(replica):
    os.kill(replica.pid, signal.SIGKILL)


async def until_replaced(cluster, replica, count=2):
    def is_back():
        pids = {each.pid for each in cluster.replica_statistics()}
        return len(pids - {replica.pid}) == count

    await until(is_back)


async def settled(cluster):
    """The statistics, once the replicas have answered every order."""
    await until(lambda: not cluster.statistics().ticks_in_flight)
    return cluster.statistics()


async def on_replica(cluster, role, function):
    """Call a function with a replica's stage, in its process."""
    link = next(link for link in cluster._fleet.links if link.role == role)
    epoch = link.epoch
    answer = link.actor.__ray_call__.remote(lambda replica: function(replica._stage(epoch)))
    return await anyio.to_thread.run_sync(answer.future().result)


def on_loop(name):
    @pytest.fixture(scope="module")
    def anyio_backend():
        return name

    return anyio_backend
