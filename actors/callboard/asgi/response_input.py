"""Turns the Responses API's input items and tools into chat messages and chat tools."""

from typing import Any

from callboard import InvalidRequest
from callboard.asgi.encoding import Json
from callboard.asgi.fields import Fields

_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")


def messages_of(instructions: str | None, items: Any) -> list[Json]:
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise InvalidRequest("input must be text, or a list of one or more items")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for i, item in enumerate(items):
        _add_item(messages, Fields(item, f"input[{i}]"))
    return messages


def _add_item(messages: list[Json], item: Fields) -> None:
    """Reasoning, text and calls are separate items, and one assistant's turn in a template."""
    match item.one_of("type", "message", "reasoning", "function_call", "function_call_output"):
        case "reasoning":
            item.unsupported("encrypted_content")
            thoughts = _text(item, "content") if "content" in item.unread else ""
            messages.append({"role": "assistant", "content": "", "reasoning_content": thoughts})
        case "function_call":
            function = {"name": item.need("name", str), "arguments": item.need("arguments", str)}
            call = {"id": item.need("call_id", str), "type": "function", "function": function}
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).append(call)
        case "function_call_output":
            call_id, output = item.need("call_id", str), _text(item, "output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case _:
            role = item.one_of("role", "user", "assistant", "system", "developer")
            role, text = role or item.need("role", str), _text(item, "content")
            role = "system" if role == "developer" else role
            last = messages[-1] if messages else {}
            if last.get("role") == role == "assistant" and not last["content"]:
                last["content"] = text
            else:
                messages.append({"role": role, "content": text})


def _text(item: Fields, name: str) -> str:
    content = item.need(name, object)
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        item.refuse(name, "must be text or a list of parts")
    for i, part in enumerate(content):
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            item.refuse(f"{name}[{i}]:", f"only text parts are supported, not {kind!r:.40}")
    return "\n".join(part["text"] for part in content)


def chat_tools(tools: list[Any]) -> list[Json]:
    return [_chat_tool(Fields(tool, f"tools[{i}]")) for i, tool in enumerate(tools)]


def _chat_tool(tool: Fields) -> Json:
    tool.one_of("type", "function")
    tool.discard("strict")  # A schema is always enforced.
    function = {
        "name": tool.need("name", str),
        "description": tool.take("description", str),
        "parameters": tool.take("parameters", dict),
    }
    tool.finish()
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
