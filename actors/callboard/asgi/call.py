"""What OpenAI's three ways of asking for text have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import callboard
from callboard.asgi.encoding import Json
from callboard.asgi.failures import Failure
from callboard.asgi.fields import Fields

Events: TypeAlias = list[Json | str]

REASONING_BUDGETS = {"minimal": 128, "low": 1024, "medium": 4096}
_EFFORTS = ("none", *REASONING_BUDGETS, "high", "xhigh", "max")


class Call(ABC):
    """Reads one body into prompts and options, and words the answer. It does no I/O."""

    id_prefix: ClassVar[str]

    def __init__(
        self, fields: Fields, model: callboard.Model, model_name: str, wire_names: dict[str, str]
    ) -> None:
        self.id = self.id_prefix + secrets.token_hex(12)
        self.created = int(time.time())
        self.model, self.model_name = model, model_name
        self.options: Json = {}
        self._fields, self._wire_names = fields, wire_names

        self.stream = bool(fields.take("stream", bool))
        stream_options = fields.nested("stream_options")
        self.include_usage = bool(stream_options.take("include_usage", bool))
        stream_options.one_of("include_obfuscation", False)
        stream_options.finish()
        self.metadata = fields.take("metadata", dict)
        fields.discard("user", "safety_identifier", "prompt_cache_key")
        fields.one_of("store", False)
        fields.one_of("service_tier", "auto", "default")
        fields.unsupported(
            "prompt_logprobs_from", reason="is not supported; use echo on /v1/completions"
        )
        self.prompts = self.read(fields)
        for name, value in fields.unread.items():
            self.set_option(name, value, name)

    @abstractmethod
    def read(self, fields: Fields) -> Sequence[Any]:
        """Take this route's own fields, and return the prompts. What is left counts as options."""

    async def prepare(  # noqa: B027
        self, runtime: callboard.Runtime, requests: Sequence[callboard.Request]
    ) -> None:
        """Called once all prompts are admitted."""

    @abstractmethod
    def whole(self, results: Sequence[callboard.Result]) -> Json:
        """The answer when it is not streamed."""

    @abstractmethod
    def on_delta(self, prompt: int, delta: callboard.Delta) -> Events: ...

    @abstractmethod
    def on_finished(self, prompt: int, finished: callboard.Finished) -> Events: ...

    @abstractmethod
    def on_end(self, results: Sequence[callboard.Result]) -> Events: ...

    @abstractmethod
    def on_failure(self, failure: Failure) -> Events: ...

    def set_option(self, option: str, value: Any, field: str) -> None:
        if value is None:
            return
        if self.options.setdefault(option, value) != value:
            earlier, self._wire_names[option] = self._wire_names[option], field
            self._fields.refuse(field, f"conflicts with {earlier}")
        self._wire_names[option] = field

    def set_effort(self, source: Fields, name: str, field: str) -> None:
        if effort := source.one_of(name, *_EFFORTS):
            self.set_option("thinking", effort != "none", field)
            self.set_option("reasoning_budget", REASONING_BUDGETS.get(effort), field)

    def set_format(self, form: Fields, field: str, schema_under: str | None = None) -> None:
        if not form.unread:
            return
        kind = form.one_of("type", "text", "json_object", "json_schema") or form.need("type", str)
        if kind == "json_object":
            self.set_option("json_object", True, field)
        elif kind == "json_schema":
            holder = form.nested(schema_under) if schema_under else form
            self.set_option("json_schema", holder.need("schema", dict), field)
            holder.discard("name", "description", "strict")  # A schema is always enforced.
            holder.finish()
        form.finish()


def effective_options(result: callboard.Result) -> Json:
    """The numbers that the request ran with, defaults and seed included."""
    return {
        name: value
        for name, value in result.options.items()
        if isinstance(value, int | float) and name != "stream_interval"
    }
