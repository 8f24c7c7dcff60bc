"""What a request can ask for. Each option is declared here once, with its type and its check."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypedDict, cast

from callboard.adapter import Adapter
from callboard.checks import (
    Unfit,
    apply_checks,
    checks_of,
    each,
    flag,
    instance,
    integer,
    number,
    text,
)
from callboard_runtime.scheduling.plan import MAX_TOP_LOGPROBS
from callboard_runtime.scheduling.window import SinkWindow

MAX_CHOICES = 256
MAX_LISTED_TOKENS = 2**19
_MAX_SOURCE = 2**20
_token = integer(0, 2**31)
_tokens = each(_token, MAX_LISTED_TOKENS)
_finite_bias = number(-1e6, 1e6)


def _bias(value: Any) -> dict[int, float]:
    needed = "a mapping from token ids to numbers up to a million in size, or -inf"
    if not isinstance(value, Mapping) or len(value) > MAX_LISTED_TOKENS:
        raise Unfit(needed)
    try:
        return {_token(k): v if v == -math.inf else _finite_bias(v) for k, v in value.items()}
    except Unfit:
        raise Unfit(needed) from None


def _schema(value: Any) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    if isinstance(value, type):
        try:
            from pydantic import PydanticUserError, TypeAdapter
        except ImportError:
            raise Unfit("a dict, since the schema of a plain class takes pydantic") from None
        try:
            return TypeAdapter(value).json_schema()
        except PydanticUserError:
            raise Unfit("a class that has a JSON schema") from None
    if isinstance(value, str) and len(value) <= _MAX_SOURCE:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise Unfit("valid JSON") from None
    return instance(Mapping, "a JSON schema, or a class that has one")(value)


def _tool_choice(value: Any) -> str:
    if isinstance(value, Mapping):
        function = value.get("function", value)
        value = function.get("name") if isinstance(function, Mapping) else None
    return cast(str, instance(str, "'auto', 'none', 'required' or a tool's name")(value))


class Options(TypedDict, total=False):
    """The keywords of `generate` and `stream`. None means the same as leaving one out."""

    max_tokens: Annotated[int | None, integer(0)]
    min_tokens: Annotated[int | None, integer(0)]
    temperature: Annotated[float | None, number(0, 1e6)]
    top_k: Annotated[int | None, integer(-1)]
    top_p: Annotated[float | None, number(0, 1)]
    min_p: Annotated[float | None, number(0, 1)]
    repetition_penalty: Annotated[float | None, number(0.001, 1000)]
    presence_penalty: Annotated[float | None, number(-100, 100)]
    frequency_penalty: Annotated[float | None, number(-100, 100)]
    logit_bias: Annotated[Mapping[int, float] | None, _bias]
    seed: Annotated[int | None, integer(-(2**63), 2**64 - 1)]
    n: Annotated[int | None, integer(1, MAX_CHOICES)]

    stop: Annotated[str | Sequence[str] | None, each(text(1024), 256)]
    stop_token_ids: Annotated[Sequence[int] | None, each(_token, 1024)]
    ignore_eos: Annotated[bool | None, flag]

    logprobs: Annotated[int | None, integer(0, MAX_TOP_LOGPROBS)]
    prompt_logprobs_from: Annotated[int | None, integer(-1)]

    allowed_token_ids: Annotated[Sequence[int] | None, _tokens]
    bad_words: Annotated[Sequence[str] | None, each(text(60), 10_000)]
    logits_processor: Annotated[
        Callable[[list[int], Any], Any] | None, instance(Callable, "a function of ids and logits")
    ]
    json_object: Annotated[bool | None, flag]
    json_schema: Annotated[Mapping[str, Any] | type | str | None, _schema]
    regex: Annotated[str | None, text(_MAX_SOURCE)]
    grammar: Annotated[str | None, text(_MAX_SOURCE)]

    tools: Annotated[Sequence[Mapping[str, Any]] | None, each(instance(Mapping, "a mapping"), 512)]
    tool_choice: Annotated[str | Mapping[str, Any] | None, _tool_choice]
    parallel_tool_calls: Annotated[bool | None, flag]
    thinking: Annotated[bool | None, flag]
    reasoning_budget: Annotated[int | None, integer(0)]

    adapter: Annotated[Adapter | None, instance(Adapter, "what load_adapter returned")]
    adapter_scale: Annotated[float | None, number(0, 2)]

    window: Annotated[SinkWindow | None, instance(SinkWindow, "a SinkWindow")]
    cache_salt: Annotated[str | None, text(1024, shortest=0)]
    truncate_prompt_tokens: Annotated[int | None, integer(1)]
    stream_interval: Annotated[int | None, integer(1)]
    priority: Annotated[int | None, integer(-1000, 1000)]
    timeout: Annotated[float | None, number(0)]
    label: Annotated[str | None, text(256, shortest=0)]


DEFAULTS: Options = {
    "min_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "n": 1,
    "ignore_eos": False,
    "stream_interval": 1,
    "priority": 0,
}
_CHECKS = checks_of(Options)


def check_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, each valid by itself and in normal form."""
    return cast(dict[str, Any], apply_checks(given, _CHECKS, "option"))
