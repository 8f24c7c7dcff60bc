"""What replicas gain and what a router costs: `python -m benchmarks.cluster PART`."""

import argparse
import random
import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any

import anyio

import callboard
from benchmarks.host import WORDS, read_text
from benchmarks.markdown import table
from benchmarks.streaming import requests_for, stream_all
from benchmarks.workloads import CPU_WORKLOADS
from callboard.cluster import open_cluster
from callboard.testing import ScriptedModel

ONE_THREAD: dict[str, Any] = {"threads": 1, "device": "cpu", "speculate": False}
CONVERSATIONS, TURNS = 24, 4


async def batch_rate(runtime: callboard.Runtime, runs: int, copies: int = 1) -> float:
    batch, vocabulary = CPU_WORKLOADS["batch"], runtime.model.info.vocab_size
    batch = replace(batch, requests=batch.requests * copies)
    rates = []
    for seed, workload in enumerate([batch.shortened(), *[batch] * runs]):
        run = await stream_all(runtime, requests_for(workload, workload.prompts(vocabulary, seed)))
        run.check(workload)
        rates.append(workload.counted_tokens / run.seconds)
    return statistics.median(rates[1:])


async def scaling(source: str, runs: int) -> str:
    rates = {}
    async with callboard.open_runtime(source, **ONE_THREAD) as runtime:
        rates["one runtime"] = await batch_rate(runtime, runs)
    for count in (1, 2):
        async with open_cluster(source, replicas=count, **ONE_THREAD) as cluster:
            rates[f"replicas={count}"] = await batch_rate(cluster, runs)
            if count > 1:
                rates[f"replicas={count}, a batch each"] = await batch_rate(cluster, runs, count)
    rows = [[name, f"{r:,.0f}", f"{r / rates['replicas=1']:.2f}"] for name, r in rates.items()]
    return table(["`batch`, one thread each", "tokens/s", "times one replica"], rows)


async def prefix_hits(runtime: callboard.Runtime) -> int:
    """Conversations of uneven turns under one system prompt, with no session to guide routing."""
    hits = 0

    async def converse(number: int) -> None:
        nonlocal hits
        draws, tokens = random.Random(number), list(range(1000, 1064))
        for _ in range(TURNS):
            tokens += draws.choices(range(1000, 9000), k=draws.randint(16, 80))
            length = draws.randint(8, 32)
            result = await runtime.generate(tokens, max_tokens=length, ignore_eos=True, seed=number)
            tokens += result.token_ids
            hits += result.usage.cached_tokens

    async with anyio.create_task_group() as tasks:
        for number in range(CONVERSATIONS):
            tasks.start_soon(converse, number)
    return hits


async def routing(source: str, runs: int) -> str:
    async with callboard.open_runtime(source, device="cpu") as runtime:
        control = await prefix_hits(runtime)
    rows = [["one runtime", f"{control:,}", "", ""]]
    for count in (2, 4):
        async with open_cluster(source, replicas=count, **ONE_THREAD) as cluster:
            hits = await prefix_hits(cluster)
            shares = " ".join(str(each.requests) for each in cluster.replica_statistics())
        rows.append([f"replicas={count}", f"{hits:,}", f"{hits / control:.1%}", shares])
    title = f"{CONVERSATIONS} conversations of {TURNS} turns"
    return table([title, "cached tokens", "of one runtime's", "requests of each"], rows)


async def router(source: str, runs: int) -> str:
    """This process's CPU time, Ray's threads included, with a replica that computes nothing."""

    async def cost(streams: int, work: Any) -> tuple[float, int]:
        samples = []
        for _ in range(runs):
            start, passes = time.process_time(), cluster.statistics().forward_passes
            async with anyio.create_task_group() as tasks:
                for number in range(streams):
                    tasks.start_soon(work, number)
            ticks = cluster.statistics().forward_passes - passes
            samples.append((time.process_time() - start, ticks))
        return statistics.median_low(samples)

    async def stream(number: int) -> None:
        assert await read_text(cluster, "x") == "".join(WORDS)

    async def ask_often(number: int) -> None:
        for _ in range(20):
            await cluster.generate([number, *range(1023)], max_tokens=1)

    model = partial(ScriptedModel, WORDS, tick_seconds=0.005)
    async with open_cluster(model, speculate=False, max_batch_tokens=2**16) as cluster:
        seconds, ticks = await cost(1, stream)
        tick = seconds / ticks
        seconds, ticks = await cost(128, stream)
        token = (seconds - ticks * tick) / (128 * len(WORDS))
        seconds, ticks = await cost(32, ask_often)
        request = (seconds - ticks * tick) / (32 * 20)
    costs = {
        "One tick of one replica": tick,
        "One token, streamed as text": token,
        "One request of 1,024 token ids": request,
    }
    return table(["", "Router's CPU time"], [[k, f"{v * 1e6:,.0f} µs"] for k, v in costs.items()])


def main() -> None:
    parts = {part.__name__: part for part in (scaling, routing, router)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--loop", choices=("asyncio", "trio"), default="asyncio")
    arguments = parser.parse_args()
    print(anyio.run(parts[arguments.part], arguments.model, arguments.runs, backend=arguments.loop))


if __name__ == "__main__":
    main()
