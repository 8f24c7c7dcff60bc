"""Many requests with every kind of mishap, checked token by token: `python -m benchmarks.soak`."""

import argparse
import contextlib
import gc
import random
import threading
import time
from collections import Counter
from typing import Any

import anyio
import psutil

import callboard
from benchmarks.host import LOOPS, beside
from callboard.testing import ScriptedModel

CALLERS = 64
KINDS = 40

Case = tuple[list[int], dict[str, Any]]


def draw_cases(rng: random.Random) -> list[Case]:
    prefix = rng.choices(range(32, 127), k=48)
    return [
        (
            prefix[: rng.choice([0, 20, 48])] + rng.choices(range(32, 127), k=rng.randint(1, 12)),
            {
                "max_tokens": rng.randint(1, 24),
                "seed": seed,
                "n": rng.choice([1, 1, 1, 2]),
                "priority": rng.choice([0, 0, 1]),
                "stop": rng.choice([None, "e"]),
            },
        )
        for seed in range(KINDS)
    ]


async def run_one(
    runtime: callboard.Runtime, rng: random.Random, case: Case, expected: callboard.Result
) -> str:
    """Return how the request ended, having checked every token that it delivered."""
    prompt, options = case
    seen: list[list[int]] = [[] for _ in expected.choices]
    endings = []
    with anyio.move_on_after(rng.random() / 20 if rng.random() < 0.1 else None):
        async with runtime.stream(prompt, **options) as request:
            async for event in request:
                if isinstance(event, callboard.Delta):
                    seen[event.index] += event.token_ids
                elif isinstance(event, callboard.Finished):
                    endings.append(event)
                roll = rng.random()
                if roll < 0.01:
                    request.abort()
                elif roll < 0.03:
                    request.pause()
                    await anyio.sleep(0.002)
                    request.resume()
                elif roll < 0.05:
                    await anyio.sleep(0.01)
    whole = {ending.index for ending in endings if ending.reason != "abort"}
    assert len({ending.index for ending in endings}) == len(endings), "a choice ended twice"
    for tokens, choice in zip(seen, expected.choices, strict=True):
        wanted = choice.token_ids if choice.index in whole else choice.token_ids[: len(tokens)]
        assert tokens == wanted, "a token was lost, doubled or changed"
    return "whole" if len(whole) == len(seen) else "cancelled"


async def disturb(runtime: callboard.Runtime, rng: random.Random) -> None:
    while True:
        await anyio.sleep(0.2 if isinstance(runtime.model, ScriptedModel) else 1)
        if rng.random() < 0.5:
            await runtime.pause(rng.choice(["keep", "wait"]))
            runtime.resume()
        elif isinstance(runtime.model, ScriptedModel):
            runtime.model.fail_ticks(OSError("injected"))
        else:
            await runtime.reset()


def footprint() -> str:
    gc.collect()
    return f"{psutil.Process().memory_info().rss >> 20} MiB, {threading.active_count()} threads"


async def soak(model: callboard.Model, requests: int) -> None:
    rng = random.Random(0)
    cases, outcomes, left = draw_cases(rng), Counter[str](), iter(range(requests))
    token_bytes = max(1, model.info.state_bytes // model.info.context_length)
    async with callboard.open_runtime(model) as runtime:
        solos = [await runtime.generate(prompt, **options) for prompt, options in cases]

    async def call() -> None:
        for number in left:
            kind = rng.randrange(KINDS)
            with anyio.fail_after(120):
                outcomes[await run_one(runtime, rng, cases[kind], solos[kind])] += 1
            if number in (requests // 4, requests - 1):
                print(f"  after {number + 1:,}: {footprint()}")

    began = time.perf_counter()
    async with callboard.open_runtime(
        model, kv_cache_bytes=800 * token_bytes, host_cache_bytes=100 * token_bytes, max_backlog=4
    ) as runtime:
        async with beside(lambda: disturb(runtime, rng)), anyio.create_task_group() as callers:
            for _ in range(CALLERS):
                callers.start_soon(call)
        counts = runtime.statistics()
    left_over = counts.running + counts.waiting + counts.paused
    assert left_over + counts.pages_held + counts.host_pages_held == 0, counts
    print(
        f"  {dict(outcomes)}, {counts.retractions:,} retractions and {counts.restarts} restarts "
        f"in {time.perf_counter() - began:.0f} s"
    )


async def cycle(model: callboard.Model, cycles: int) -> None:
    for number in range(1, cycles + 1):
        with contextlib.suppress(TimeoutError), anyio.fail_after(0.01 * (number % 8)):
            async with callboard.open_runtime(model) as runtime:
                await runtime.generate("Hello", max_tokens=4)
        if number in (cycles // 4, cycles):
            print(f"  after {number}: {footprint()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scripted", type=int, default=100_000)
    parser.add_argument("--real", type=int, default=2000)
    parser.add_argument("--cycles", type=int, default=100)
    arguments = parser.parse_args()
    scripted = ScriptedModel(lambda prompt: prompt[::-1] * 3)
    for loop in LOOPS:
        print(f"Scripted requests on {loop}")
        anyio.run(soak, scripted, arguments.scripted // len(LOOPS), backend=loop)
    real = callboard.load_model(arguments.model)
    for loop in LOOPS:
        print(f"Real requests on {loop}")
        anyio.run(soak, real, arguments.real // len(LOOPS), backend=loop)
        print(f"Opening and closing on {loop}")
        anyio.run(cycle, real, arguments.cycles // len(LOOPS), backend=loop)


if __name__ == "__main__":
    main()
