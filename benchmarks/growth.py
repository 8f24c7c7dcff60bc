"""Time and memory at the usual size of a job, and at ten times it: `python -m benchmarks.growth`.

Each run has a new process. Memory is its resident peak during the job, less what it began with.
Python's collector seldom walks a small heap whole, so the table also gives growth without its time.
"""

import argparse
import contextlib
import gc
import importlib
import io
import json
import multiprocessing
import os
import random
import re
import resource
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anyio
import anyio.to_thread
import hypercorn

import callboard
from benchmarks.markdown import table
from callboard.asgi import create_app
from callboard.cli import app as command
from callboard.testing import ScriptedModel, tiny_model

WORDS = [f" word{i}" for i in range(200)]
SHORT = WORDS[:8]


@dataclass
class Trial:
    size: int
    loop: str
    model: str
    folder: Path
    work: int = 0
    """How large the job is, where that is not in proportion to `size`."""
    seconds: float = 0
    collecting: float = 0
    """How many of the seconds went to the garbage collector."""
    mebibytes: float = 0

    @contextlib.contextmanager
    def measured(self) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before, start = _peak_mebibytes(), time.perf_counter()
        gc.callbacks.append(self._time_collection)
        yield
        gc.callbacks.remove(self._time_collection)
        self.seconds, self.mebibytes = time.perf_counter() - start, _peak_mebibytes() - before

    def _time_collection(self, phase: str, details: object) -> None:
        self.collecting += time.perf_counter() * (-1 if phase == "start" else 1)


def _peak_mebibytes() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


async def together(count: int, task: Callable[[int], Awaitable[None]]) -> None:
    async with anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(task, number)


async def queued(trial: Trial, prefix: str = "", priorities: int = 0, real: bool = False) -> None:
    draws = random.Random(0)

    async def ask(number: int) -> None:
        priority = draws.randint(-priorities, priorities)
        result = await runtime.generate(
            f"{prefix}{number}", max_tokens=len(SHORT), ignore_eos=True, priority=priority
        )
        assert len(result.token_ids) == len(SHORT)

    async with callboard.open_runtime(tiny_model() if real else ScriptedModel(SHORT)) as runtime:
        await ask(0)
        with trial.measured():
            await together(trial.size, ask)


async def cancelled(trial: Trial) -> None:
    async with callboard.open_runtime(ScriptedModel(manual=True)) as runtime:
        with trial.measured():
            async with anyio.create_task_group() as tasks:
                for number in range(trial.size):
                    tasks.start_soon(runtime.generate, str(number))
                while runtime.statistics().requests < trial.size:  # noqa: ASYNC110
                    await anyio.sleep(0.001)
                tasks.cancel_scope.cancel()
        assert not runtime.statistics().waiting


async def read_text(request: callboard.Request) -> str:
    async with request:
        return "".join([e.text async for e in request if isinstance(e, callboard.Delta)])


async def streams(trial: Trial) -> None:
    async def read(number: int) -> None:
        assert await read_text(runtime.stream(str(number))) == "".join(WORDS)

    async with callboard.open_runtime(ScriptedModel(WORDS), max_running=trial.size) as runtime:
        with trial.measured():
            await together(trial.size, read)


