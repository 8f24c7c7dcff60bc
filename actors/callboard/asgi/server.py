"""Runs the app on Hypercorn, as a process's main job. Only this module touches signals and logs."""

import logging
import math
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import anyio
import hypercorn
import hypercorn.asyncio

import callboard

_GOODBYE_SECONDS = 2
"""For aborted requests to tell their clients."""


async def run_server(
    app: Any,
    runtime: callboard.Runtime,
    listener: socket.socket,
    drain_seconds: float,
    say: Callable[[str], None],
) -> None:
    """Serve on asyncio until SIGTERM or SIGINT, and then drain. A second signal ends the drain."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    host, port = listener.getsockname()[:2]
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    config = hypercorn.Config()
    config.bind = [f"fd://{listener.detach()}"]
    config.backlog = 2048
    config.errorlog = logging.getLogger("hypercorn")
    config.keep_alive_timeout = 10  # Past the 5 s of OpenAI's client, so that it closes first.
    config.graceful_timeout = math.inf
    closing = anyio.Event()

    async def serve() -> None:
        await hypercorn.asyncio.serve(app, config, shutdown_trigger=closing.wait)
        tasks.cancel_scope.cancel()

    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve)
            say(f"serving on http://{f'[{host}]' if ':' in host else host}:{port}/v1")
            await anext(signals)
            closing.set()
            say(f"draining for up to {drain_seconds:g} s; signal again to stop now")
            with anyio.move_on_after(drain_seconds):
                await anext(signals)
            await runtime.pause("abort")
            await anyio.sleep(_GOODBYE_SECONDS)
            # Even when cancelled, Hypercorn waits for a client that has stopped reading.
            say("leaving with connections still open")
            os._exit(0)
