"""Drives callboard as an application would: a task for each request, reading every event."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import anyio

import callboard
from benchmarks.measurement import Measurement, Timeline
from benchmarks.traffic import Visit
from benchmarks.workloads import Workload

Request = tuple[list[int], dict[str, Any]]
"""A prompt's token ids and its options."""


def requests_for(workload: Workload, prompts: Sequence[list[int]]) -> list[Request]:
    options = {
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
        (prompt, {**options, "max_tokens": visit.output_tokens, "seed": number * workload.choices})
        for number, (prompt, visit) in enumerate(zip(prompts, itertools.cycle(workload.visits)))
    ]


async def stream_all(
    runtime: callboard.Runtime, requests: Sequence[Request], visits: Sequence[Visit] = ()
) -> Measurement:
    """Submit the requests, at once unless they have visits, and time their tokens as they come."""

    async def read(number: int, prompt: list[int], options: dict[str, Any]) -> None:
        visit = visits[number] if visits else None
        if visit:
            await anyio.sleep(timeline.seconds_until(visit))
        async with runtime.stream(prompt, **options) as request:
            async for event in request:
                if isinstance(event, callboard.Delta) and timeline.record(
                    (number, event.index), len(event.token_ids), visit
                ):
                    return

    timeline = Timeline()
    async with anyio.create_task_group() as readers:
        for number, (prompt, options) in enumerate(requests):
            readers.start_soon(read, number, prompt, options)
    return timeline.finish()
