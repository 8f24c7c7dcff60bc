"""A checkpoint's tokenizer, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import tokenizers

from callboard_runtime.errors import InvalidRequest, ModelError
from callboard_runtime.text.long_text import join_from_end, stretches_from_end

_LONG_TEXT = 2048
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}
"""The alphabet of byte-level vocabularies, which gives each byte a printable character."""


class Tokenizer:
    """Safe to use from any number of threads."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.control_tokens: dict[str, int] = {
            token.content: id_ for id_, token in self._added.items() if token.special
        }
        steps = list(_decoder_steps(backend.decoder and json.loads(backend.decoder.__getstate__())))
        self._bytes_of_piece = _piece_decoder(steps)
        self.adds_leading_space = any(
            step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )
        """Whether a text's first token starts with a space that the text does not have."""
        self._before, self._after = _frame(backend)
        self._text_bytes: dict[int, bytes] = dict.fromkeys(self.control_tokens.values(), b"")

    def adopt_controls(self, is_control: Callable[[str], bool]) -> None:
        """Count more of the added tokens as control tokens. Call this before any other method."""
        for id_, token in self._added.items():
            if is_control(token.content):
                token.special = True
                self.control_tokens[token.content], self._text_bytes[id_] = id_, b""

    def encode(
        self, text: str, *, add_special_tokens: bool = False, last: int | None = None
    ) -> list[int]:
        """With `last`, only that many ids from the end, and no more is read than they need."""
        ids = _encode(self._backend, text, last)
        if add_special_tokens:
            ids[:0] = self._before
            ids += self._after
        return ids if last is None else ids[-last:]

    def encode_as_text(self, text: str, last: int | None = None) -> list[int]:
        """Like `encode`, but a control token spelled out in the text is ordinary characters."""
        return _encode(self._without_controls, text, last)

    def decode(self, ids: list[int]) -> str:
        if len(ids) < _LONG_TEXT:
            return str(self._backend.decode(ids, skip_special_tokens=False))
        return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def id_of(self, piece: str) -> int | None:
        id_: int | None = self._backend.token_to_id(piece)
        return id_

    def token_bytes(self, token: int) -> bytes:
        """Often not whole characters. Empty for an id that only pads the model's vocabulary."""
        if token in self._added:
            return str(self._added[token].content).encode()
        return self._bytes_of_piece(self._backend.id_to_token(token) or "")

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to a reply: its bytes, or nothing for a control token."""
        try:
            return self._text_bytes[token]
        except KeyError:
            return self._text_bytes.setdefault(token, self.token_bytes(token))

    @cached_property
    def _without_controls(self) -> tokenizers.Tokenizer:
        # A twin that shares the vocabulary, since flipping the flag would race other threads.
        twin = tokenizers.Tokenizer(self._backend.model)
        twin.normalizer = self._backend.normalizer
        twin.pre_tokenizer = self._backend.pre_tokenizer
        twin.add_tokens([token for _, token in sorted(self._added.items())])
        twin.encode_special_tokens = True
        return twin


def _frame(backend: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens, such as BOS, that go before and after a text."""
    sample = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).encode("a")
    framed = backend.post_process(sample)
    place = framed.special_tokens_mask.index(0)
    return framed.ids[:place], framed.ids[place + 1 :]


def _encode(backend: tokenizers.Tokenizer, text: str, last: int | None) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"the text has a lone surrogate at index {error.start}") from None
    return join_from_end(stretches_from_end(partial(_encode_whole, backend), text), last)


def _encode_whole(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    try:
        if len(text) < _LONG_TEXT:
            return list(backend.encode(text, add_special_tokens=False).ids)
        # Only the batch calls let go of the GIL.
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception as error:  # tokenizers raises plain `Exception`s.
        raise InvalidRequest(f"the model's tokenizer cannot encode the text: {error}") from error


def _decoder_steps(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder and decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _decoder_steps(step)
    elif decoder:
        yield decoder


def _piece_decoder(steps: list[dict[str, Any]]) -> Callable[[str], bytes]:
    kinds = {step["type"] for step in steps}
    if kinds == {"ByteLevel"}:
        return _decode_byte_level
    if kinds and kinds <= {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}:
        return _decode_sentencepiece
    raise ModelError(f"tokenizer.json: the decoder {sorted(kinds) or None} is not supported")


def _decode_byte_level(piece: str) -> bytes:
    if all(character in BYTE_OF_CHARACTER for character in piece):
        return bytes(BYTE_OF_CHARACTER[character] for character in piece)
    return piece.encode()


def _decode_sentencepiece(piece: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
