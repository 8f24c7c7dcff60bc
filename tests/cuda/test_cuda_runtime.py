"""The back end under the actors, on a checkpoint that has no tokenizer."""

import anyio
import pytest
import torch
from cuda_harness import DEVICE, EXACT, TOLERANCE, prompt

import callboard
from benchmarks.gpu.models import TINY, write_checkpoint


def test_requests_with_penalties_and_masks_agree_with_the_reference(tmp_path):
    write_checkpoint(tmp_path, TINY, torch.device("cpu"), EXACT)
    requests = [
        {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {7: 3.0}, "logprobs": 2},
        {"temperature": 1.0, "seed": 1, "top_k": 5, "allowed_token_ids": list(range(40, 50))},
    ]

    async def generate(**placement):
        results = {}

        async def one(index, options):
            results[index] = await runtime.generate(prompt(9, index), max_tokens=3, **options)

        async with (
            callboard.open_runtime(tmp_path, max_batch_tokens=16, **placement) as runtime,
            anyio.create_task_group() as tasks,
        ):
            for index, options in enumerate(requests):
                tasks.start_soon(one, index, options)
        return results

    actual = anyio.run(lambda: generate(backend="cuda", device=str(DEVICE)))
    expected = anyio.run(lambda: generate(backend="reference", device="cpu", dtype="float32"))
    assert [actual[i].token_ids for i in (0, 1)] == [expected[i].token_ids for i in (0, 1)]
    assert actual[0].logprobs == pytest.approx(expected[0].logprobs, abs=TOLERANCE[EXACT])
