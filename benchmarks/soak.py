"""Many requests with every kind of mishap, checked token by token: `python -m benchmarks.soak`."""

import argparse
import gc
import random
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import anyio
import psutil

import callboard
from benchmarks.host import LOOPS, beside
from callboard.testing import ScriptedModel
from callboard_runtime.engine.engine import Engine
from callboard_runtime.scheduling.plan import TickResult

CALLERS = 64
KINDS = 40
SLACK_MIB = 32
"""For the allocator, which does not give back all that is freed."""
SLACK_THREADS = 4
"""The threads for text start as they are needed."""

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
    """Return how the request ended, having checked all that it delivered."""
    prompt, options = case
    deltas: list[list[callboard.Delta]] = [[] for _ in expected.choices]
    endings, outcome = [], "whole"
    with anyio.move_on_after(rng.random() / 20 if rng.random() < 0.1 else None) as patience:
        if rng.random() < 0.2:
            assert (await runtime.generate(prompt, **options)).choices == expected.choices
            return outcome
        async with runtime.stream(prompt, **options) as request:
            async for event in request:
                if isinstance(event, callboard.Delta):
                    deltas[event.index].append(event)
                elif isinstance(event, callboard.Finished):
                    endings.append(event)
                roll = rng.random()
                if roll < 0.01:
                    request.abort()
                    outcome = "aborted by its caller"
                elif roll < 0.03:
                    request.pause()
                    await anyio.sleep(0.002)
                    request.resume()
                elif roll < 0.05:
                    await anyio.sleep(0.01)
    if patience.cancelled_caught:
        outcome = "cancelled"
    reasons = {ending.index: ending.reason for ending in endings}
    assert len(reasons) == len(endings), "a choice ended twice"
    assert len(reasons) == len(deltas) or outcome == "cancelled", "a choice did not end"
    for choice, seen in zip(expected.choices, deltas, strict=True):
        tokens = [token for delta in seen for token in delta.token_ids]
        text, reason = "".join(delta.text for delta in seen), reasons.get(choice.index, "abort")
        if outcome == "whole" or reason != "abort":
            assert (tokens, text, reason) == (choice.token_ids, choice.text, choice.finish_reason)
        assert tokens == choice.token_ids[: len(tokens)], "a token was lost, doubled or changed"
        assert choice.text.startswith(text), "text was lost, doubled or changed"
    return outcome


async def disturb(runtime: callboard.Runtime, rng: random.Random) -> None:
    faults: list[Exception] = []
    collect, tokens_at_last_fault = Engine.collect, 0

    def collect_or_fail(engine: Engine) -> TickResult:
        if faults:
            raise faults.pop()
        return collect(engine)

    with patch.object(Engine, "collect", collect_or_fail):
        while True:
            await anyio.sleep(0.2 if isinstance(runtime.model, ScriptedModel) else 1)
            roll, tokens = rng.random(), runtime.statistics().tokens_generated
            if roll < 0.4:
                await runtime.pause(rng.choices(["keep", "wait", "abort"], [5, 5, 1])[0])
                runtime.resume()
            elif roll < 0.6:
                await runtime.reset()
            elif tokens > tokens_at_last_fault:  # Or the runtime would rightly give up.
                faults[:], tokens_at_last_fault = [OSError("injected")], tokens


class Footprint:
    """Taken a quarter of the way through, once caches have filled, and again at the end."""

    def __init__(self) -> None:
        self._first: tuple[int, int] | None = None

    def take(self, done: int) -> None:
        gc.collect()
        process = psutil.Process()
        mebibytes, threads = process.memory_info().rss >> 20, process.num_threads()
        print(f"  after {done:,}: {mebibytes} MiB, {threads} threads")
        self._first = self._first or (mebibytes, threads)
        assert mebibytes <= self._first[0] + SLACK_MIB, "memory has grown"
        assert threads <= self._first[1] + SLACK_THREADS, "threads have piled up"


async def soak(model: callboard.Model, requests: int) -> None:
    rng, footprint = random.Random(0), Footprint()
    cases, outcomes = draw_cases(rng), Counter[str]()
    token_bytes = max(1, model.info.state_bytes // model.info.context_length)
    async with callboard.open_runtime(model) as runtime:
        solos = [await runtime.generate(prompt, **options) for prompt, options in cases]

    async def call(numbers: Iterator[int]) -> None:
        for _ in numbers:
            kind = rng.randrange(KINDS)
            try:
                with anyio.fail_after(120):
                    outcomes[await run_one(runtime, rng, cases[kind], solos[kind])] += 1
            except callboard.Aborted as error:
                if error.reason != "the runtime was paused":
                    raise
                outcomes["aborted by a pause"] += 1

    began = time.perf_counter()
    async with callboard.open_runtime(
        model, kv_cache_bytes=800 * token_bytes, host_cache_bytes=100 * token_bytes, max_backlog=4
    ) as runtime:
        for count in requests // 4, requests - requests // 4:
            numbers = iter(range(count))
            async with beside(lambda: disturb(runtime, rng)), anyio.create_task_group() as callers:
                for _ in range(CALLERS):
                    callers.start_soon(call, numbers)
            counts = runtime.statistics()
            left_over = counts.running + counts.waiting + counts.paused
            assert left_over + counts.pages_held + counts.host_pages_held == 0, counts
            await runtime.reset()  # Which waits for any restart that is under way.
            footprint.take(outcomes.total())
    print(
        f"  {dict(outcomes)}, {counts.retractions:,} retractions and {counts.restarts} restarts "
        f"in {time.perf_counter() - began:.0f} s"
    )
    assert min(counts.retractions, counts.restarts) or requests < 1000, "a mishap never happened"


async def cycle(model: callboard.Model, cycles: int) -> None:
    """Every other one is cancelled: as it opens, or in the middle of its request."""
    footprint = Footprint()
    for number in range(1, cycles + 1):
        checked = number in (cycles // 4, cycles)
        with anyio.move_on_after(0.005 * (number % 16 - 1) if number % 2 and not checked else None):
            async with callboard.open_runtime(model) as runtime:
                await runtime.generate("Hello", max_tokens=16, ignore_eos=True)
        if checked:
            footprint.take(number)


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
