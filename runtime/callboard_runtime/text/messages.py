"""Checks chat messages and tools, and puts them into the form that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from callboard_runtime.errors import InvalidRequest

_ROLE = re.compile(r"[A-Za-z_]{1,32}")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


def normalize_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Copies of the messages, with text for content and objects for a tool call's arguments."""
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(message: Any, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise InvalidRequest(f"{where} must be a mapping with a role and content")
    role = message.get("role")
    if not isinstance(role, str) or not _ROLE.fullmatch(role):
        raise InvalidRequest(f"{where}.role must be a word such as 'user'")
    normal = {key: value for key, value in message.items() if value is not None}
    calls, content = normal.pop("tool_calls", None), message.get("content")
    if calls:
        if not isinstance(calls, list | tuple):
            raise InvalidRequest(f"{where}.tool_calls must be a list")
        normal["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    normal["content"] = "" if content is None and calls else _text(content, f"{where}.content")
    return normal


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise InvalidRequest(f"{where} must be text, not {type(content).__name__}")
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise InvalidRequest(f"{where}[{i}]: only text parts are supported, not {kind!r:.40}")
    return "\n".join(part["text"] for part in content)


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"{where} needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"{where}: the arguments are not JSON: {error}") from None
    return {**call, "function": {**function, "arguments": arguments}}


def normalize_tools(tools: Sequence[Any]) -> list[dict[str, Any]]:
    """Each tool as `{"type": "function", "function": {...}}`, whether or not it came wrapped."""
    normal: dict[str, dict[str, Any]] = {}
    for i, tool in enumerate(tools):
        if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
            raise InvalidRequest(f"tools[{i}] must be a mapping that describes a function")
        function = tool.get("function") or {k: v for k, v in tool.items() if k != "type"}
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise InvalidRequest(f"tools[{i}] needs a name of letters, digits and _.:/-")
        if name in normal:
            raise InvalidRequest(f"tools: two are named {name}")
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise InvalidRequest(f"tools[{i}]: parameters must be a JSON schema")
        normal[name] = {"type": "function", "function": dict(function)}
    return list(normal.values())
