"""Lets a response that comes before the end of its request reach the client."""

import anyio
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LINGER_SECONDS = 5


class Lingering:
    """Sends the response at once, and discards the rest of the body before closing it.

    Closing on unread data resets the connection, and the client never learns why it was refused.
    Hypercorn also waits for ever to close a request whose queue of unread chunks is full.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        more_to_come = scope["type"] == "http" and _has_body(scope)
        hung_up = False

        async def noting_receive() -> Message:
            nonlocal more_to_come, hung_up
            message = await receive()
            more_to_come = message.get("more_body", False)
            hung_up = message["type"] == "http.disconnect"
            return message

        async def discard_body() -> None:
            while more_to_come:
                await noting_receive()

        async def lingering_send(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if not (is_last and more_to_come):
                await send(message)
                return
            await send({**message, "more_body": True})
            with anyio.move_on_after(_LINGER_SECONDS):
                await discard_body()
            if hung_up:  # On trio, Hypercorn raises if a send meets its closing of the socket.
                return
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(discard_body)
                await send({"type": "http.response.body"})
                tasks.cancel_scope.cancel()

        await self._app(scope, noting_receive, lingering_send)


def _has_body(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    announced = "content-length" in headers or "transfer-encoding" in headers
    return announced or scope["method"] == "POST"  # HTTP/2 need not announce one.