@contextlib.asynccontextmanager
async def serving(runtime: callboard.Runtime, loop: str) -> AsyncIterator[int]:
    """Hypercorn in this process. Yields its port."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    port, config, closing = listener.getsockname()[1], hypercorn.Config(), anyio.Event()
    config.bind, config.backlog, config.errorlog = [f"fd://{listener.detach()}"], 2048, None
    serve = importlib.import_module(f"hypercorn.{loop}").serve
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(serve, create_app(runtime), config, shutdown_trigger=closing.wait))
        yield port
        closing.set()


async def http_streams(trial: Trial) -> None:
    async def read(number: int) -> None:
        body = json.dumps({"prompt": str(number), "stream": True})
        head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        async with await anyio.connect_tcp("127.0.0.1", port) as connection:
            await connection.send((head + body).encode())
            answer = b"".join([chunk async for chunk in connection]).decode()
        assert "".join(re.findall(r'"text":"(.*?)"', answer)) == "".join(WORDS)

    async with (
        callboard.open_runtime(ScriptedModel(WORDS), max_running=trial.size) as runtime,
        serving(runtime, trial.loop) as port,
    ):
        await read(0)
        with trial.measured():
            await together(trial.size, read)


async def long_prompt(trial: Trial) -> None:
    """The job is its multiply-adds, since each token attends to all those before it."""
    async with callboard.open_runtime(trial.model) as runtime:
        info, size = runtime.model.info, trial.size
        config = json.loads(await anyio.Path(info.path, "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        trial.work = size * (info.parameters - info.vocab_size * width + size * width * layers)
        await runtime.generate(range(16), max_tokens=1)
        prompt = random.Random(0).choices(range(info.vocab_size), k=size)
        with trial.measured():
            await runtime.generate(prompt, max_tokens=1)


async def batch_file(trial: Trial, resumed: bool = False) -> None:
    """To resume, it cuts a hundredth off the output of a whole run, which has to come first."""
    source, target = (trial.folder / f"{name}{trial.size}.jsonl" for name in ("in", "out"))
    if resumed:
        os.truncate(target, target.stat().st_size * 99 // 100)
    else:
        source.write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(trial.size)))
    run = partial(
        command, ["batch", "-m", "scripted", str(source), str(target)], standalone_mode=False
    )
    with (
        patch("callboard.load_model", return_value=ScriptedModel(SHORT[:3])),
        contextlib.redirect_stderr(io.StringIO()) as report,
        trial.measured(),
    ):
        await anyio.to_thread.run_sync(run)
    assert f"{trial.size} answered" in report.getvalue()


async def long_session(trial: Trial) -> None:
    """The job is its prompts' tokens, since a chat template renders the whole conversation."""
    model = ScriptedModel(SHORT[:3], context_length=2**20)
    async with callboard.open_runtime(model) as runtime, runtime.session() as session:
        with trial.measured():
            for number in range(trial.size):
                trial.work += (await session.send(f"Turn {number}")).usage.prompt_tokens
                model.prompts.clear()


async def long_output(trial: Trial, read: bool) -> None:
    """Every word looks like the start of a stop string, and none completes one."""
    options: dict[str, Any] = {"ignore_eos": True, "stop": [f"{w}{w}" for w in WORDS[:16]]}
    model = ScriptedModel(WORDS, context_length=2**20)
    async with callboard.open_runtime(model) as runtime:
        with trial.measured():
            async with runtime.stream("x", max_tokens=trial.size, **options) as request:
                if read:
                    async for _ in request:
                        pass
                assert len((await request.result()).token_ids) == trial.size


CASES: dict[str, tuple[int, Callable[[Trial], Awaitable[None]]]] = {
    "Queued requests": (10_000, queued),
    "Queued, with priorities": (10_000, partial(queued, priorities=1000)),
    "Queued, with a shared prefix": (10_000, partial(queued, prefix="x" * 200)),
    "Queued, on a tiny real model": (10_000, partial(queued, real=True)),
    "Queued, and cancelled at once": (10_000, cancelled),
    "Streams": (512, streams),
    "Streams over HTTP": (512, http_streams),
    "Prompt tokens, on a real model": (8191, long_prompt),
    "Batch lines": (100_000, batch_file),
    "Batch lines, resumed at 99%": (100_000, partial(batch_file, resumed=True)),
    "Session turns": (400, long_session),
    "Output tokens, with stop strings": (100_000, partial(long_output, read=True)),
    "Output tokens, left unread": (100_000, partial(long_output, read=False)),
}
"""Each with its larger size."""


def run_case(name: str, trial: Trial) -> Trial:
    anyio.run(CASES[name][1], trial, backend=trial.loop)
    return trial


def row(name: str, small: Trial, large: Trial) -> list[str]:
    return [
        name,
        f"{small.size:,} → {large.size:,}",
        f"{(large.work or large.size) / (small.work or small.size):.1f}",
        f"{small.seconds:.2f} → {large.seconds:.2f}",
        f"{large.seconds / small.seconds:.1f}",
        f"{(large.seconds - large.collecting) / (small.seconds - small.collecting):.1f}",
        f"{small.mebibytes:.1f} → {large.mebibytes:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loop", choices=["asyncio", "trio"], default="asyncio")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the rows' names")
    arguments, rows = parser.parse_args(), []
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for name in filter(re.compile(arguments.only).search, CASES):
            trials = []
            for size in CASES[name][0] // 10, CASES[name][0]:
                trial = Trial(size, arguments.loop, arguments.model, Path(folder))
                with ProcessPoolExecutor(1, processes) as pool:
                    trials.append(pool.submit(run_case, name, trial).result())
            rows.append(row(name, *trials))
    header = ["Job", "Size", "Times the work", "Seconds", "Times as long", "Without GC", "Peak MiB"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
