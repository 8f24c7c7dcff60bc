"""Times speculation and constraints on real text: `python -m benchmarks.speculation`.

Each case runs beside its control, in alternating order, since a machine's speed drifts. Rates are
output tokens a second with the prefill included, and ratios are medians over those pairs.
"""

import argparse
import os
import statistics
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio

import callboard
from benchmarks.cpu.engines.llama_cpp import LlamaCpp
from benchmarks.cpu.settings import Settings
from benchmarks.markdown import cell, table
from benchmarks.measurement import Measurement
from benchmarks.speculation_texts import ARTICLE_SCHEMA, CHAT, QUOTING
from benchmarks.streaming import stream_all
from benchmarks.workloads import Workload

SUITES = ("quoting", "chat", "batch", "schema", "draft")


@dataclass(frozen=True)
class Case:
    name: str
    prompts: list[str]
    options: dict[str, Any]
    constraint: dict[str, Any] = field(default_factory=dict)
    """If there is one, it is what the control lacks. Otherwise that is speculation."""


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
    elif suite == "schema":
        yield Case("32 under a schema", CHAT, full, {"json_schema": ARTICLE_SCHEMA})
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
            await runtime.generate("Warm up.", max_tokens=8, json_object=True)
        yield plain, drafting


def rate(measurement: Measurement) -> float:
    return sum(measurement.output_lengths) / measurement.seconds


async def compare(
    case: Case,
    plain: callboard.Runtime,
    drafting: callboard.Runtime,
    peer: LlamaCpp | None,
    repeats: int,
) -> list[str]:
    prompts = [await plain.tokenize([{"role": "user", "content": text}]) for text in case.prompts]
    controls: list[float] = []
    trials: list[float] = []
    peers: list[float] = []
    # Drafts are kept out of a constraint's cost: JSON repeats itself, and they would hide it.
    sides = [
        (plain, {}, controls),
        (plain if case.constraint else drafting, case.constraint, trials),
    ]
    for repeat in range(repeats):
        for runtime, constraint, rates in sides[:: -1 if repeat % 2 else 1]:
            requests = [
                (p, {**case.options, **constraint, "seed": i}) for i, p in enumerate(prompts)
            ]
            measurement = await stream_all(runtime, requests)
            rates.append(rate(measurement))
        if peer:
            workload = Workload(case.name, 1, len(prompts[0]), measurement.output_lengths[0])
            if not peers:
                peer.warm_up(workload)
            peers.append(rate(peer.run(workload, prompts)))
    return [
        case.name,
        f"{sum(map(len, prompts))} / {sum(measurement.output_lengths)}",
        *(cell(statistics.median(rates), "{:.0f}") for rates in (controls, trials)),
        cell(median_ratio(trials, controls), "{:.3f}"),
        cell(statistics.median(peers) if peers else None, "{:.0f}"),
        cell(median_ratio(trials, peers) if peers else None, "{:.2f}"),
    ]


def median_ratio(these: list[float], those: list[float]) -> float:
    return statistics.median(this / that for this, that in zip(these, those, strict=True))


def llama_cpp(arguments: argparse.Namespace, model: callboard.Model) -> LlamaCpp:
    return LlamaCpp(
        Settings(
            model_folder=arguments.model,
            vocabulary_size=model.info.vocab_size,
            context_tokens=model.info.context_length,
            threads=arguments.threads,
            loop=arguments.loop,
            llama_bench=arguments.llama_bench,
            gguf=arguments.gguf,
            vllm_python=None,
            vllm_eager=False,
        )
    )


async def run(arguments: argparse.Namespace) -> None:
    model = callboard.load_model(arguments.model, device="cpu")
    rows = []
    for suite in arguments.suites:
        peer = llama_cpp(arguments, model) if suite == "quoting" and arguments.gguf else None
        if suite == "draft":
            target = callboard.load_model(arguments.target, device="cpu")
            opening = open_pair(target, model, arguments.threads)
        else:
            opening = open_pair(model, True, arguments.threads)
        async with opening as runtimes:
            for case in cases_of(suite):
                rows.append(await compare(case, *runtimes, peer, arguments.repeats))
    header = ["Case", "Tokens in / out", "Without", "With", "Ratio", "llama.cpp", "Ratio to it"]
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
    parser.add_argument("--llama-bench", help="the path of llama-batched-bench")
    parser.add_argument("--gguf", help="--model as a GGUF file, for llama.cpp")
    arguments = parser.parse_args()
    if bool(arguments.llama_bench) != bool(arguments.gguf):
        parser.error("--llama-bench and --gguf go together")
    anyio.run(run, arguments, backend=arguments.loop)


if __name__ == "__main__":
    main()
