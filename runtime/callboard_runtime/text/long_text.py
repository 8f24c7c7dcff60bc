"""Tokenizes a long text a stretch at a time, with the ids that it would get as a whole.

A tokenizer needs some 140 bytes for each character that it is given, and handing over a million ids
holds the GIL. So the text is cut after words, at places where a trial shows that no token spans the
cut. A stretch is read behind the text that leads up to it, since a text's start can be special.
"""

import re
from collections.abc import Callable, Iterable, Iterator

STRETCH = 2**15
LONGEST_RUN = 2**18
"""Past this, a word is cut too. Its ids still spell it, but may not be those of the whole."""
_CONTEXT = 256
_WORD_END = re.compile(r"(?<=[^\W_])\W|(?<=\S)[ \n](?=\w)")


def stretches_from_end(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    """The ids of each stretch, the last first, so that a caller can stop once it has enough."""
    end = len(text)
    for place in range(len(text) - STRETCH, _CONTEXT, -STRETCH):
        found = _WORD_END.search(text, place, place + STRETCH // 2)
        cuts = [found.start()] if found else []
        if end - place > LONGEST_RUN:
            cuts += range(place, place + _CONTEXT)
        if not cuts:
            continue
        start = min(cuts) - _CONTEXT
        ids = encode(text[start:end])
        for cut in cuts:
            if (lead := encode(text[start:cut])) == ids[: len(lead)]:
                yield ids[len(lead) :]
                end = cut
                break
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
