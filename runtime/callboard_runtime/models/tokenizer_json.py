"""Reads a tokenizer.json in steps, since `tokenizers` holds the GIL for the whole of a file."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import tokenizers

_SLICE = 2**16
_MOST_TRIES = 2**7
_AFTER_ITEM = re.compile(r'(?<=["\]\d])\s*,|\Z')
_BPE_SETTINGS = {
    *("unk_token", "fuse_unk", "byte_fallback", "ignore_merges", "dropout"),
    *("continuing_subword_prefix", "end_of_word_suffix"),
}


def parse_tokenizer(text: str) -> tokenizers.Tokenizer:
    """What `Tokenizer.from_str` gives. Only a BPE model can be built apart from the rest."""
    vocabulary_at = re.search(r'"vocab"\s*:\s*(?=\{)', text)
    merges_at = re.search(r'"merges"\s*:\s*(?=\[)', text)
    if not vocabulary_at or not merges_at:
        return tokenizers.Tokenizer.from_str(text)
    vocabulary: dict[str, int] = {}
    merges: list[Any] = []
    vocabulary_end = merges_end = 0
    for entries, vocabulary_end in _slices(text, vocabulary_at.end(), "{}"):  # noqa: B007
        vocabulary |= entries
    for pairs, merges_end in _slices(text, merges_at.end(), "[]"):  # noqa: B007
        merges += [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in pairs]

    first, second = sorted([(vocabulary_at.end(), vocabulary_end), (merges_at.end(), merges_end)])
    rest = json.loads(
        "null".join([text[: first[0]], text[first[1] : second[0]], text[second[1] :]])
    )
    settings = {key: value for key, value in rest["model"].items() if value is not None}
    if (kind := settings.pop("type", "BPE")) != "BPE":
        raise ValueError(f"a model of type {kind!r} has no merges")
    empty = {"type": "BPE", "vocab": {}, "merges": []}
    backend = tokenizers.Tokenizer.from_str(json.dumps(rest | {"model": empty, "added_tokens": []}))
    known = settings.keys() & _BPE_SETTINGS
    backend.model = tokenizers.models.BPE(vocabulary, merges, **{k: settings[k] for k in known})
    backend.add_tokens([_added_token(**entry) for entry in rest.get("added_tokens", ())])
    return backend


def _added_token(content: str, **entry: Any) -> tokenizers.AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return tokenizers.AddedToken(content, **{flag: entry[flag] for flag in flags})


def _slices(text: str, start: int, brackets: str) -> Iterator[tuple[Any, int]]:
    """The object or array at `start` as smaller ones, each with the place where it ends."""
    decode = json.JSONDecoder().raw_decode
    while True:
        # A comma inside a token or a pair shows itself by leaving a slice that is not JSON.
        for comma in islice(_AFTER_ITEM.finditer(text, start + _SLICE), _MOST_TRIES):
            inner = text[start + 1 : comma.start()]
            try:
                items, length = decode(brackets[0] + inner + brackets[1])
            except json.JSONDecodeError:
                continue
            break
        else:
            raise ValueError(f"it is not JSON, somewhere after character {start}")
        yield items, start + length
        if length < len(inner) + 2:
            return
        if not comma[0]:
            raise ValueError("it is truncated")
        start = comma.end() - 1
