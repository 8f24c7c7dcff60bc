"""Drives callboard as an application would: a task for each request, reading every event."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anyio

import callboard
from benchmarks.measurement import Measurement, Timeline
from benchmarks.workloads import Workload

Request = tuple[list[int], dict[str, Any]]
"""A prompt's token ids and its options."""


def requests_for(workload: Workload, prompts: Sequence[list[int]]) -> list[Request]:
    options = {
        "max_tokens": workload.output_tokens,
        "ignore_eos": True,
        "n": workload.choices,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        # Left out, these would take a checkpoint's own values, which the peers do not use.
        "top_k": 0,
        "repetition_penalty": 1.0,
    }
    # Choice i draws from seed + i, so the seeds are spaced to keep every stream apart.
    return [
        (prompt, {**options, "seed": number * workload.choices})
        for number, prompt in enumerate(prompts)
    ]


async def stream_all(runtime: callboard.Runtime, requests: Sequence[Request]) -> Measurement:
    """Submit the requests at once and time their tokens as the readers receive them."""

    async def read(number: int, prompt: list[int], options: dict[str, Any]) -> None:
        async with runtime.stream(prompt, **options) as request:
            async for event in request:
                if isinstance(event, callboard.Delta):
                    timeline.record((number, event.index), len(event.token_ids))

    timeline = Timeline()
    async with anyio.create_task_group() as readers:
        for number, (prompt, options) in enumerate(requests):
            readers.start_soon(read, number, prompt, options)
    return timeline.finish()
