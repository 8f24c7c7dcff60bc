"""Reading far past the context with a window: `python -m benchmarks.window`."""

import argparse
import math
import random
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import anyio
import psutil

import callboard
from benchmarks.host import beside
from benchmarks.markdown import table
from benchmarks.prose import real_text

WINDOWS = {"4 sinks": callboard.SinkWindow(4, 1024), "no sinks": callboard.SinkWindow(0, 1024)}
STRETCH = 5000


def perplexity(logprobs: Sequence[float]) -> float:
    return math.exp(-statistics.fmean(logprobs))


async def score(
    runtime: callboard.Runtime,
    ids: list[int],
    first: int = 0,
    window: callboard.SinkWindow | None = None,
) -> list[float]:
    """The logprob of each token after the one at `first`."""
    result = await runtime.generate(ids, max_tokens=0, prompt_logprobs_from=first, window=window)
    return [logprob for logprob in result.prompt_logprobs or () if logprob is not None]


async def read(
    runtime: callboard.Runtime, ids: list[int], window: callboard.SinkWindow
) -> tuple[list[float], list[str]]:
    """The text's logprobs, and a row of figures that sets its second tenth against its last."""
    marks: list[tuple[float, int, int]] = []
    start = runtime.statistics().tokens_computed

    async def watch() -> None:
        while True:
            counts = runtime.statistics()
            if counts.tokens_computed - start >= len(marks) * len(ids) // 10:
                marks.append((time.perf_counter(), counts.pages_held, process.memory_info().rss))
            await anyio.sleep(0.05)

    process, began = psutil.Process(), time.perf_counter()
    async with beside(watch):
        logprobs = await score(runtime, ids, window=window)
    rate = len(ids) / (time.perf_counter() - began)
    return logprobs, [
        f"{perplexity(logprobs):.2f}",
        f"{rate:,.0f}",
        f"{marks[2][0] - marks[1][0]:.1f} / {marks[9][0] - marks[8][0]:.1f}",
        f"{marks[1][1]} / {marks[9][1]}",
        f"{marks[1][2] >> 20} / {marks[9][2] >> 20}",
    ]


async def compare_with_recomputing(
    runtime: callboard.Runtime, ids: list[int], logprobs: list[float], samples: int
) -> None:
    window = WINDOWS["4 sinks"]
    positions = random.Random(0).sample(range(window.budget + 1, len(ids)), samples)
    began, fresh = time.perf_counter(), []
    for position in positions:
        kept = [ids[p] for p in window.kept(position)]
        fresh += await score(runtime, [*kept, ids[position]], first=len(kept) - 1)
    rate = samples / (time.perf_counter() - began)
    windowed = [logprobs[position - 1] for position in positions]
    spread = statistics.stdev(a - b for a, b in zip(windowed, fresh, strict=True))
    decoding = await runtime.generate(ids[:2048], window=window, max_tokens=200, ignore_eos=True)
    print(
        f"At {samples} random positions, perplexity is {perplexity(windowed):.2f} with the window "
        f"and {perplexity(fresh):.2f} recomputed (standard error {spread / samples**0.5:.1%})."
        f"\nRecomputing does {rate:.1f} tokens/s. Drawing one token at a time with the window does "
        f"{199 / (decoding.timings.decode or math.nan):.0f}."
    )


def draw_chart(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 3), layout="constrained")
    for name, logprobs in curves.items():
        starts = range(0, len(logprobs), STRETCH)
        values = [perplexity(logprobs[start : start + STRETCH]) for start in starts]
        axes.plot([start + STRETCH for start in starts], values, marker=".", label=name)
    axes.set(xlabel="tokens read", ylabel=f"perplexity of each {STRETCH:,}", yscale="log")
    axes.legend(title="budget of 1,024")
    figure.savefig(path, metadata={"Date": None})


async def main(arguments: argparse.Namespace) -> None:
    async with callboard.open_runtime(
        arguments.model, prefix_cache=False, speculate=False
    ) as runtime:
        ids = (await runtime.tokenize(real_text()))[: arguments.tokens]
        runs = {name: await read(runtime, ids, window) for name, window in WINDOWS.items()}
        header = ["Perplexity", "Tokens/s", "Seconds a tenth", "Pages held", "Resident MiB"]
        rows = [[name, *figures] for name, (_, figures) in runs.items()]
        print(table([f"{len(ids):,} tokens, early / late", *header], rows))
        await compare_with_recomputing(runtime, ids, runs["4 sinks"][0], arguments.samples)
    if arguments.chart:
        draw_chart({name: logprobs for name, (logprobs, _) in runs.items()}, arguments.chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--samples", type=int, default=200, help="positions to recompute")
    parser.add_argument("--chart", type=Path, help="an SVG file to write; needs matplotlib")
    anyio.run(main, parser.parse_args())
