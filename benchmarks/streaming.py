"""Drives callboard as an application would: a task for each request, reading every event."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anyio

import callboard
from benchmarks.measurement import Measurement, Timeline
from benchmarks.traffic import Visit
from benchmarks.workloads import SCHEMA, Workload

Request = tuple[list[int], dict[str, Any]]
"""A prompt's token ids and its options."""


def requests_for(workload: Workload, prompts: Sequence[list[int]]) -> list[Request]:
    options: dict[str, Any] = {
        "ignore_eos": True,
        "n": workload.choices,
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        # Left out, these would take a checkpoint's own values, which the peers do not use.
        "top_k": 0,
        "repetition_penalty": 1.0,
    }
    if workload.scores_prompt:
        options["prompt_logprobs_from"] = 0
    if workload.constrained:
        options["json_schema"] = SCHEMA
    if workload.window_tokens:
        options["window"] = callboard.SinkWindow(sinks=4, budget=workload.window_tokens)
    lengths = [visit.output_tokens // workload.turns for visit in workload.visits]
    # Choice i draws from seed + i, so the seeds are spaced to keep every stream apart.
    return [
        (prompt, {**options, "max_tokens": length, "seed": number * workload.choices})
        for number, (prompt, length) in enumerate(zip(prompts, lengths, strict=True))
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
                if not isinstance(event, callboard.Delta):
                    continue
                sequence = number, event.index
                if event.prompt_logprobs:
                    timeline.record_scores(event.prompt_logprobs)
                if "json_schema" in options:
                    timeline.constrained_texts[sequence] += event.text
                if timeline.record(sequence, len(event.token_ids), visit):
                    return

    timeline = Timeline()
    async with anyio.create_task_group() as readers:
        for number, (prompt, options) in enumerate(requests):
            readers.start_soon(read, number, prompt, options)
    return timeline.finish()
