"""The app on Hypercorn and a loopback socket, inside the test's own event loop."""

import json
import logging
import socket
import sys
from contextlib import asynccontextmanager
from functools import partial

import anyio
import attrs
import httpx
import hypercorn
import hypercorn.asyncio
import hypercorn.trio
import openai
import pytest
import trio

import callboard
from callboard.asgi import create_app
from tests.support import user

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
ASKS = {CHAT: {"messages": user("hi")}, COMPLETIONS: {"prompt": "hi"}, RESPONSES: {"input": "hi"}}
OLD_API = pytest.mark.filterwarnings("ignore:deprecated")
"""OpenAI's client warns of /v1/completions."""
ENDLESS = {"ignore_eos": True, "max_tokens": 8000}
LOCAL_ONLY = {"trust_env": False, "verify": False, "timeout": 60}
"""No proxy, and no time spent on loading certificates that plain HTTP does not need."""


class _Errors(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.seen = []

    def emit(self, record):
        self.seen.append(self.format(record))


@asynccontextmanager
async def listening(app, keep_alive=60):
    """Yield the port. It fails if the app has raised, or has left a connection's task hanging."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port, closing, errors = listener.getsockname()[1], anyio.Event(), _Errors()
    config = hypercorn.Config()
    config.bind, config.backlog = [f"fd://{listener.detach()}"], 2048
    config.keep_alive_timeout, config.graceful_timeout = keep_alive, 600
    config.errorlog = logging.Logger("server")
    config.errorlog.addHandler(errors)
    serve = hypercorn.trio.serve if trio.lowlevel.in_trio_run() else hypercorn.asyncio.serve
    escaped = None
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(serve, app, config, shutdown_trigger=closing.wait))
        try:
            yield port
        except Exception as error:  # It should come out as itself, and not in a group.
            escaped = error
        finally:
            closing.set()
        tasks.cancel_scope.deadline = anyio.current_time() + 20
    if escaped:
        raise escaped
    assert not tasks.cancel_scope.cancel_called
    assert not errors.seen, errors.seen[0]


@attrs.frozen
class Service:
    runtime: callboard.Runtime
    port: int
    http: httpx.AsyncClient
    client: openai.AsyncOpenAI

    async def ask(self, route, headers=None, **fields):
        return await self.http.post(route, json=ASKS[route] | fields, headers=headers)

    async def events(self, route, **fields):
        response = await self.ask(route, stream=True, **fields)
        assert response.status_code == 200, response.text
        return events_in(response.text)


@asynccontextmanager
async def serving(model, settings=None, wrap=lambda app: app, keep_alive=60, **app_settings):
    async with (
        callboard.open_runtime(model, **settings or {}) as runtime,
        listening(wrap(create_app(runtime, **app_settings)), keep_alive) as port,
        httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **LOCAL_ONLY) as http,
        openai.AsyncOpenAI(
            **client_settings(port), http_client=openai.DefaultAsyncHttpxClient(**LOCAL_ONLY)
        ) as client,
    ):
        yield Service(runtime, port, http, client)


def client_settings(port):
    return {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "unused", "max_retries": 0}


def events_in(text):
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def raw_post(route, fields, length=None):
    body = json.dumps(fields).encode()
    head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {length or len(body)}\r\n\r\n".encode() + body


async def connect(port, data):
    stream = await anyio.connect_tcp("127.0.0.1", port)
    await stream.send(data)
    return stream


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def scripted_command(model, *arguments):
    """The `callboard` command in a new process, on `ScriptedModel(<model>)`."""
    program = (
        "import callboard, callboard.cli, callboard.testing as testing\n"
        f"callboard.load_model = lambda *_, **__: testing.ScriptedModel({model})\n"
        "callboard.cli.app()"
    )
    return [sys.executable, "-c", program, *map(str, arguments), "--model", "scripted"]
