"""Answers one line of a batch file."""

from typing import Any

import attrs

import callboard
from callboard.wire import (
    MAX_REQUEST_BYTES,
    check_messages,
    finite,
    options_from_json,
    parse_object,
)


async def answer(
    runtime: callboard.Runtime, content: bytes | None, defaults: dict[str, Any]
) -> dict[str, Any]:
    """The fields of the line's record. A fault of the engine's is raised, and not recorded."""
    record: dict[str, Any] = {}
    try:
        if content is None:
            raise callboard.InvalidRequest(f"the line is longer than {MAX_REQUEST_BYTES} bytes")
        fields = {name: v for name, v in parse_object(content).items() if v is not None}
        if "id" in fields:
            if type(fields["id"]) not in (str, int):
                raise callboard.InvalidRequest("id must be text or an integer")
            record["id"] = fields.pop("id")
        prompt = _take_prompt(fields)
        result = await runtime.generate(prompt, **options_from_json(defaults | fields))
    except (callboard.InvalidRequest, callboard.Aborted) as error:
        return record | {"error": str(error)}
    return record | _describe(result)


def _take_prompt(fields: dict[str, Any]) -> Any:
    if ("prompt" in fields) == ("messages" in fields):
        raise callboard.InvalidRequest("a line needs prompt or messages, and only one of them")
    return fields.pop("prompt") if "prompt" in fields else check_messages(fields.pop("messages"))


def _describe(result: callboard.Result) -> dict[str, Any]:
    usage = result.usage
    choices = [_choice(choice, "logprobs" in result.options) for choice in result.choices]
    record = choices[0] | {
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "output_tokens": usage.output_tokens,
        },
        "seed": result.seed,
    }
    if len(choices) > 1:
        record["choices"] = choices
    if result.prompt_logprobs is not None:
        record["prompt_logprobs"] = [p and finite(p) for p in result.prompt_logprobs]
    if result.prompt_top_logprobs is not None:
        record["prompt_top_logprobs"] = list(map(_alternatives, result.prompt_top_logprobs))
    return record


def _choice(choice: callboard.Choice, with_logprobs: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "text": choice.text,
        "finish_reason": choice.finish_reason,
        "matched": choice.matched,
    }
    if choice.reasoning:
        fields["reasoning"] = choice.reasoning
    if choice.tool_calls:
        fields["tool_calls"] = list(map(attrs.asdict, choice.tool_calls))
    if with_logprobs:
        fields |= {"token_ids": choice.token_ids, "logprobs": list(map(finite, choice.logprobs))}
    if choice.top_logprobs is not None:
        fields["top_logprobs"] = list(map(_alternatives, choice.top_logprobs))
    return fields


def _alternatives(top: dict[int, float] | None) -> dict[int, float] | None:
    return top and {token: finite(logprob) for token, logprob in top.items()}
