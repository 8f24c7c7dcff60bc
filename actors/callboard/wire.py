"""Requests as JSON, the way they come over HTTP and in batch files."""

import json
import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, cast

from callboard import InvalidRequest, Options, SinkWindow

MAX_REQUEST_BYTES = 8 * 2**20
MAX_DEPTH = 100
MAX_CONTAINERS = 2**18
MAX_VALUES = 2**21
MAX_WINDOW_TOKENS = 2**20

_PYTHON_ONLY = ("logits_processor", "adapter")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = dict(zip(b"[{]}", (1, 1, -1, -1), strict=True))


def parse_object(data: bytes) -> dict[str, Any]:
    """A JSON object. One past the limits is refused before any of it is built."""
    _check_structure(data)
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_float=_number, parse_constant=_number)
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"not valid JSON at character {error.pos + 1}: {error.msg}") from None
    except ValueError as error:
        raise InvalidRequest(f"not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("a request must be a JSON object")
    return value


def _number(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


def _check_structure(data: bytes) -> None:
    """Three bytes of JSON can become a dict, so a limit on bytes is not enough."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if marks.count(b'"') > MAX_VALUES:
        raise InvalidRequest(f"the JSON has more than {MAX_VALUES // 2} strings")
    outside_strings = bytearray()
    for run in marks.replace(b'""', b"").split(b'"')[::2]:
        outside_strings += run
    brackets = outside_strings.replace(b",", b"")
    if len(outside_strings) - len(brackets) >= MAX_VALUES:
        raise InvalidRequest(f"the JSON has more than {MAX_VALUES} values")
    depths = accumulate(map(_DEPTH_CHANGE.__getitem__, brackets[: 2 * MAX_CONTAINERS]))
    if max(depths, default=0) > MAX_DEPTH:
        raise InvalidRequest(f"the JSON is nested more than {MAX_DEPTH} deep")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise InvalidRequest(f"the JSON has more than {MAX_CONTAINERS} lists and objects")


def options_from_json(fields: Mapping[str, Any]) -> Options:
    """Convert what JSON cannot spell. The runtime checks the rest, unknown names included."""
    options = {name: _whole(value) for name, value in fields.items() if value is not None}
    for name in _PYTHON_ONLY:
        if name in options:
            raise InvalidRequest(f"{name} takes a Python object, so it cannot be given in JSON")
    if isinstance(bias := options.get("logit_bias"), dict):
        try:
            options["logit_bias"] = {int(token): value for token, value in bias.items()}
        except ValueError:
            raise InvalidRequest("logit_bias must have token ids as its keys") from None
    if "window" in options:
        options["window"] = _window(options["window"], options.get("max_tokens"))
    return cast(Options, options)


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and pandas writes 5.0 for 5 in a column that has gaps."""
    exact = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if exact else value


def _window(sizes: Any, max_tokens: Any) -> SinkWindow:
    if not isinstance(sizes, dict) or not sizes.keys() <= {"sinks", "budget"}:
        raise InvalidRequest('window must look like {"sinks": 4, "budget": 1024}')
    # A window lifts the context limit and the output cap, and nothing else would end the request.
    if not isinstance(max_tokens, int) or max_tokens > MAX_WINDOW_TOKENS:
        raise InvalidRequest(f"window needs max_tokens, of at most {MAX_WINDOW_TOKENS}")
    return SinkWindow(**sizes)


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """The runtime would take any other list for token ids."""
    if not (isinstance(messages, list) and messages and all(type(m) is dict for m in messages)):
        raise InvalidRequest("messages must be a list of one or more objects")
    return messages


def finite(logprob: float) -> float:
    """JSON has no infinity. OpenAI writes -9999 for a token that is out of the question."""
    return logprob if math.isfinite(logprob) else -9999.0
