"""Turns one choice's tokens into text, reasoning and tool calls.

Tokens go in one at a time, so the outcome cannot depend on how ticks grouped them:

    bytes ──▶ characters ──▶ reasoning | answer ──▶ tool calls | content ──▶ stop strings
"""

import codecs

import attrs

from callboard_runtime.text import reasoning, tools
from callboard_runtime.text.markers import Scanner
from callboard_runtime.text.reasoning import Phase, ReasoningSplitter
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallFormat, CallSplitter, ToolCall, add_fragments

TAGS = (reasoning.OPEN, reasoning.CLOSE, tools.OPEN, tools.CLOSE)
"""Some tokenizers count these as control tokens. A reply has to see them all the same."""


@attrs.frozen
class ReplyStyle:
    """What to look for in the replies to one request."""

    starts_text: bool = False
    """True of a chat reply, and false of one that continues its prompt's text."""
    phase: Phase = Phase.ANSWER
    call_format: CallFormat | None = None
    stop: tuple[str, ...] = ()


class Reply:
    """`text`, `reasoning` and `calls` grow by what is certain. The owner empties them."""

    def __init__(self, tokenizer: Tokenizer | None, style: ReplyStyle, call_id_prefix: str) -> None:
        self.text = self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.matched: str | None = None
        self.size = 0
        """The bytes of all tokens so far."""
        self._bytes_of = tokenizer.text_bytes if tokenizer else lambda token: b""
        self._undecoded = b""
        self._drop_space = bool(style.starts_text and tokenizer and tokenizer.adds_leading_space)
        self._reasoning = None if style.phase is Phase.ANSWER else ReasoningSplitter(style.phase)
        self._calls = CallSplitter(style.call_format, call_id_prefix) if style.call_format else None
        self._stops = Scanner(style.stop) if style.stop else None
        self._tags: dict[int | None, bytes] = {}
        if tokenizer and (self._reasoning or self._calls):
            self._tags = {tokenizer.id_of(tag): tag.encode() for tag in TAGS}

    def push(self, token: int, may_stop: bool) -> None:
        """Take a token. If it completes a stop string, and `may_stop`, that becomes `matched`."""
        text = self._decode(token)
        if self._reasoning:
            thought, text = self._reasoning.feed(text)
            self.reasoning += thought
        self._add_answer(text, may_stop)

    def push_stop_token(self, token: int) -> None:
        """A stop token adds no text, but what it spells can still complete a stop string."""
        if self._stops:
            held = self._stops.flush()
            clear, self.matched, _ = self._stops.feed(
                held + self._bytes_of(token).decode(errors="ignore"), armed=True
            )
            self._stops.flush()
            self.text += clear if self.matched else held

    def finish(self) -> None:
        """Let go of what was held back in case more followed."""
        text = self._undecoded.decode(errors="replace")
        if self._reasoning:
            thought, text = self._reasoning.feed(text)
            last_thought, last_text = self._reasoning.flush()
            self.reasoning += thought + last_thought
            text += last_text
        self._add_answer(text, may_stop=False)
        if self._stops:
            self.text += self._stops.flush()
        if self._calls:
            self.text += self._calls.flush()

    def _decode(self, token: int) -> str:
        data = self._bytes_of(token) or self._tags.get(token, b"")
        self.size += len(data)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        data = self._undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._undecoded = data[used:]
        return text

    def _add_answer(self, text: str, may_stop: bool) -> None:
        if self._calls:
            text, fragments = self._calls.feed(text)
            add_fragments(self.calls, fragments)
        if self._stops:
            text, self.matched, _ = self._stops.feed(text, armed=may_stop)
        self.text += text
