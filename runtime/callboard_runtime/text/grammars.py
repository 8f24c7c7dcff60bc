"""Compiles shapes into llguidance matchers for one vocabulary, and caches them."""

import re
import threading
from functools import lru_cache

import llguidance

from callboard_runtime.errors import InvalidRequest
from callboard_runtime.text.reply import TAGS
from callboard_runtime.text.shapes import Shape, write_grammar
from callboard_runtime.text.tokenizer import Tokenizer

_TAG = re.compile(f"({'|'.join(map(re.escape, TAGS))})")
_INSIDE_STRINGS = r'[^"\\\x00-\x1F\x7F]{1,30}'
"""Most tokens match this, and a mask inside a JSON string then allows them all at once."""
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=50_000, step_max_items=200_000, step_lexer_fuel=2_000_000, verbose_errors=False
)
"""Roomy enough for the widest schemas that `grammar_limits` lets in. They would strike midway."""


class GrammarCompiler:
    """One for each model. Safe to use from any number of threads."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token: int) -> None:
        self.eos_token = eos_token
        vocabulary = _Vocabulary(tokenizer, vocab_size, eos_token)
        self._knows_usual_tokens = vocabulary.knows_usual_tokens
        # In two calls, since each holds the GIL.
        unsliced = llguidance.LLTokenizer(llguidance.TokenizerWrapper(vocabulary), slices=[])
        self._vocabulary = unsliced.with_slices([_INSIDE_STRINGS])
        self._lock = threading.Lock()
        self._compile = lru_cache(maxsize=64)(self._compile_anew)

    def matcher(self, shape: Shape, option: str, usual_tokens: bool) -> llguidance.LLMatcher:
        """A matcher of its own for the caller, or an `InvalidRequest` that names `option`."""
        try:
            compiled = self._compile(
                write_grammar(shape, usual_tokens and self._knows_usual_tokens)
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequest(f"{option}: {_abridge(str(error))}") from None
        with self._lock:
            return compiled.deep_copy()

    def _compile_anew(self, source: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        if warnings := matcher.get_grammar_warnings():
            raise ValueError(f"it cannot be enforced in full: {warnings[0]}")
        matcher.compute_bitmask()
        if matcher.is_error():
            dead_end = matcher.get_error().startswith("NoExtension")
            raise ValueError("nothing can match it" if dead_end else matcher.get_error())
        return matcher


def _abridge(message: str) -> str:
    """llguidance quotes the source before it gives the reason."""
    message = message.replace("<non-verbose/>", "").strip()
    return message if len(message) <= 600 else f"{message[:200]} ... {message[-400:]}"


class _Vocabulary:
    """Our own bytes for each token, so that a grammar and a reply read tokens alike."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_token: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        controls = {id_ for text, id_ in tokenizer.control_tokens.items() if text not in TAGS}
        self.special_token_ids = sorted(id_ for id_ in controls | {eos_token} if id_ < size)
        self._byte_tokens = {data[0]: id_ for id_, data in enumerate(self.tokens) if len(data) == 1}
        # Some tokenizers put a space before any text, and some have nothing but bytes.
        probe = list(map(tokenizer.token_bytes, tokenizer.encode_as_text("the")))
        self.knows_usual_tokens = probe == [b"the"] and len(self._byte_tokens) >= 128

    def __call__(self, text: str | bytes) -> list[int]:
        if not isinstance(text, str):
            raise TypeError("only text can be encoded")  # That is how llguidance asks.
        return [token for part in _TAG.split(text) if part for token in self._encode(part)]

    def _encode(self, text: str) -> list[int]:
        if text in TAGS and (tag := self._tokenizer.id_of(text)) is not None:
            return [tag]
        tokens = self._tokenizer.encode_as_text(text)
        if b"".join(map(self._tokenizer.token_bytes, tokens)) == text.encode():
            return tokens
        # The tokenizer's normalizer has changed the text.
        return [self._byte_tokens[byte] for byte in text.encode() if byte in self._byte_tokens]
