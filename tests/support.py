"""Helpers that many tests share."""

import itertools
import json
import sys

import anyio

import callboard

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

AWKWARD_SIZES = {
    "vocab_size": 211,
    "hidden_size": 70,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 1024,
}


def user(text):
    return [{"role": "user", "content": text}]


def save_random_checkpoint(folder, family="llama", *, seed=0, shard_size="1GB", **config):
    """Write a tiny float32 checkpoint with transformers, and return its model as the oracle."""
    import torch
    import transformers

    settings = {**AWKWARD_SIZES, "bos_token_id": None, "eos_token_id": None, **config}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings), dtype=torch.float32
    )
    # transformers starts biases at 0 and norms at 1, which would hide mistakes in both.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + noise / 4 if "norm" in name else noise / 6)
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()


def oracle_logprobs(oracle, token_ids):
    """transformers' log-softmax after each token: [tokens, vocabulary]."""
    import torch

    with torch.no_grad():
        return oracle(torch.tensor([token_ids])).logits[0].float().log_softmax(-1)


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))


async def read_events(request):
    return [event async for event in request]


def deltas_of(events, index=0):
    return [e for e in events if isinstance(e, callboard.Delta) and e.index == index]


def text_of(events, index=0):
    return "".join(delta.text for delta in deltas_of(events, index))


def bits(result):
    """All that "same seed, same bits" promises about a result."""
    return result.choices, result.prompt_logprobs, result.prompt_top_logprobs


async def gather(*awaitables):
    """Run awaitables together. A `CallboardError` is returned in place of its result."""
    results = [None] * len(awaitables)

    async def run(index, awaitable):
        try:
            results[index] = await awaitable
        except callboard.CallboardError as error:
            results[index] = error

    async with anyio.create_task_group() as tasks:
        for index, awaitable in enumerate(awaitables):
            tasks.start_soon(run, index, awaitable)
    return results


async def until(condition):
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.0005)


async def assert_clean(runtime):
    """Nothing runs or waits, no page is held, and the next request works."""
    await until(lambda: not runtime.statistics().ticks_in_flight)
    counts = runtime.statistics()
    assert (counts.running, counts.waiting, counts.paused) == (0, 0, 0)
    assert (counts.pages_held, counts.host_pages_held) == (0, 0)
    result = await runtime.generate([1, 2, 3], max_tokens=1)
    assert len(result.token_ids) == 1


async def count_calls(awaitable):
    """The functions that this thread calls meanwhile: a measure of work that needs no clock."""
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        await awaitable
    finally:
        sys.setprofile(None)
    return next(calls)
