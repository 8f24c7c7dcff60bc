"""The flags that size a runtime, for the commands that run many requests."""

from typing import Annotated, Any

import typer

MaxRunning = Annotated[
    int | None, typer.Option(help="The most requests in a batch.", show_default="the device's")
]
CacheGib = Annotated[
    float | None,
    typer.Option(min=0, max=2**20, help="The KV cache's size.", show_default="the device's"),
]
Threads = Annotated[int | None, typer.Option(help="On a CPU.", show_default="one for each core")]
Speculate = Annotated[bool, typer.Option(help="Draft tokens from a request's own text.")]


def engine_settings(
    max_running: int | None, kv_cache_gib: float | None, threads: int | None, speculate: bool
) -> dict[str, Any]:
    cache_bytes = None if kv_cache_gib is None else int(kv_cache_gib * 2**30)
    return {
        "max_running": max_running,
        "kv_cache_bytes": cache_bytes,
        "threads": threads,
        "speculate": speculate,
    }
