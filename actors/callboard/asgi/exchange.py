"""One HTTP request from its first byte to its last, cancelled if the client hangs up."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import TypeAlias

import anyio
import attrs
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from callboard.asgi.encoding import Json, encode_events
from callboard.asgi.failures import Failure, failure_of
from callboard.errors import CallboardError
from callboard.wire import parse_object

_HUNG_UP = 499  # As in nginx's logs. Nobody receives it.
_UPLOAD_SECONDS = 120
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@attrs.define
class Exchange:
    request: Request
    _send: Send
    caller: str = ""
    body: Json = attrs.Factory(dict)
    body_bytes: int = 0
    wire_names: dict[str, str] = attrs.Factory(dict)
    """For a field or an option that an error may name, the field that the client sent."""
    streaming: bool = False
    status: int = 200
    """For metrics. A stream that fails counts as the status that it would have had."""

    async def send_events(self, events: list[Json | str]) -> None:
        """The headers wait for the first events, so until then an error can have its status."""
        if not self.streaming:
            self.streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]}
            await self._send(start)
        body = encode_events(events)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})


Handler: TypeAlias = Callable[[Exchange], Awaitable[Response | None]]
"""It returns None if it has streamed its answer."""


@attrs.frozen
class Endpoint:
    """An ASGI app around a handler."""

    handler: Handler
    identify: Callable[[Request], str]
    max_body_bytes: int
    count: Callable[[int], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(Request(scope, receive), send)
        try:
            exchange.caller = self.identify(exchange.request)
            data = await self._read_body(exchange.request)
            exchange.body, exchange.body_bytes = parse_object(data or b"{}"), len(data)
            exchange.wire_names = {name: name for name in exchange.body}
            response = await self._handle_while_connected(exchange)
        except ClientDisconnect:
            response = Response(status_code=_HUNG_UP)  # Middleware insists on some response.
        except (Failure, HTTPException, CallboardError) as error:
            response = failure_of(error, exchange.wire_names).response()
        except Exception:
            self.count(500)
            raise
        self.count(response.status_code if response else exchange.status)
        # Servers report a disconnect once a response ends, so this must outlive the watch for one.
        if response is None:
            await send({"type": "http.response.body"})
        elif not exchange.streaming:
            await response(scope, receive, send)

    async def _read_body(self, request: Request) -> bytes:
        limit, body = self.max_body_bytes, bytearray()
        too_large = Failure(413, f"the body is larger than {limit} bytes", "body_too_large")
        announced = request.headers.get("content-length", "")
        if announced.isdecimal() and float(announced) > limit:
            raise too_large
        with anyio.move_on_after(_UPLOAD_SECONDS) as upload:
            async with aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        if upload.cancelled_caught:
            raise Failure(408, f"the body did not arrive within {_UPLOAD_SECONDS} s")
        # A page can post a form or plain text to any address without asking first, but not JSON.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if body and media_type.strip().lower() != "application/json":
            raise Failure(415, "the body must be sent with 'Content-Type: application/json'")
        return bytes(body)

    async def _handle_while_connected(self, exchange: Exchange) -> Response | None:
        """It waits for the disconnect: `is_disconnected` never sees one behind middleware."""

        async def watch() -> None:
            while (await exchange.request.receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        outcome: Response | Exception | None = ClientDisconnect()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            try:
                outcome = await self.handler(exchange)
            except Exception as error:  # The task group would wrap it in a group.
                outcome = error
            tasks.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
