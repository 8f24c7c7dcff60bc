"""Renders a conversation with a checkpoint's template, and keeps what users wrote as text."""

import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import attrs
import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from callboard_runtime.errors import InvalidRequest, as_model_error
from callboard_runtime.text.disguise import Disguise, pattern_for
from callboard_runtime.text.long_text import join_from_end
from callboard_runtime.text.reasoning import CLOSE, OPEN, Phase
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallSyntax

_TURN_TAG = re.compile(r"(?!</?(think|tool_call|tool_response)>)[<\[].+[>\]]")
"""Tags for reasoning and tools do belong inside messages."""


@attrs.frozen
class Rendered:
    text: str
    disguise: Disguise
    phase: Phase
    """Where the reply begins."""


class ChatTemplate:
    def __init__(
        self, source: str, tool_source: str | None, tokenizer: Tokenizer, variables: dict[str, str]
    ) -> None:
        self._source, self._tool_source = source, tool_source or source
        self._tokenizer = tokenizer
        # Some tokenizers, DeepSeek's among them, do not mark the tokens that open a turn.
        tokenizer.adopt_controls(lambda token: token in source and bool(_TURN_TAG.fullmatch(token)))
        self._variables = variables
        self._compiled: dict[str, jinja2.Template] = {}
        self.call_syntax = CallSyntax.of_template(self._tool_source)
        self.can_switch_thinking = "enable_thinking" in source
        self.reasons = OPEN in source or CLOSE in source

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        thinking: bool | None = None,
    ) -> Rendered:
        template = self._template(self._tool_source if tools else self._source)
        disguise = Disguise(self._controls)
        switches = {} if thinking is None else {"enable_thinking": thinking}
        try:
            text = template.render(
                messages=disguise.apply(messages),
                tools=disguise.apply(tools or None),
                documents=None,
                add_generation_prompt=True,
                **self._variables,
                **switches,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            reason = disguise.remove(str(error))
            raise InvalidRequest(f"the chat template refused the messages: {reason}") from error
        return Rendered(text, disguise, self._phase_after(text))

    def encode(self, rendered: Rendered, last: int | None = None) -> list[int]:
        text, disguise, tokenizer = rendered.text, rendered.disguise, self._tokenizer
        if not disguise.is_used:
            return tokenizer.encode(text, last=last)
        parts = disguise.split(text)
        runs = (
            [tokenizer.control_tokens[parts[i]]]
            if i % 2
            else tokenizer.encode_as_text(parts[i], last)
            for i in reversed(range(len(parts)))
        )
        return join_from_end(runs, last)

    def _phase_after(self, text: str) -> Phase:
        if not self.reasons or text.rstrip().endswith(CLOSE):
            return Phase.ANSWER
        return Phase.REASONING if text.rstrip().endswith(OPEN) else Phase.UNDECIDED

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        return pattern_for(self._tokenizer.control_tokens)

    def _template(self, source: str) -> jinja2.Template:
        if source not in self._compiled:
            with as_model_error("the chat template is damaged"):
                self._compiled[source] = _environment().from_string(source)
        return self._compiled[source]


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's part for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """The settings and helpers that templates on the hub are written for."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **style: json.dumps(
        value, **{"ensure_ascii": False, **style}
    )
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
