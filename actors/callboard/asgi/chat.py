"""/v1/chat/completions"""

from collections.abc import Sequence
from typing import Any

import callboard
from callboard.asgi.call import Events
from callboard.asgi.choices import ChoicesCall
from callboard.asgi.encoding import Json
from callboard.asgi.fields import Fields
from callboard.asgi.logprobs import token_entries
from callboard.wire import check_messages


def read_messages(messages: Any) -> list[Json]:
    for i, message in enumerate(check_messages(messages)):
        Fields(message, f"messages[{i}]").unsupported("audio", "function_call", "refusal")
    # Few chat templates know OpenAI's newer name for the system role.
    return [m | {"role": "system"} if m.get("role") == "developer" else m for m in messages]


class ChatCall(ChoicesCall):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def read(self, fields: Fields) -> Sequence[Any]:
        self._calls_begun: dict[int, int] = {}
        """For each choice that has sent a chunk, how many tool calls it has begun."""
        if (limit := fields.take("max_completion_tokens", int)) is not None:
            fields.discard("max_tokens")
            self.set_option("max_tokens", limit, "max_completion_tokens")
        alternatives = fields.take("top_logprobs", int) or 0
        if fields.take("logprobs", bool):
            self.set_option("logprobs", alternatives, "top_logprobs")
        elif alternatives:
            fields.refuse("top_logprobs", "needs logprobs to be true")
        self.set_format(fields.nested("response_format"), "response_format", "json_schema")
        self.set_effort(fields, "reasoning_effort", "reasoning_effort")
        fields.one_of("modalities", ["text"])
        fields.one_of("verbosity", "medium")
        fields.unsupported("functions", "function_call", reason="is not supported; use tools")
        return [read_messages(fields.need("messages", list))]

    def whole(self, results: Sequence[callboard.Result]) -> Json:
        choices = [
            {
                "index": choice.index,
                "message": choice.message
                | {"content": choice.text or (None if choice.tool_calls else ""), "refusal": None},
                "logprobs": self._logprobs(choice),
                "finish_reason": _ending(choice.finish_reason, bool(choice.tool_calls)),
            }
            for choice in results[0].choices
        ]
        return self.envelope(choices, results)

    def on_delta(self, prompt: int, delta: callboard.Delta) -> Events:
        events = self._begin(delta.index)
        change: Json = {}
        if delta.reasoning:
            change["reasoning_content"] = delta.reasoning
        if delta.text:
            change["content"] = delta.text
        if delta.tool_calls:
            change["tool_calls"] = [self._fragment(delta.index, f) for f in delta.tool_calls]
        if (logprobs := self._logprobs(delta)) or change:
            events.append(self._chunk_of(delta.index, change, logprobs))
        return events

    def on_finished(self, prompt: int, finished: callboard.Finished) -> Events:
        events = self._begin(finished.index)
        ending = _ending(finished.reason, bool(self._calls_begun[finished.index]))
        return [*events, self._chunk_of(finished.index, {}, ending=ending)]

    def _begin(self, index: int) -> Events:
        if index in self._calls_begun:
            return []
        self._calls_begun[index] = 0
        return [self._chunk_of(index, {"role": "assistant", "content": ""})]

    def _fragment(self, index: int, call: callboard.ToolCall) -> Json:
        """Clients join every string that they get, so the id and the name go only once."""
        if call.index < self._calls_begun[index]:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_begun[index] += 1
        function = {"name": call.name, "arguments": call.arguments}
        return {"index": call.index, "id": call.id, "type": "function", "function": function}

    def _chunk_of(
        self, index: int, change: Json, logprobs: Json | None = None, ending: str | None = None
    ) -> Json:
        return self.chunk(
            {"index": index, "delta": change, "logprobs": logprobs, "finish_reason": ending}
        )

    def _logprobs(self, drawn: callboard.Choice | callboard.Delta) -> Json | None:
        if "logprobs" not in self.options:
            return None
        return {"content": token_entries(self.model, drawn), "refusal": None}


def _ending(reason: str, has_calls: bool) -> str:
    return "tool_calls" if has_calls and reason == "stop" else reason
