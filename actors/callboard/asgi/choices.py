"""The envelope of choices and usage that chat completions and text completions share."""

from collections.abc import Sequence
from typing import ClassVar

import callboard
from callboard.asgi.call import Call, Events, effective_options
from callboard.asgi.encoding import DONE, Json
from callboard.asgi.failures import Failure


class ChoicesCall(Call):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def envelope(self, choices: list[Json], results: Sequence[callboard.Result]) -> Json:
        return self._wrap(self.whole_object, choices) | {
            "usage": _usage(results),
            "options": effective_options(results[0]),
        }

    def chunk(self, *choices: Json) -> Json:
        chunk = self._wrap(self.chunk_object, list(choices))
        if self.include_usage:
            chunk["usage"] = None
        return chunk

    def on_end(self, results: Sequence[callboard.Result]) -> Events:
        return [self.chunk() | {"usage": _usage(results)}, DONE] if self.include_usage else [DONE]

    def on_failure(self, failure: Failure) -> Events:
        return [{"error": failure.error}]

    def _wrap(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }


def _usage(results: Sequence[callboard.Result]) -> Json:
    usages = [result.usage for result in results]
    prompt = sum(usage.prompt_tokens for usage in usages)
    output = sum(usage.output_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": sum(u.cached_tokens for u in usages)},
        "completion_tokens_details": {"reasoning_tokens": sum(u.reasoning_tokens for u in usages)},
    }
