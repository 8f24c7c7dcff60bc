"""`callboard serve`"""

import gc
import ipaddress
import socket
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any

import anyio
import typer

import callboard
from callboard.cli.failures import errors_as_exit
from callboard.cli.flags import EngineFlags, ModelFlags

_EXTRA = ("starlette", "hypercorn", "prometheus_client")


def serve(
    loading: ModelFlags,
    engine: EngineFlags,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    model_name: Annotated[
        str | None, typer.Option(help="What clients call the model.", show_default="--model")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="CALLBOARD_API_KEY", help="Repeat it for a cache for each caller."),
    ] = None,
    admin_key: Annotated[
        str | None, typer.Option(envvar="CALLBOARD_ADMIN_KEY", help="Turns on /admin.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A name that clients reach the server by.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="The origin of a web page that may call the server.")
    ] = None,
    max_waiting: Annotated[int, typer.Option(min=0, help="A longer queue gets 429.")] = 1024,
    max_body_mib: Annotated[int, typer.Option(min=1, help="A larger body gets 413.")] = 8,
    drain_seconds: Annotated[
        float, typer.Option(min=0, help="How long requests may go on after SIGTERM or Ctrl-C.")
    ] = 25,
    replicas: Annotated[
        int | None, typer.Option(min=1, help="Serve from this many replicas, on Ray.")
    ] = None,
    prefill_replicas: Annotated[
        int, typer.Option(min=0, help="More replicas, which compute only prompts.")
    ] = 0,
) -> None:
    """Serve OpenAI's HTTP API."""
    with errors_as_exit():
        if not all(map(find_spec, _EXTRA)):
            raise callboard.CallboardError("serving needs callboard's `serve` extra")
        from callboard.asgi import create_app
        from callboard.asgi.gate import Keys
        from callboard.asgi.server import run_server

        # Mistakes in the keys and the address should not have to wait for the model to load.
        Keys(api_key or (), admin_key)
        with _listen(host, port, has_key=bool(api_key)) as listener:
            settings: dict[str, Any] = engine.settings() | {"max_waiting": max_waiting}
            opening: AbstractAsyncContextManager[callboard.Runtime]
            if replicas or prefill_replicas:
                settings |= {"replicas": replicas, "prefill_replicas": prefill_replicas}
                opening = _open_cluster(loading.model, **loading.settings(), **settings)
            else:
                opening = callboard.open_runtime(loading.load(), **settings)

            async def run() -> None:
                async with opening as runtime:
                    app = create_app(
                        runtime,
                        model_name=model_name or loading.model,
                        api_keys=api_key or (),
                        admin_key=admin_key,
                        allowed_hosts=allow_host or (),
                        allowed_origins=allow_origin or (),
                        max_body_bytes=max_body_mib * 2**20,
                    )
                    gc.freeze()  # Or each full collection would walk all of torch's objects.
                    say = partial(typer.echo, err=True)
                    await run_server(app, runtime, listener, drain_seconds, say)

            anyio.run(run)


def _open_cluster(model: str, **settings: Any) -> AbstractAsyncContextManager[callboard.Runtime]:
    if not find_spec("ray"):
        raise callboard.CallboardError("--replicas needs callboard's `cluster` extra")
    from callboard.cluster import open_cluster

    return open_cluster(model, **settings)


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found)  # IPv4 first, for a name such as localhost.
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise callboard.InvalidRequest(
                f"other machines can reach {host}, so it needs --api-key or CALLBOARD_API_KEY"
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise callboard.CallboardError(f"cannot listen on {host} port {port}: {error}") from None
