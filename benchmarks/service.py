"""What HTTP and batch files cost beside the library, and what hang-ups leave behind.

python -m benchmarks.service rates
python -m benchmarks.service hang-ups
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import anyio
import httpx
import psutil

import callboard
from benchmarks.markdown import table
from benchmarks.measurement import Measurement
from benchmarks.streaming import Request, requests_for, stream_all
from benchmarks.workloads import CPU_WORKLOADS

WORKLOAD = CPU_WORKLOADS["batch"]
CONNECTIONS, AT_ONCE = 1000, 50


def command(model: str, *arguments: object) -> list[str]:
    # Random prompts make a model loop, which flatters speculation.
    flags = ["--model", model, "--no-speculate"]
    return [sys.executable, "-m", "callboard", *map(str, arguments), *flags]


@contextmanager
def serving(model: str, *arguments: object) -> Iterator[tuple[psutil.Process, int]]:
    serve = command(model, "serve", "--port", 0, *arguments)
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            found = next(filter(None, (re.search(r":(\d+)/v1$", line) for line in process.stderr)))
            yield psutil.Process(process.pid), int(found[1])
        finally:
            process.terminate()
            process.communicate()


def client(port: int) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)


async def over_http(port: int, requests: Sequence[Request], stream: bool) -> Measurement:
    """The client opens a connection for each request, and parses every event."""
    lengths: list[int] = []

    async def ask(prompt: list[int], options: dict[str, object]) -> None:
        body = {"prompt": prompt, "stream": stream, "stream_options": {"include_usage": True}}
        async with http.stream("POST", "/v1/completions", json=body | options) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if line.endswith("}"):
                    last = json.loads(line.removeprefix("data: "))
        lengths.append(last["usage"]["completion_tokens"])

    async with client(port) as http:
        start = time.perf_counter()
        async with anyio.create_task_group() as tasks:
            for request in requests:
                tasks.start_soon(ask, *request)
        return Measurement(time.perf_counter() - start, lengths)


def through_files(model: str, requests: Sequence[Request]) -> Measurement:
    """A new process, timed from when its progress bar appears until its closing line."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("".join(json.dumps({"prompt": p, **o}) + "\n" for p, o in requests))
        run = command(model, "batch", source, target)
        with subprocess.Popen(run, stderr=subprocess.PIPE) as process:
            assert process.stderr
            while process.stderr.read(1) not in (b"\r", b""):
                pass
            start = time.perf_counter()
            next(line for line in process.stderr if b"answered" in line)
            seconds = time.perf_counter() - start
        records = map(json.loads, target.read_text().splitlines())
        return Measurement(seconds, [record["usage"]["output_tokens"] for record in records])


async def rates(model: str, port: int, rounds: int) -> str:
    """The ways take turns, so that a machine's drift falls on all alike."""
    async with callboard.open_runtime(model, speculate=False) as runtime:
        ways = {
            "library": lambda requests: stream_all(runtime, requests),
            "HTTP, streamed": lambda requests: over_http(port, requests, stream=True),
            "HTTP, whole": lambda requests: over_http(port, requests, stream=False),
            "callboard batch": lambda r: anyio.to_thread.run_sync(through_files, model, r),
        }
        vocabulary, seeds = runtime.model.info.vocab_size, iter(range(10**6))
        warm_up = WORKLOAD.shortened()
        for name in ("library", "HTTP, streamed"):
            await ways[name](requests_for(warm_up, warm_up.prompts(vocabulary, next(seeds))))
        measured: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name, way in ways.items():
                run = await way(requests_for(WORKLOAD, WORKLOAD.prompts(vocabulary, next(seeds))))
                run.check(WORKLOAD)
                measured[name].append(WORKLOAD.counted_tokens / run.seconds)
    medians = {name: statistics.median(runs) for name, runs in measured.items()}
    return table(
        ["Way in", "Tokens/s", "Of the library's", "Rounds"],
        [
            [
                name,
                f"{median:.0f}",
                f"{median / medians['library']:.0%}",
                " ".join(f"{rate:.0f}" for rate in measured[name]),
            ]
            for name, median in medians.items()
        ],
    )


async def hang_up(port: int, draws: random.Random) -> None:
    """In mid-upload, in the queue, in the prefill or in mid-answer."""
    text = " ".join(str(draws.random()) for _ in range(3))
    route, fields = draws.choice(
        [
            ("chat/completions", {"messages": [{"role": "user", "content": text}]}),
            ("completions", {"prompt": text}),
            ("responses", {"input": text}),
        ]
    )
    body = json.dumps(fields | {"ignore_eos": True, "stream": draws.random() < 0.5})
    data = (
        f"POST /v1/{route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        f"content-length: {len(body)}\r\n\r\n{body}"
    ).encode()
    async with await anyio.connect_tcp("127.0.0.1", port) as stream:
        await stream.send(data[: draws.randrange(1, len(data))] if draws.random() < 0.1 else data)
        await anyio.sleep(draws.expovariate(5))


async def hang_ups(server: psutil.Process, port: int, rounds: int) -> str:
    draws, rows = random.Random(0), []
    counts = ["requests_total", "tokens_generated_total", "running", "waiting", "pages_held"]

    async def keep_hanging_up() -> None:
        for _ in range(CONNECTIONS // AT_ONCE):
            await hang_up(port, draws)

    idle_files = server.num_fds()
    for finished in range(1, rounds + 1):
        async with anyio.create_task_group() as tasks:
            for _ in range(AT_ONCE):
                tasks.start_soon(keep_hanging_up)
        with anyio.move_on_after(15):  # A connection's task holds its socket until it ends.
            while server.num_fds() > idle_files:  # noqa: ASYNC110
                await anyio.sleep(0.1)
        left, memory = server.num_fds() - idle_files, server.memory_info().rss / 2**20
        async with client(port) as http:
            metrics = (await http.get("/metrics")).text
        values = dict(re.findall(r"^callboard_(\w+) (\d+)", metrics, re.MULTILINE))
        rows.append(
            [
                str(finished * CONNECTIONS),
                *map(values.__getitem__, counts),
                str(left),
                f"{memory:.1f}",
            ]
        )
    return table(["Hang-ups", *counts, "Sockets left", "Resident MiB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("measure", choices=["rates", "hang-ups"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.measure == "rates":
        with serving(arguments.model) as (_, port):
            print(anyio.run(rates, arguments.model, port, arguments.rounds))
    else:
        # A small cache is full after one round, so that its filling does not look like a leak.
        with serving(arguments.model, "--kv-cache-gib", 0.125) as (server, port):
            print(anyio.run(hang_ups, server, port, arguments.rounds))


if __name__ == "__main__":
    main()
