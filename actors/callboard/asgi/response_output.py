"""Builds the Responses API's output items from deltas, with the events that announce each step."""

import itertools
import secrets

import attrs

import callboard
from callboard.asgi.call import Events
from callboard.asgi.encoding import Json

_ID_PREFIXES = {"reasoning": "rs_", "message": "msg_", "function_call": "fc_"}
_STEMS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
}


@attrs.define
class _OpenItem:
    kind: str
    id: str
    call: callboard.ToolCall | None
    pieces: list[str] = attrs.Factory(list)
    logprobs: list[Json] = attrs.Factory(list)

    def part(self) -> Json:
        part = {"type": _STEMS[self.kind], "text": "".join(self.pieces)}
        extras = {"annotations": [], "logprobs": [*self.logprobs]}
        return part | extras if self.kind == "message" else part

    def item(self, status: str) -> Json:
        item = {"id": self.id, "type": self.kind, "status": status}
        if call := self.call:
            return item | {"call_id": call.id, "name": call.name, "arguments": "".join(self.pieces)}
        content = [] if status == "in_progress" else [self.part()]
        extras: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return item | extras | {"content": content}


class Output:
    """One item is open at a time. Output of another kind closes it."""

    def __init__(self) -> None:
        self.items: list[Json] = []
        self._open: _OpenItem | None = None
        self._unsent_logprobs: list[Json] = []
        self._events: Events = []
        self._numbers = itertools.count()

    def emit(self, kind: str, **content: object) -> None:
        self._events.append({"type": kind, "sequence_number": next(self._numbers), **content})

    def take_events(self) -> Events:
        events, self._events = self._events, []
        return events

    def add(self, drawn: callboard.Choice | callboard.Delta, logprobs: list[Json]) -> None:
        self._unsent_logprobs += logprobs
        calls = drawn.tool_calls
        # A merged delta can hold the end of the open call and the text that follows it.
        if calls and self._is_open("function_call", calls[0]):
            self._extend("function_call", calls[0].arguments, calls[0])
            calls = calls[1:]
        if drawn.reasoning:
            self._extend("reasoning", drawn.reasoning)
        if drawn.text:
            self._extend("message", drawn.text)
        for call in calls:
            self._extend("function_call", call.arguments, call)

    def close(self, status: str) -> None:
        if (item := self._open) is None:
            return
        whole, stem = "".join(item.pieces), _STEMS[item.kind]
        if item.call:
            self._emit_about(item, f"{stem}.done", name=item.call.name, arguments=whole)
        else:
            self._take_logprobs(item)
            self._emit_about(item, f"{stem}.done", text=whole, logprobs=item.logprobs)
            self._emit_about(item, "content_part.done", part=item.part())
        done = item.item(status)
        self.emit("response.output_item.done", output_index=len(self.items), item=done)
        self.items.append(done)
        self._open = None

    def _is_open(self, kind: str, call: callboard.ToolCall | None) -> bool:
        item = self._open
        return bool(
            item and item.kind == kind and (item.call and item.call.id) == (call and call.id)
        )

    def _extend(self, kind: str, text: str, call: callboard.ToolCall | None = None) -> None:
        item = self._open if self._open and self._is_open(kind, call) else self._begin(kind, call)
        item.pieces.append(text)
        extras = {"logprobs": self._take_logprobs(item)} if kind == "message" else {}
        self._emit_about(item, f"{_STEMS[kind]}.delta", delta=text, **extras)

    def _begin(self, kind: str, call: callboard.ToolCall | None) -> _OpenItem:
        self.close("completed")
        item = self._open = _OpenItem(kind, _ID_PREFIXES[kind] + secrets.token_hex(12), call)
        begun = item.item("in_progress")
        self.emit("response.output_item.added", output_index=len(self.items), item=begun)
        if not call:
            self._emit_about(item, "content_part.added", part=item.part())
        return item

    def _take_logprobs(self, item: _OpenItem) -> list[Json]:
        """Only a message has a place for them."""
        if item.kind != "message":
            return []
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        item.logprobs += logprobs
        return logprobs

    def _emit_about(self, item: _OpenItem, kind: str, **content: object) -> None:
        place = {} if item.call else {"content_index": 0}
        index = len(self.items)
        self.emit(f"response.{kind}", item_id=item.id, output_index=index, **place, **content)
