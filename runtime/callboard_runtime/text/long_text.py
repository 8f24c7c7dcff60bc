"""Tokenizes a long text a stretch at a time, with the ids that it would get as a whole.

A tokenizer needs some 140 bytes for each character that it is given, and handing over a million ids
holds the GIL. So the text is cut after words, at places where a trial shows that no token spans the
cut. A stretch is read behind the text that leads up to it, since a text's start can be special.
"""

import re
from collections.abc import Callable, Iterable, Iterator

STRETCH = 2**15
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=[^\W_])\W|(?<=\S)[ \n](?=\w)")


def stretches_from_end(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    """The ids of each stretch, the last first, so that a caller can stop once it has enough."""
    end = len(text)
    for place in range(len(text) - STRETCH, _CONTEXT, -STRETCH):
        if not (found := _WORD_END.search(text, place, place + STRETCH // 2)):
            continue
        cut = found.start()
        lead = encode(text[cut - _CONTEXT : cut])
        if encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(lead)] == lead:
            yield encode(text[cut - _CONTEXT : end])[len(lead) :]
            end = cut
    yield encode(text[:end])


def join_from_end(runs: Iterable[list[int]], last: int | None) -> list[int]:
    """Join runs of ids that come last first. With `last`, stop at that many."""
    backwards: list[int] = []
    for run in runs:
        backwards += reversed(run)
        if last is not None and len(backwards) >= last:
            del backwards[last:]
            break
    backwards.reverse()
    return backwards
