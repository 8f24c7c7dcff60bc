"""JSON and server-sent events, as bytes."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from starlette.responses import Response

Json: TypeAlias = dict[str, Any]

DONE = "[DONE]"

# ASCII only: a caller's lone surrogate has no UTF-8, and some readers end a line at U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(content), status, headers, media_type="application/json")


def encode_events(events: Iterable[Json | str]) -> bytes:
    return "".join(map(_frame, events)).encode()


def _frame(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {_encode(event)}\n\n"
