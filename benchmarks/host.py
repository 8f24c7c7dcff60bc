"""What a runtime and the program around it cost each other: `python -m benchmarks.host`."""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import anyio
import anyio.lowlevel

import callboard
from benchmarks.markdown import table
from benchmarks.streaming import requests_for, stream_all
from benchmarks.workloads import CPU_WORKLOADS
from callboard.testing import ScriptedModel

LOOPS = ("trio", "asyncio")
STREAMS = 256
WORDS = [f" word{i}" for i in range(400)]
BUSY_SLICES = {"0.1 ms": 0.0001, "1 ms": 0.001, "5 ms": 0.005}
STALL_ROUNDS = 3
LONG_TEXT = "lorem ipsum " * 420_000
FIELDS = {f"field{i}": {"type": "string"} for i in range(3000)}
WIDE_SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}


async def median_seconds(work: Callable[[], Awaitable[object]], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        await work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


async def read_text(runtime: callboard.Runtime, prompt: str) -> str:
    async with runtime.stream(prompt) as request:
        return "".join([e.text async for e in request if isinstance(e, callboard.Delta)])


async def actor_rate() -> float:
    """Tokens a second through the scheduler and the actors, with an engine that takes no time."""

    async def read_checked() -> None:
        assert await read_text(runtime, "x") == "".join(WORDS)

    async def read_all() -> None:
        async with anyio.create_task_group() as readers:
            for _ in range(STREAMS):
                readers.start_soon(read_checked)

    async with callboard.open_runtime(ScriptedModel(WORDS)) as runtime:
        return STREAMS * len(WORDS) / await median_seconds(read_all, 3)


async def frozen_actor_rate() -> float:
    gc.freeze()
    try:
        return await actor_rate()
    finally:
        gc.unfreeze()


async def scripted_test() -> None:
    async with callboard.open_runtime(ScriptedModel("a" * 100)) as runtime:
        assert len(await read_text(runtime, "x")) == 100


@contextlib.asynccontextmanager
async def beside(task: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(task)
        yield
        tasks.cancel_scope.cancel()


async def keep_loop_busy(slice_seconds: float) -> None:
    while True:
        until = time.perf_counter() + slice_seconds
        while time.perf_counter() < until:
            pass
        await anyio.lowlevel.checkpoint()


async def longest_gap(work: Awaitable[object]) -> float:
    """The longest that a task which sleeps for 10 ms at a time has to wait."""
    gaps: list[float] = []

    async def tick() -> None:
        while True:
            start = time.perf_counter()
            await anyio.sleep(0.01)
            gaps.append(time.perf_counter() - start)

    async with beside(tick):
        await anyio.lowlevel.checkpoint()
        await work
        await anyio.sleep(0.02)
    return max(gaps)


async def measure_costs(model: callboard.Model) -> dict[str, str]:
    rows = {
        "The same, with torch's objects for the garbage collector to walk": (
            f"{await actor_rate():,.0f} tokens/s"
        ),
        "The same, after `gc.freeze()`": f"{await frozen_actor_rate():,.0f} tokens/s",
        "Open, stream 100 scripted tokens, close": (
            f"{await median_seconds(scripted_test, 21) * 1e3:.1f} ms"
        ),
    }

    async with callboard.open_runtime(model, speculate=False, prefix_cache=False) as runtime:
        solo = CPU_WORKLOADS["solo"]
        answer = partial(
            stream_all, runtime, requests_for(solo, solo.prompts(model.info.vocab_size, 0))
        )
        for name, seconds in BUSY_SLICES.items():
            quiet = await median_seconds(answer, 1)
            async with beside(partial(keep_loop_busy, seconds)):
                busy = await median_seconds(answer, 1)
            rows[f"`solo` beside a loop busy in slices of {name}"] = (
                f"{busy / quiet:.2f} times as long"
            )

        await anyio.sleep(0.1)
        before = time.process_time()
        await anyio.sleep(1)
        rows["CPU time of an idle second"] = f"{(time.process_time() - before) * 1e3:.1f} ms"
    return rows


async def measure_stalls(source: str) -> dict[str, str]:
    """Each is the worst of a few rounds. A model must have been loaded before, for the imports."""

    async def load() -> None:
        async with callboard.open_runtime(source):
            pass

    gaps: dict[str, list[float]] = {}
    for _ in range(STALL_ROUNDS):
        async with callboard.open_runtime(source, speculate=False) as runtime:
            generate = partial(runtime.generate, max_tokens=1)
            stalls = {
                "loading": load,
                "a 5 MB prompt, truncated": partial(generate, LONG_TEXT, truncate_prompt_tokens=9),
                "tokenizing all of it": partial(runtime.tokenize, LONG_TEXT),
                "a model's first constraint": partial(generate, "?", json_object=True),
                "a schema of 3,000 properties": partial(generate, "?", json_schema=WIDE_SCHEMA),
                "a 4,000-token prefill": partial(generate, range(4000)),
            }
            for name, work in stalls.items():
                gaps.setdefault(name, []).append(await longest_gap(work()))
    return {f"Longest 10 ms sleep during {k}": f"{max(v) * 1e3:.0f} ms" for k, v in gaps.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--stalls", action="store_true", help="only how long the loop is held up")
    arguments = parser.parse_args()
    columns: list[dict[str, str]] = [{} for _ in LOOPS]
    for loop, column in zip(LOOPS, columns, strict=True) if not arguments.stalls else ():
        rate = anyio.run(actor_rate, backend=loop)  # Before torch is imported.
        column[f"Actors alone, {STREAMS} streams with text"] = f"{rate:,.0f} tokens/s"
    model = callboard.load_model(arguments.model)
    for loop, column in zip(LOOPS, columns, strict=True):
        if not arguments.stalls:
            column |= anyio.run(measure_costs, model, backend=loop)
        column |= anyio.run(measure_stalls, arguments.model, backend=loop)
    print(table(["", *LOOPS], [[name, *(each[name] for each in columns)] for name in columns[0]]))


if __name__ == "__main__":
    main()
