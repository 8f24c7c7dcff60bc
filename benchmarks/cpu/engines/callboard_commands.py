"""callboard through its commands: `serve`, with the clients on the same cores, and `batch`."""

import contextlib
import json
import subprocess
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import attrs
import httpx

from benchmarks.commands import client, command, serving
from benchmarks.cpu.engines import Engine
from benchmarks.cpu.settings import Settings
from benchmarks.measurement import Measurement
from benchmarks.streaming import requests_for
from benchmarks.workloads import Workload

Json = dict[str, Any]


@attrs.frozen
class _Answer:
    tokens: int
    """Over all its choices."""
    text: str
    prompt_logprobs: list[float | None]


class _Command(Engine):
    def version(self) -> str:
        return version("callboard")

    def supports(self, workload: Workload) -> bool:
        return not (workload.arrivals_per_second or self.settings.adapter_folders)

    def _flags(self) -> list[object]:
        settings = self.settings
        flags = ["--model", settings.source, "--device", "cpu", "--threads", settings.threads]
        flags.append("--speculate" if settings.speculate else "--no-speculate")
        return [*flags, "--quantize", settings.quantize] if settings.quantize else flags


class OverHttp(_Command):
    """Each request has a connection of its own, and its client parses every event of a stream."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._stack = contextlib.ExitStack()
        _, self._port = self._stack.enter_context(serving(*self._flags()))

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        return anyio.run(self._ask_all, workload, _bodies(workload, prompts))

    def close(self) -> None:
        self._stack.close()

    async def _ask_all(self, workload: Workload, bodies: list[Json]) -> Measurement:
        async def ask(body: Json) -> None:
            if workload.turns > 1:
                answers.append(await _converse(http, workload, body))
                return
            if body.pop("prompt_logprobs_from", None) is not None:
                body |= {"echo": True, "logprobs": 0}
            answers.append(await _stream(http, "/v1/completions", body))

        answers: list[_Answer] = []
        async with client(self._port) as http:
            await http.get("/health")  # The client imports its transport on first use.
            start = time.perf_counter()
            async with anyio.create_task_group() as callers:
                for body in bodies:
                    callers.start_soon(ask, body)
            return _measurement(workload, time.perf_counter() - start, answers)


async def _converse(http: httpx.AsyncClient, workload: Workload, body: Json) -> _Answer:
    """The service has no sessions, so the client sends all messages again."""
    messages: list[Json] = []
    tokens = 0
    for part in workload.split_into_turns(body.pop("prompt")):
        text = (await http.post("/detokenize", json={"tokens": part})).json()["prompt"]
        messages.append({"role": "user", "content": text})
        reply = await _stream(http, "/v1/chat/completions", body | {"messages": messages})
        messages.append({"role": "assistant", "content": reply.text})
        tokens += reply.tokens
    return _Answer(tokens, "", [])


async def _stream(http: httpx.AsyncClient, route: str, body: Json) -> _Answer:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    async with http.stream("POST", route, json=body | streaming) as response:
        response.raise_for_status()
        lines = response.aiter_lines()
        events = [json.loads(line.removeprefix("data: ")) async for line in lines if "{" in line]
    choices = [choice for event in events for choice in event["choices"]]
    pieces = [c["delta"].get("content") or "" if "delta" in c else c["text"] for c in choices]
    usage = events[-1]["usage"]
    echoed = choices[0]["logprobs"]["token_logprobs"] if body.get("echo") else []
    return _Answer(usage["completion_tokens"], "".join(pieces), echoed[: usage["prompt_tokens"]])


class ThroughFiles(_Command):
    """A new process for each run, timed from when its progress bar appears to its closing line."""

    def supports(self, workload: Workload) -> bool:
        return super().supports(workload) and workload.turns == 1

    def warm_up(self, workload: Workload) -> None:
        pass

    def run(self, workload: Workload, prompts: list[list[int]]) -> Measurement:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            source.write_text("".join(f"{json.dumps(b)}\n" for b in _bodies(workload, prompts)))
            seconds = _time_batch(command("batch", source, target, *self._flags()))
            records = map(json.loads, target.read_text().splitlines())
        answers = [
            _Answer(each["usage"]["output_tokens"], each["text"], each.get("prompt_logprobs", []))
            for each in records
        ]
        return _measurement(workload, seconds, answers)


def _time_batch(arguments: list[str]) -> float:
    with subprocess.Popen(arguments, stderr=subprocess.PIPE) as process:
        assert process.stderr
        log = b""
        while (byte := process.stderr.read(1)) not in (b"\r", b""):
            log += byte
        start = time.perf_counter()
        for line in process.stderr:
            log += line
            if b"answered, 0 failed" in line:
                return time.perf_counter() - start
    raise RuntimeError(f"callboard batch failed: {log.decode(errors='replace')}")


def _bodies(workload: Workload, prompts: list[list[int]]) -> list[Json]:
    bodies = [{"prompt": prompt, **options} for prompt, options in requests_for(workload, prompts)]
    for body in bodies:
        if "window" in body:
            body["window"] = attrs.asdict(body["window"])
    return bodies


def _measurement(workload: Workload, seconds: float, answers: list[_Answer]) -> Measurement:
    return Measurement(
        seconds,
        # No choice can be over its length, so one that is short brings the mean down.
        output_lengths=[each.tokens // workload.choices for each in answers] * workload.choices,
        scored_tokens=sum(p is not None for each in answers for p in each.prompt_logprobs),
        constrained_texts=[each.text for each in answers if workload.constrained],
    )
