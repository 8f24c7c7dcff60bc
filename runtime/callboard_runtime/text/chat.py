"""Renders a conversation with a checkpoint's template, and keeps what users wrote as text."""

import json
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import attrs
import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from callboard_runtime.errors import InvalidRequest, ModelError
from callboard_runtime.text.reasoning import CLOSE, OPEN, Phase
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallFormat

_TURN_TAG = re.compile(r"(?!</?(think|tool_call|tool_response)>)[<\[].+[>\]]")
"""Tags for reasoning and tools do belong inside messages."""


@attrs.frozen
class Rendered:
    text: str
    defuser: str
    """A random string, put inside each control token that the conversation itself spells out."""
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
        self.call_format = CallFormat.of_template(self._tool_source)
        self.can_switch_thinking = "enable_thinking" in source
        self.reasons = OPEN in source or CLOSE in source

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        thinking: bool | None = None,
    ) -> Rendered:
        template = self._template(self._tool_source if tools else self._source)
        defuser = secrets.token_hex(16)
        switches = {} if thinking is None else {"enable_thinking": thinking}
        try:
            text = template.render(
                messages=self._defuse(messages, defuser),
                tools=self._defuse(tools or None, defuser),
                documents=None,
                add_generation_prompt=True,
                **self._variables,
                **switches,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            reason = str(error).replace(defuser, "")
            raise InvalidRequest(f"the chat template refused the messages: {reason}") from error
        return Rendered(text, defuser, self._phase_after(text))

    def encode(self, rendered: Rendered) -> list[int]:
        if rendered.defuser not in rendered.text:
            return self._tokenizer.encode(rendered.text)
        ids = []
        for index, part in enumerate(self._controls.split(rendered.text)):
            if index % 2:
                ids.append(self._tokenizer.control_tokens[part])
            else:
                ids += self._tokenizer.encode_as_text(part.replace(rendered.defuser, ""))
        return ids

    def _phase_after(self, text: str) -> Phase:
        if not self.reasons or text.rstrip().endswith(CLOSE):
            return Phase.ANSWER
        return Phase.REASONING if text.rstrip().endswith(OPEN) else Phase.UNDECIDED

    def _defuse(self, value: Any, defuser: str) -> Any:
        if isinstance(value, str):
            return self._controls.sub(lambda found: found[0][0] + defuser + found[0][1:], value)
        if isinstance(value, Mapping):
            return {self._defuse(k, defuser): self._defuse(v, defuser) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._defuse(item, defuser) for item in value]
        return value

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        longest_first = sorted(self._tokenizer.control_tokens, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def _template(self, source: str) -> jinja2.Template:
        if source not in self._compiled:
            try:
                self._compiled[source] = _environment().from_string(source)
            except jinja2.TemplateError as error:
                raise ModelError(f"the chat template is damaged: {error}") from error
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
