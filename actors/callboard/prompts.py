"""Turns what a caller gives as a prompt into token ids."""

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any, TypeAlias

import attrs

from callboard.errors import InvalidRequest
from callboard_runtime.parts import ModelParts
from callboard_runtime.text.messages import normalize_messages, normalize_tools
from callboard_runtime.text.reasoning import Phase

Message: TypeAlias = Mapping[str, Any]
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]

_CHAT_OPTIONS = ("tools", "thinking", "reasoning_budget")


@attrs.frozen
class Encoded:
    token_ids: list[int]
    is_chat: bool = False
    phase: Phase = Phase.ANSWER


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple | range) and not (
        prompt and isinstance(prompt[0], Mapping)
    )


def encode_prompt(
    parts: ModelParts, prompt: Any, options: Mapping[str, Any], max_length: int | None
) -> Encoded:
    """Text is read only as far as it takes to truncate it, or to see it exceed `max_length`."""
    if isinstance(prompt, Encoded):
        return prompt
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    last = options.get("truncate_prompt_tokens") or (max_length and max_length + 1)
    if isinstance(prompt, list | tuple) and not is_token_ids(prompt):
        encoded = _encode_chat(parts, prompt, options, last)
    elif used := [name for name in _CHAT_OPTIONS if options.get(name) not in (None, [])]:
        raise InvalidRequest(f"{used[0]} needs chat messages as the prompt")
    elif isinstance(prompt, str):
        tokenizer = parts.require_tokenizer("a text prompt")
        encoded = Encoded(tokenizer.encode(prompt, add_special_tokens=True, last=last))
    elif is_token_ids(prompt):
        encoded = Encoded(prompt[-last:] if last else prompt)
    else:
        kind = type(prompt).__name__
        raise InvalidRequest(f"a prompt is text, token ids or chat messages, not {kind}")
    ids = encoded.token_ids
    if max_length is not None and len(ids) > max_length:
        raise InvalidRequest(too_long(f"{len(ids)} or more tokens", max_length))
    return attrs.evolve(encoded, token_ids=check_token_ids("prompt", ids, parts.info.vocab_size))


def check_token_ids(field: str, values: Any, vocab_size: int) -> list[int]:
    try:
        ids = [index(value) for value in values]  # Unlike `map`, this lets other threads run.
    except TypeError:
        raise InvalidRequest(f"{field}: token ids must be integers") from None
    stray = next((id_ for id_ in ids if not 0 <= id_ < vocab_size), None)
    if stray is not None:
        shown = stray if abs(stray) < 2**64 else "of that size"
        raise InvalidRequest(f"{field}: token id {shown} is outside the vocabulary of {vocab_size}")
    return ids


def _encode_chat(
    parts: ModelParts, messages: Sequence[Any], options: Mapping[str, Any], last: int | None
) -> Encoded:
    chat, name = parts.chat, parts.info.name
    if chat is None:
        raise InvalidRequest(f"{name} has no chat template, so its prompts are text or token ids")
    tools, thinking = normalize_tools(options.get("tools", ())), options.get("thinking")
    if tools and chat.call_syntax is None:
        raise InvalidRequest(
            f"tools: the chat template of {name} has no Hermes, Qwen3.5 or Llama 3 calls"
        )
    if "reasoning_budget" in options and not chat.reasons:
        raise InvalidRequest(
            f"reasoning_budget: the chat template of {name} has no reasoning block"
        )
    if thinking not in (None, chat.reasons) and not chat.can_switch_thinking:
        raise InvalidRequest(f"thinking: the chat template of {name} has no such switch")
    rendered = chat.render(normalize_messages(messages), tools, thinking)
    return Encoded(chat.encode(rendered, last), is_chat=True, phase=rendered.phase)


def too_long(size: str, context: int) -> str:
    return f"the prompt is too long: its {size} leave no room in the context of {context} tokens"
