"""What each route does."""

import hashlib
import inspect
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, get_args

import attrs
from starlette.requests import Request
from starlette.responses import Response

import callboard
from callboard.asgi.call import Call
from callboard.asgi.chat import read_messages
from callboard.asgi.completions import is_text_or_ids
from callboard.asgi.encoding import Json, json_response
from callboard.asgi.exchange import Exchange
from callboard.asgi.failures import Failure
from callboard.asgi.fields import Fields
from callboard.asgi.generation import Generation
from callboard.asgi.metrics import Metrics
from callboard.supervisor import PauseMode
from callboard.wire import options_from_json

SaltFunction: TypeAlias = Callable[[Request], Awaitable[str | None] | str | None]

_SHAPE_PROMPTS = ("tools", "thinking", "truncate_prompt_tokens")


@attrs.frozen
class Routes:
    runtime: callboard.Runtime
    model_name: str
    host_salt: SaltFunction | None
    metrics: Metrics
    created: int = attrs.Factory(lambda: int(time.time()))

    async def generate(self, kind: type[Call], exchange: Exchange) -> Response | None:
        fields = self._fields(exchange)
        salt = await self._salt(exchange, fields.take("cache_salt", str))
        call = kind(fields, self.runtime.model, self.model_name, exchange.wire_names)
        options = options_from_json(call.options | {"cache_salt": salt})
        if "truncate_prompt_tokens" in options or "window" in options:
            self._limit_text(exchange)
        return await Generation(call, exchange, self.metrics).run(self.runtime, options)

    async def _salt(self, exchange: Exchange, asked: str | None) -> str:
        """The caller's own salt can divide its part of the cache, and never leave it."""
        given = self.host_salt(exchange.request) if self.host_salt else None
        if inspect.isawaitable(given):
            given = await given
        return hashlib.sha256(json.dumps([exchange.caller, given, asked]).encode()).hexdigest()

    def _limit_text(self, exchange: Exchange) -> None:
        """For text that the context does not limit. Tokenizing takes 150 times its size."""
        limit = max(2**20, 16 * self.runtime.model.info.context_length)
        if exchange.body_bytes > limit:
            message = f"a prompt that may exceed the context must come in at most {limit} bytes"
            raise Failure(413, message, "body_too_large")

    async def list_models(self, exchange: Exchange) -> Response:
        return json_response({"object": "list", "data": [self._model_card()]})

    async def show_model(self, exchange: Exchange) -> Response:
        self._check_model(exchange.request.path_params["name"])
        return json_response(self._model_card())

    async def tokenize(self, exchange: Exchange) -> Response:
        self._limit_text(exchange)
        fields = self._fields(exchange)
        prompt, messages = fields.take("prompt", object), fields.take("messages", list)
        if (prompt is None) == (messages is None):
            fields.refuse("prompt", "or messages is required, and only one of them")
        if prompt is not None and not is_text_or_ids(prompt):
            fields.refuse("prompt", "must be text or a list of token ids")
        options = options_from_json({name: fields.take(name, object) for name in _SHAPE_PROMPTS})
        fields.finish()
        content: Any = read_messages(messages) if prompt is None else prompt
        tokens = await self.runtime.tokenize(content, **options)
        return json_response({"tokens": tokens, "count": len(tokens)})

    async def detokenize(self, exchange: Exchange) -> Response:
        fields = self._fields(exchange)
        tokens = fields.need("tokens", list)
        fields.finish()
        exchange.wire_names["token_ids"] = "tokens"
        return json_response({"prompt": await self.runtime.detokenize(tokens)})

    async def health(self, exchange: Exchange) -> Response:
        if not self.runtime.statistics().healthy:
            raise Failure(503, "the engine has failed or is closed", "unhealthy")
        return json_response({"status": "ok"})

    async def show_metrics(self, exchange: Exchange) -> Response:
        return self.metrics.response()

    async def pause(self, exchange: Exchange) -> Response:
        fields = Fields({**exchange.request.query_params, **exchange.body})
        mode: PauseMode = fields.one_of("mode", *get_args(PauseMode)) or "keep"
        fields.finish()
        try:
            await self.runtime.pause(mode)
        except callboard.RuntimeClosed:
            raise
        except callboard.CallboardError as error:
            raise Failure(409, str(error), "resumed") from None
        return json_response({"status": "paused"})

    async def resume(self, exchange: Exchange) -> Response:
        Fields(exchange.body).finish()
        self.runtime.resume()
        return json_response({"status": "resumed"})

    async def reset(self, exchange: Exchange) -> Response:
        Fields(exchange.body).finish()
        await self.runtime.reset()
        return json_response({"status": "reset"})

    def _fields(self, exchange: Exchange) -> Fields:
        fields = Fields(exchange.body)
        self._check_model(fields.take("model", str))
        return fields

    def _check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            message = f"the model {name!r:.200} is not served here; {self.model_name!r} is"
            raise Failure(404, message, "model_not_found", "model")

    def _model_card(self) -> Json:
        return {
            "id": self.model_name,
            "object": "model",
            "created": self.created,
            "owned_by": "callboard",
            "max_model_len": self.runtime.model.info.context_length,
        }
