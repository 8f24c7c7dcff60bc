"""Turns one choice's tokens into text, reasoning and tool calls.

Tokens go in one at a time, so the outcome cannot depend on how ticks grouped them:

    bytes ──▶ characters ──▶ reasoning | answer ──▶ tool calls | content ──▶ stop strings
"""

import codecs
import copy

import attrs

from callboard_runtime.text import reasoning, tools
from callboard_runtime.text.markers import Scanner
from callboard_runtime.text.reasoning import Phase, ReasoningSplitter
from callboard_runtime.text.tokenizer import Tokenizer
from callboard_runtime.text.tools import CallFormat, CallSplitter, ToolCall, add_fragments

TAGS = (reasoning.OPEN, reasoning.CLOSE, tools.OPEN, tools.CLOSE, tools.PYTHON_TAG)
"""Some tokenizers count these as control tokens. A reply has to see them all the same."""


@attrs.frozen
class ReplyStyle:
    """What to look for in the replies to one request."""

    starts_text: bool = False
    """True of a chat reply, and false of one that continues its prompt's text."""
    phase: Phase = Phase.ANSWER
    call_format: CallFormat | None = None
    stop: tuple[str, ...] = ()
    constrained: bool = False
    """Whether the answer follows a grammar, and so has to be read just as the grammar reads it."""


class Characters:
    """Decodes tokens one at a time, and keeps a part of a character until the rest comes."""

    def __init__(self, tokenizer: Tokenizer | None, spell_tags: bool, drop_space: bool) -> None:
        self.size = 0
        self.undecoded = b""
        self.bytes_of = tokenizer.text_bytes if tokenizer else lambda token: b""
        self._drop_space = drop_space and tokenizer and tokenizer.adds_leading_space
        self._tags: dict[int | None, bytes] = {}
        if tokenizer and spell_tags:
            self._tags = {tokenizer.id_of(tag): tag.encode() for tag in TAGS}

    def decode(self, token: int) -> str:
        data = self.bytes_of(token) or self._tags.get(token, b"")
        self.size += len(data)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        data = self.undecoded + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self.undecoded = data[used:]
        return text

    def flush(self) -> str:
        data, self.undecoded = self.undecoded, b""
        return data.decode(errors="replace")


class Reply:
    """`text`, `reasoning` and `calls` grow by what is certain. The owner empties them."""

    def __init__(self, tokenizer: Tokenizer | None, style: ReplyStyle, call_id_prefix: str) -> None:
        self.text = self.reasoning = ""
        self.calls: list[ToolCall] = []
        self.matched: str | None = None
        self.reasoning_tokens = 0
        """Those drawn inside the reasoning block, its closing tag included."""
        self._reasoning = None if style.phase is Phase.ANSWER else ReasoningSplitter(style.phase)
        self._calls: CallSplitter | None = None
        if style.call_format:
            self._calls = CallSplitter(style.call_format, call_id_prefix, style.constrained)
        self._stops = Scanner(style.stop) if style.stop else None
        self._characters = Characters(
            tokenizer,
            spell_tags=bool(self._reasoning or self._calls or style.constrained),
            drop_space=style.starts_text and not style.constrained,
        )

    @property
    def size(self) -> int:
        """The bytes of all tokens so far."""
        return self._characters.size

    def push(self, token: int, may_stop: bool) -> None:
        """Take a token. If it completes a stop string, and `may_stop`, that becomes `matched`."""
        text = self._characters.decode(token)
        if self._reasoning:
            self.reasoning_tokens += self._reasoning.phase is Phase.REASONING
            thought, text = self._reasoning.feed(text)
            self.reasoning += thought
        self._add_answer(text, may_stop)
        if self._calls and self._calls.held and may_stop and self.matched is None:
            # Waiting to see whether a call follows would end the reply some tokens late.
            self._stop_if_completed_by(self._calls.held)

    def push_stop_token(self, token: int) -> None:
        """A stop token adds no text, but what it spells can still complete a stop string."""
        self._drain(may_stop=True)
        is_answer = not self._reasoning or self._reasoning.phase is not Phase.REASONING
        if is_answer and self.matched is None:
            self._stop_if_completed_by(self._characters.bytes_of(token).decode(errors="ignore"))

    def finish(self) -> None:
        """Let go of what was held back in case more followed."""
        self._drain(may_stop=False)
        if self._stops:
            self.text += self._stops.flush()

    def _drain(self, may_stop: bool) -> None:
        """Move all that is held back as far as the scanner for stop strings."""
        text = self._characters.flush()
        if self._reasoning:
            thought, text = self._reasoning.feed(text)
            last_thought, last_text = self._reasoning.flush()
            self.reasoning += thought + last_thought
            text += last_text
        self._add_answer(text, may_stop)
        if self._calls and self.matched is None:
            self._add_content(self._calls.flush(), may_stop)

    def _add_answer(self, text: str, may_stop: bool) -> None:
        if self._calls:
            text, fragments = self._calls.feed(text)
            add_fragments(self.calls, fragments)
        self._add_content(text, may_stop)

    def _add_content(self, text: str, may_stop: bool) -> None:
        if self._stops:
            text, self.matched, _ = self._stops.feed(text, armed=may_stop)
        self.text += text

    def _stop_if_completed_by(self, text: str) -> None:
        if self._stops:
            clear, self.matched, _ = copy.copy(self._stops).feed(text)
            if self.matched is not None:
                self.text += clear
