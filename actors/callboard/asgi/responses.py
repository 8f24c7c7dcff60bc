"""/v1/responses, with nothing stored between calls."""

from collections.abc import Sequence
from typing import Any

import callboard
from callboard.asgi.call import Call, Events, effective_options
from callboard.asgi.encoding import Json
from callboard.asgi.failures import Failure
from callboard.asgi.fields import Fields
from callboard.asgi.logprobs import token_entries
from callboard.asgi.response_input import chat_tools, messages_of
from callboard.asgi.response_output import Output

_LOGPROBS = "message.output_text.logprobs"
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "temperature": None,
    "top_p": None,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
}
"""The fields of a request that its response repeats, and what it says of one that was left out."""


class ResponseCall(Call):
    id_prefix = "resp_"

    def read(self, fields: Fields) -> Sequence[Any]:
        self._output = Output()
        self._begun = False
        self._repeated = {name: fields.unread.get(name, _REPEATED[name]) for name in _REPEATED}
        fields.unsupported(
            "previous_response_id",
            "conversation",
            "prompt",
            reason="is not supported, since nothing is stored; send the whole input",
        )
        fields.unsupported("logprobs", reason="is not supported; use top_logprobs")
        fields.one_of("n", 1)
        fields.one_of("background", False)
        fields.one_of("truncation", "disabled")
        self.set_option("max_tokens", fields.take("max_output_tokens", int), "max_output_tokens")
        self.set_option("tools", chat_tools(fields.take("tools", list) or []), "tools")

        include = fields.take("include", list) or []
        # Reasoning comes in the clear, which serves a stateless client as the encrypted kind would.
        if any(name not in (_LOGPROBS, "reasoning.encrypted_content") for name in include):
            fields.refuse("include", f"is supported only for {_LOGPROBS}")
        alternatives = fields.take("top_logprobs", int) or 0
        if alternatives or _LOGPROBS in include:
            self.set_option("logprobs", alternatives, "top_logprobs")

        text, reasoning = fields.nested("text"), fields.nested("reasoning")
        self.set_format(text.nested("format"), "text")
        text.one_of("verbosity", "medium")
        text.finish()
        self.set_effort(reasoning, "effort", "reasoning")
        reasoning.one_of("summary", "auto")
        reasoning.finish()
        self._wire_names["messages"] = "input"
        return [messages_of(fields.take("instructions", str), fields.need("input", object))]

    def whole(self, results: Sequence[callboard.Result]) -> Json:
        self._add(results[0].choices[0])
        return self._conclude(results[0])

    def on_delta(self, prompt: int, delta: callboard.Delta) -> Events:
        self._add(delta)
        return self._output.take_events()

    def on_finished(self, prompt: int, finished: callboard.Finished) -> Events:
        return []

    def on_end(self, results: Sequence[callboard.Result]) -> Events:
        self._begin()
        response = self._conclude(results[0])
        self._output.emit(f"response.{response['status']}", response=response)
        return self._output.take_events()

    def on_failure(self, failure: Failure) -> Events:
        output, message = self._output, failure.message
        output.close("incomplete")
        # The specification has the flat fields, and the Python client raises only on `error`.
        output.emit("error", code=failure.code, message=message, param=None, error=failure.error)
        error = {"code": "server_error", "message": message}
        output.emit("response.failed", response=self._response("failed") | {"error": error})
        return output.take_events()

    def _begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._output.emit("response.created", response=self._response("in_progress"))
            self._output.emit("response.in_progress", response=self._response("in_progress"))

    def _add(self, drawn: callboard.Choice | callboard.Delta) -> None:
        self._begin()
        wanted = "logprobs" in self.options
        self._output.add(drawn, token_entries(self.model, drawn) if wanted else [])

    def _conclude(self, result: callboard.Result) -> Json:
        cut_short, usage = result.finish_reason == "length", result.usage
        status = "incomplete" if cut_short else "completed"
        self._output.close(status)
        return self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_short else None,
            "temperature": result.options["temperature"],
            "top_p": result.options["top_p"],
            "options": effective_options(result),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,  # OpenAI counts those that it bills for keeping.
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }

    def _response(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "output": [*self._output.items],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "metadata": self.metadata or {},
            "store": False,
            **self._repeated,
        }
