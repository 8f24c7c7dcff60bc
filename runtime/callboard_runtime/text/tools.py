"""Takes tool calls out of an answer as it arrives. `shapes` makes sure that they are well formed.

Hermes:   text <tool_call> {"name": "f", "arguments": {...}} </tool_call> text ...
Llama 3:  {"name": "f", "parameters": {...}}     as the whole answer, perhaps after <|python_tag|>

A constrained answer may hold any text, so beside one a call has to come first, and with its tag.
"""

import enum
import re
from collections.abc import Callable

import attrs

from callboard_runtime.text.markers import GAP, MAX_GAP, Scanner, skip_gap

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
CALL_START = rf'{GAP}\{{{GAP}"name"'
_PART_OF_CALL_START = re.compile(rf'{GAP}(\{{{GAP}("(n(a(me?)?)?)?)?)?')
_HEAD = re.compile(r'"name"\s*:\s*"([^"]+)"\s*,\s*"\w+"\s*:\s*(?=\{)')


class CallFormat(enum.Enum):
    """The value is the key that a call's arguments go under."""

    HERMES = "arguments"
    LLAMA3 = "parameters"

    @classmethod
    def of_template(cls, source: str) -> "CallFormat | None":
        # Some templates use the same tags around arguments that are not JSON.
        if "tools" not in source or "<function=" in source or "<arg_key>" in source:
            return None
        if OPEN in source:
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

    def __init__(self, call_format: CallFormat, id_prefix: str, constrained: bool) -> None:
        hermes = call_format is CallFormat.HERMES
        self._id_prefix = id_prefix
        self._tag = OPEN if hermes else PYTHON_TAG
        self._needs_tag = constrained
        self._state: Callable[[str], str] = (
            self._before_call if hermes and not constrained else self._at_start
        )
        self._opener, self._closer = Scanner([OPEN], trim=True), Scanner([CLOSE])
        self._start = self._head = ""
        self._gap = 0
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
        if not (head := _HEAD.search(self._head)):
            return ""
        index = self._call.index + 1
        self._call = ToolCall(index, f"{self._id_prefix}{index}", head[1], "")
        rest, self._head, self._state = self._head[head.end() :], "", self._in_arguments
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
            self._state, self._gap = self._before_call, MAX_GAP
        return rest
