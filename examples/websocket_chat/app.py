"""Each WebSocket is a session: one task reads the page's commands, and another streams the answer.

The page sends {"say": text} and {"do": "pause" | "resume" | "stop"}. It gets {"text": more} and
{"state": "answering" | "paused" | "done" | "stopped" | "failed"}.
"""

import contextlib
from pathlib import Path

import trio
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.responses import FileResponse
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

import callboard

PAGE = Path(__file__).with_name("index.html")


class Conversation:
    def __init__(self, socket: WebSocket, session: callboard.Session) -> None:
        self._socket, self._session = socket, session
        self._turn: callboard.Request | None = None
        self._busy = False

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for command in self._socket.iter_json():
                match command:
                    case {"say": str(text)} if not self._busy:
                        self._busy = True
                        nursery.start_soon(self._answer, text)
                    case {"do": "pause"} if self._turn:
                        self._turn.pause()
                    case {"do": "resume"} if self._turn:
                        self._turn.resume()
                    case {"do": "stop"} if self._turn:
                        self._turn.abort()
            nursery.cancel_scope.cancel()  # The page has gone, and this stops its answer.

    async def _answer(self, text: str) -> None:
        try:
            ending = {"state": await self._stream(text)}
        except callboard.CallboardError as error:
            ending = {"state": "failed", "reason": str(error)}
        self._turn, self._busy = None, False
        await self._tell(**ending)

    async def _stream(self, text: str) -> str:
        """A turn that is stopped leaves no trace in the session."""
        async with self._session.stream(text) as self._turn:
            await self._tell(state="answering")
            async for event in self._turn:
                match event:
                    case callboard.Delta(text=more) if more:
                        await self._tell(text=more)
                    case callboard.Paused():
                        await self._tell(state="paused")
                    case callboard.Resumed():
                        await self._tell(state="answering")
                    case callboard.Finished(reason="abort"):
                        return "stopped"
        return "done"

    async def _tell(self, **news: str) -> None:
        with contextlib.suppress(WebSocketDisconnect):  # `run` learns of it too.
            await self._socket.send_json(news)


def build(runtime: callboard.Runtime) -> Starlette:
    async def talk(socket: WebSocket) -> None:
        # Browsers let any page open a WebSocket to any address.
        if socket.headers.get("origin") != f"http://{socket.headers['host']}":
            await socket.close()
            return
        await socket.accept()
        async with runtime.session() as session:
            await Conversation(socket, session).run()

    return Starlette(
        routes=[Route("/", lambda request: FileResponse(PAGE)), WebSocketRoute("/talk", talk)],
        middleware=[Middleware(TrustedHostMiddleware, ["localhost", "127.0.0.1"])],
    )
