"""Takes tool calls out of an answer as it arrives. `shapes` makes sure that they are well formed.

Hermes:   text <tool_call> {"name": "f", "arguments": {...}} </tool_call> text ...
Tagged:   text <tool_call> <function=f> <parameter=key> ... </function> </tool_call> text ...
Llama 3:  {"name": "f", "parameters": {...}}     as the whole answer, perhaps after <|python_tag|>

A constrained answer may hold any text, so beside one a call has to come first, and with its tag.
"""

import enum
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from callboard_runtime.text.markers import GAP, MAX_GAP, Scanner, skip_gap
from callboard_runtime.text.parameters import ParameterReader, parameters_of

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
CALL_START = rf'{GAP}\{{{GAP}"name"'
_PART_OF_CALL_START = re.compile(rf'{GAP}(\{{{GAP}("(n(a(me?)?)?)?)?)?')
_HEAD = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"\w+"\s*:\s*(?=\{)')
_TAGGED_HEAD = re.compile(r"<function=([^>]+)>")


class CallSyntax(enum.Enum):
    HERMES = enum.auto()
    TAGGED = enum.auto()
    LLAMA3 = enum.auto()

    @classmethod
    def of_template(cls, source: str) -> "CallSyntax | None":
        # Other formats use some of the same tags.
        if "tools" not in source or "<arg_key>" in source:
            return None
        if "<function=" in source:
            return cls.TAGGED if OPEN in source and "<parameter=" in source else None
        if OPEN in source:
            return cls.HERMES
        return cls.LLAMA3 if "<|start_header_id|>" in source and "parameters" in source else None


@attrs.frozen
class CallFormat:
    """What one request may call, and how a call is written."""

    syntax: CallSyntax
    functions: Mapping[str, Mapping[str, Any]]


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

    def __init__(self, call_format: CallFormat, id_prefix: str, constrained: bool) -> None:
        among_text = call_format.syntax is not CallSyntax.LLAMA3
        self._format = call_format
        self._id_prefix = id_prefix
        self._tag = OPEN if among_text else PYTHON_TAG
        self._needs_tag = constrained
        self._state: Callable[[str], str] = (
            self._before_call if among_text and not constrained else self._at_start
        )
        self._opener, self._closer = Scanner([OPEN], trim=True), Scanner([CLOSE])
        self._start = self._head = ""
        self._gap = 0
        self._call = ToolCall(-1, "", "", "")
        self._reader: _ObjectReader | ParameterReader = _ObjectReader()
        self._content = ""
        self._fragments: list[ToolCall] = []

    def feed(self, text: str) -> tuple[str, list[ToolCall]]:
        """Return the part of the text that is outside calls, and fragments of the calls."""
        self._content, self._fragments = "", []
        while text:
            text = self._state(text)
        return self._content, self._fragments

    @property
    def held(self) -> str:
        """Text that is content unless a call turns out to begin in it."""
        return self._start + self._opener.held

    def flush(self) -> str:
        start, self._start = self._start, ""
        return start + self._opener.flush()

    def _at_start(self, text: str) -> str:
        text, self._start = self._start + text, ""
        bare = not self._needs_tag
        if text.startswith(self._tag) or (bare and re.match(CALL_START, text)):
            self._state = self._in_head
        elif self._tag.startswith(text) or (bare and _PART_OF_CALL_START.fullmatch(text)):
            text, self._start = "", text
        else:
            self._state = self._in_plain_answer
        return text

    def _in_plain_answer(self, text: str) -> str:
        self._content += text
        return ""

    def _before_call(self, text: str) -> str:
        text, self._gap = skip_gap(text, self._gap)
        content, opened, rest = self._opener.feed(text)
        self._content += content
        if opened:
            self._state = self._in_head
        return rest

    def _in_head(self, text: str) -> str:
        self._head += text
        tagged = self._format.syntax is CallSyntax.TAGGED
        if not (head := (_TAGGED_HEAD if tagged else _HEAD).search(self._head)):
            return ""
        function = self._format.functions[head[1]]
        self._reader = ParameterReader(parameters_of(function)) if tagged else _ObjectReader()
        index = self._call.index + 1
        self._call = ToolCall(index, f"{self._id_prefix}{index}", head[1], "")
        rest, self._head, self._state = self._head[head.end() :], "", self._in_arguments
        return rest

    def _in_arguments(self, text: str) -> str:
        arguments, rest = self._reader.feed(text)
        if arguments:
            self._fragments.append(attrs.evolve(self._call, arguments=arguments))
        if self._reader.done:
            self._state = self._in_tail
        return rest

    def _in_tail(self, text: str) -> str:
        _, closed, rest = self._closer.feed(text)
        if closed:
            self._state, self._gap = self._before_call, MAX_GAP
        return rest


@attrs.define
class _ObjectReader:
    """Finds the end of a JSON object."""

    done: bool = False
    _depth: int = 0
    _in_string: bool = False
    _escaped: bool = False

    def feed(self, text: str) -> tuple[str, str]:
        """Return the part of the text that belongs to the object, and the rest."""
        for end, character in enumerate(text, 1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            else:
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self.done = True
                return text[:end], text[end:]
        return text, ""
