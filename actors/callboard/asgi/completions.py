"""/v1/completions"""

from collections.abc import Sequence, Sized
from typing import Any

import callboard
from callboard.asgi.call import Events
from callboard.asgi.choices import ChoicesCall
from callboard.asgi.encoding import Json
from callboard.asgi.fields import Fields
from callboard.asgi.logprobs import Columns

MAX_CHOICES = 1024
"""Over all the prompts of one call."""
MAX_REPEATED_ITEMS = 2**22
"""What a call may have copied for each prompt or choice: listed tokens, and echoed ones."""


def is_text_or_ids(prompt: Any) -> bool:
    return isinstance(prompt, str) or (type(prompt) is list and set(map(type, prompt)) <= {int})


class CompletionCall(ChoicesCall):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def read(self, fields: Fields) -> Sequence[Any]:
        self._prompt_ids: list[list[int]] = []
        self._prompt_texts: list[str] = []
        self._scores: dict[int, callboard.Result | callboard.Delta] = {}
        self._columns: dict[int, Columns] = {}
        """For each choice that has begun."""

        self._n = n if (n := fields.take("n", int)) is not None else 1
        self.set_option("n", n, "n")
        self.set_option("logprobs", fields.take("logprobs", int), "logprobs")
        self._echo = fields.take("echo", bool)
        if self._echo and "logprobs" in self.options:
            self.set_option("prompt_logprobs_from", 0, "echo")
        self.set_format(fields.nested("response_format"), "response_format", "json_schema")
        fields.one_of("best_of", self._n)
        fields.one_of("suffix", "")

        prompt = fields.need("prompt", object)
        prompts = [prompt] if is_text_or_ids(prompt) else prompt
        if not isinstance(prompts, list) or not all(map(is_text_or_ids, prompts)):
            fields.refuse("prompt", "must be text, a list of token ids, or a list of those")
        if len(prompts) > 1 and len(prompts) * self._n > MAX_CHOICES:
            fields.refuse("prompt", f"and n come to more than {MAX_CHOICES} choices")
        listed = sum(len(v) for v in fields.unread.values() if isinstance(v, Sized))
        if (len(prompts) - 1) * listed > MAX_REPEATED_ITEMS:
            fields.refuse("prompt", "has too many entries for options of this size")
        return prompts

    async def prepare(
        self, runtime: callboard.Runtime, requests: Sequence[callboard.Request]
    ) -> None:
        if not self._echo and "logprobs" not in self.options:
            return
        self._prompt_ids = [request.prompt_token_ids for request in requests]
        copies = self._n * (1 + self.options.get("logprobs", 0))
        if self._echo and copies * sum(map(len, self._prompt_ids)) > MAX_REPEATED_ITEMS:
            self._fields.refuse("echo", f"would return more than {MAX_REPEATED_ITEMS} tokens")
        for prompt, ids in zip(self.prompts, self._prompt_ids, strict=True):
            as_sent = isinstance(prompt, str) and "truncate_prompt_tokens" not in self.options
            self._prompt_texts.append(prompt if as_sent else await runtime.detokenize(ids))

    def whole(self, results: Sequence[callboard.Result]) -> Json:
        self._scores = dict(enumerate(results))
        choices = [
            self._choice(prompt, choice, choice.finish_reason)
            for prompt, result in enumerate(results)
            for choice in result.choices
        ]
        return self.envelope(choices, results)

    def on_delta(self, prompt: int, delta: callboard.Delta) -> Events:
        self._scores.setdefault(prompt, delta)
        choice = self._choice(prompt, delta, None)
        return [self.chunk(choice)] if choice["text"] or choice["logprobs"] else []

    def on_finished(self, prompt: int, finished: callboard.Finished) -> Events:
        nothing = callboard.Delta(finished.index, "", [], [])
        return [self.chunk(self._choice(prompt, nothing, finished.reason))]

    def _choice(
        self, prompt: int, drawn: callboard.Choice | callboard.Delta, ending: str | None
    ) -> Json:
        index, text, logprobs = prompt * self._n + drawn.index, drawn.text, None
        echoes = self._echo and index not in self._columns
        if index not in self._columns:
            start = len(self._prompt_texts[prompt]) if self._prompt_texts else 0
            self._columns[index] = Columns(self.model, start)
        if "logprobs" in self.options:
            logprobs = self._columns[index].add(drawn.token_ids, drawn.logprobs, drawn.top_logprobs)
        if echoes:
            text = self._prompt_texts[prompt] + text
            if logprobs:
                echoed = self._prompt_columns(prompt)
                logprobs = {name: echoed[name] + column for name, column in logprobs.items()}
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": ending}

    def _prompt_columns(self, prompt: int) -> Json:
        scores, columns = self._scores[prompt], Columns(self.model)
        echoed = columns.add(
            self._prompt_ids[prompt], scores.prompt_logprobs or [], scores.prompt_top_logprobs
        )
        # A tokenizer may put BOS or a space before the text that was sent.
        added = columns.offset - len(self._prompt_texts[prompt])
        return echoed | {"text_offset": [max(0, at - added) for at in echoed["text_offset"]]}
