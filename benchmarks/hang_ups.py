"""What dropped connections leave behind in a server: `python -m benchmarks.hang_ups`."""

import argparse
import json
import random
import re

import anyio
import psutil

from benchmarks.commands import client, serving
from benchmarks.markdown import table

CONNECTIONS, AT_ONCE = 1000, 50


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # A small cache is full after one round, so that its filling does not look like a leak.
    with serving("--model", arguments.model, "--kv-cache-gib", 0.125) as (pid, port):
        print(anyio.run(hang_ups, psutil.Process(pid), port, arguments.rounds))


if __name__ == "__main__":
    main()
