"""Times speculation on real text: `python -m benchmarks.speculation`.

Each case runs beside its control, in alternating order, since a machine's speed drifts. Rates are
output tokens a second with the prefill included, and ratios are medians over those pairs.
"""

import argparse
import os
import statistics
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import anyio

import callboard
from benchmarks.markdown import table
from benchmarks.measurement import Measurement
from benchmarks.speculation_texts import CHAT, QUOTING
from benchmarks.streaming import stream_all

SUITES = ("quoting", "chat", "batch", "draft")


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[str]
    options: dict[str, Any]


def cases_of(suite: str) -> Iterator[Case]:
    greedy = {"temperature": 0, "max_tokens": 200}
    sampled = {"temperature": 0.8, "max_tokens": 96}
    full = {"temperature": 0.8, "max_tokens": 96, "ignore_eos": True}
    if suite == "quoting":
        yield from (Case(name, [prompt], greedy) for name, prompt in QUOTING.items())
    elif suite == "chat":
        for number in range(0, 20, 5):
            kind, options = ("sampled", sampled) if number % 2 else ("greedy", greedy)
            yield Case(f"chat {number}, {kind}", [CHAT[number]], options | {"max_tokens": 128})
    elif suite == "batch":
        yield Case("32 chats, sampled", CHAT, full)
        yield Case("32 chats, greedy", CHAT, full | {"temperature": 0})
    else:
        yield Case("draft model, greedy", CHAT[:1], sampled | {"temperature": 0})
        yield Case("draft model, sampled", CHAT[5:6], sampled)


@asynccontextmanager
async def open_pair(
    model: callboard.Model, speculate: bool | callboard.Model, threads: int
) -> AsyncIterator[tuple[callboard.Runtime, callboard.Runtime]]:
    settings: dict[str, Any] = {"threads": threads, "prefix_cache": False}
    async with (
        callboard.open_runtime(model, speculate=False, **settings) as plain,
        callboard.open_runtime(model, speculate=speculate, **settings) as drafting,
    ):
        for runtime in (plain, drafting):
            await runtime.generate("Warm up.", max_tokens=8)
        yield plain, drafting


def rate(measurement: Measurement) -> float:
    return sum(measurement.output_lengths) / measurement.seconds


async def compare(
    case: Case, plain: callboard.Runtime, drafting: callboard.Runtime, repeats: int
) -> list[str]:
    prompts = [await plain.tokenize([{"role": "user", "content": text}]) for text in case.prompts]
    requests = [(prompt, {**case.options, "seed": seed}) for seed, prompt in enumerate(prompts)]
    controls: list[float] = []
    trials: list[float] = []
    for repeat in range(repeats):
        for runtime, rates in [(plain, controls), (drafting, trials)][:: -1 if repeat % 2 else 1]:
            measurement = await stream_all(runtime, requests)
            rates.append(rate(measurement))
    ratios = (trial / control for trial, control in zip(trials, controls, strict=True))
    return [
        case.name,
        f"{sum(map(len, prompts))} / {sum(measurement.output_lengths)}",
        *(f"{statistics.median(rates):.0f}" for rates in (controls, trials)),
        f"{statistics.median(ratios):.3f}",
    ]


async def run(arguments: argparse.Namespace) -> None:
    model = callboard.load_model(arguments.model, device="cpu")
    rows = []
    for suite in arguments.suites:
        if suite == "draft":
            target = callboard.load_model(arguments.target, device="cpu")
            opening = open_pair(target, model, arguments.threads)
        else:
            opening = open_pair(model, True, arguments.threads)
        async with opening as runtimes:
            for case in cases_of(suite):
                rows.append(await compare(case, *runtimes, arguments.repeats))
    header = ["Case", "Tokens in / out", "Without", "With", "Ratio"]
    print(table(header, rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--target",
        default="HuggingFaceTB/SmolLM2-360M-Instruct",
        help="the larger model that --model drafts for in the draft suite",
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--loop", choices=("trio", "asyncio"), default="trio")
    arguments = parser.parse_args()
    anyio.run(run, arguments, backend=arguments.loop)


if __name__ == "__main__":
    main()
