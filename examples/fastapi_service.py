"""A FastAPI service with the runtime inside it: two routes of its own, and OpenAI's API mounted.

hypercorn examples.fastapi_service:app
curl localhost:8000/triage --json '{"text": "I was charged twice."}'
curl localhost:8000/draft --json '{"text": "I was charged twice."}'
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Literal

from fastapi import Depends, FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field

import callboard
from callboard.asgi import create_app

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STATUSES = {callboard.InvalidRequest: 400, callboard.Overloaded: 429}


class Ticket(BaseModel):
    text: str = Field(max_length=4000)


class Triage(BaseModel):
    team: Literal["billing", "shipping", "technical"]
    urgent: bool


def build(model: callboard.Model | str) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with callboard.open_runtime(model, max_waiting=256) as runtime:
            app.state.runtime = runtime
            app.mount("/openai", create_app(runtime))
            yield

    app = FastAPI(lifespan=lifespan)
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1"])

    @app.exception_handler(callboard.CallboardError)
    async def refuse(request: Request, error: callboard.CallboardError) -> JSONResponse:
        return JSONResponse({"detail": str(error)}, STATUSES.get(type(error), 503))

    @app.post("/triage")
    async def triage(ticket: Ticket) -> Triage:
        """The schema constrains the model, so the answer always parses."""
        prompt = ask("Say which team should take this ticket, and whether it is urgent.", ticket)
        result = await app.state.runtime.generate(prompt, json_schema=Triage, timeout=30)
        return Triage.model_validate_json(result.text)

    @app.post("/draft")
    async def draft(
        ticket: Ticket, cleanup: Annotated[AsyncExitStack, Depends(until_response_ends)]
    ) -> StreamingResponse:
        """Entering the request here gives a refusal its status. A hang-up stops the work."""
        prompt = ask("Write a short, polite reply to this ticket.", ticket)
        request = app.state.runtime.stream(prompt, max_tokens=500)
        await cleanup.enter_async_context(request)
        texts = (event.text async for event in request if isinstance(event, callboard.Delta))
        return StreamingResponse(texts, media_type="text/plain")

    return app


def ask(task: str, ticket: Ticket) -> list[dict[str, str]]:
    return [{"role": "system", "content": task}, {"role": "user", "content": ticket.text}]


async def until_response_ends() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


app = build(MODEL)
