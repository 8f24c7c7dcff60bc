"""Takes tool calls out of an answer as it arrives. `grammars` makes sure that they are well formed.

Hermes:   text <tool_call> {"name": "f", "arguments": {...}} </tool_call> text ...
Llama 3:  {"name": "f", "parameters": {...}}            as the whole answer
"""

import enum
import re
from collections.abc import Callable

import attrs

from callboard_runtime.text.markers import WHITESPACE, Scanner

OPEN, CLOSE = "<tool_call>", "</tool_call>"
LLAMA_OPENING = r'[ \t\r\n]*\{[ \t\r\n]*"name"'
_MAY_OPEN = re.compile(r'[ \t\r\n]*(\{[ \t\r\n]*("(n(a(me?)?)?)?)?)?')
_HEAD = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"\w+"\s*:\s*(?=\{)')


class CallFormat(enum.Enum):
    """The value is the key that a call's arguments go under."""

    HERMES = "arguments"
    LLAMA3 = "parameters"

    @classmethod
    def of_template(cls, source: str) -> "CallFormat | None":
        if "tools" not in source:
            return None
        if OPEN in source and "<function=" not in source and "<arg_key>" not in source:
            return cls.HERMES
        return cls.LLAMA3 if "<|start_header_id|>" in source and "parameters" in source else None


@attrs.define
class ToolCall:
    """A call that the model asks for. In a `Delta`, `arguments` is only the newest part."""

    index: int
    id: str
    name: str
    arguments: str
    """A JSON object, which is whole unless the choice was cut short."""


def add_fragments(calls: list[ToolCall], fragments: list[ToolCall]) -> None:
    for fragment in fragments:
        if calls and calls[-1].index == fragment.index:
            calls[-1].arguments += fragment.arguments
        else:
            calls.append(attrs.evolve(fragment))


class CallSplitter:
    """A state machine. Each state takes what it can of the text, and returns the rest."""

    def __init__(self, call_format: CallFormat, id_prefix: str) -> None:
        self._id_prefix = id_prefix
        self._state: Callable[[str], str] = (
            self._before_call if call_format is CallFormat.HERMES else self._at_start
        )
        self._opener, self._closer = Scanner([OPEN], trim=True), Scanner([CLOSE])
        self._held = ""
        self._call = ToolCall(-1, "", "", "")
        self._depth, self._in_string, self._escaped = 0, False, False
        self._content = ""
        self._fragments: list[ToolCall] = []

    def feed(self, text: str) -> tuple[str, list[ToolCall]]:
        """Return the part of the text that is outside calls, and fragments of the calls."""
        self._content, self._fragments = "", []
        while text:
            text = self._state(text)
        return self._content, self._fragments

    def flush(self) -> str:
        return self._held if self._state == self._at_start else self._opener.flush()

    def _at_start(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if re.match(LLAMA_OPENING, text):
            self._state = self._in_head
        elif _MAY_OPEN.fullmatch(text):
            text, self._held = "", text
        else:
            self._state = self._in_plain_answer
        return text

    def _in_plain_answer(self, text: str) -> str:
        self._content += text
        return ""

    def _before_call(self, text: str) -> str:
        content, opened, rest = self._opener.feed(text)
        self._content += content
        if opened:
            self._state = self._in_head
        return rest

    def _in_head(self, text: str) -> str:
        self._held += text
        if not (head := _HEAD.search(self._held)):
            return ""
        index = self._call.index + 1
        self._call = ToolCall(index, f"{self._id_prefix}{index}", head[1], "")
        rest, self._held, self._state = self._held[head.end() :], "", self._in_arguments
        return rest

    def _in_arguments(self, text: str) -> str:
        end = len(text)
        for position, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                end, self._state = position + 1, self._in_tail
                break
        self._fragments.append(attrs.evolve(self._call, arguments=text[:end]))
        return text[end:]

    def _in_tail(self, text: str) -> str:
        _, closed, rest = self._closer.feed(text)
        if closed:
            self._state = self._after_call
        return rest

    def _after_call(self, text: str) -> str:
        if text := text.lstrip(WHITESPACE):
            self._state = self._before_call
        return text
