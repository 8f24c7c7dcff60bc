"""Errors as OpenAI's clients expect them."""

import re
from collections.abc import Mapping
from typing import Any

import attrs
from starlette.exceptions import HTTPException
from starlette.responses import Response

import callboard
from callboard.asgi.encoding import json_response
from callboard_runtime.scheduling.reports import AbortCode

_RETRY_SOON = {"retry-after": "1"}
_NAMED_FIELD = re.compile(r"(?:unknown option '|the )?(\w+)")


@attrs.define(auto_exc=True)
class Failure(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: Mapping[str, str] | None = None

    @property
    def error(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "message": self.message,
            "type": "rate_limit_error" if self.status == 429 else kind,
            "param": self.param,
            "code": self.code,
        }

    def response(self) -> Response:
        return json_response({"error": self.error}, self.status, self.headers)


def failure_of(error: Exception, wire_names: Mapping[str, str] | None = None) -> Failure:
    """`wire_names` gives, for a name that an error may begin with, the field that was sent."""
    match error:
        case Failure():
            return error
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
        case callboard.InvalidRequest():
            return _refusal(str(error), wire_names or {})
        case callboard.Overloaded():
            return Failure(429, str(error), "overloaded", headers=_RETRY_SOON)
        case callboard.Aborted(__cause__=callboard.InvalidRequest() as cause):
            return Failure(400, str(cause), f"aborted_{error.code}")
        case callboard.Aborted():
            status = 500 if error.code == AbortCode.NUMERICAL else 503
            # OpenAI's clients repeat any 5xx unless they are told not to.
            advice = _RETRY_SOON if error.retryable else {"x-should-retry": "false"}
            return Failure(status, error.reason, f"aborted_{error.code}", headers=advice)
        case callboard.EngineFailed():
            # Its cause is in the log. It may name paths and devices, which are not for callers.
            return Failure(503, "the engine has failed, and awaits a reset", "engine_failed")
        case callboard.RuntimeClosed():
            return Failure(503, str(error), "runtime_closed")
        case _:
            return Failure(500, f"the server met an unexpected {type(error).__name__}")


def _refusal(message: str, wire_names: Mapping[str, str]) -> Failure:
    name = found[1] if (found := _NAMED_FIELD.match(message)) else ""
    param = wire_names.get(name)
    return Failure(400, message if param in (name, None) else f"{param}: {message}", param=param)
