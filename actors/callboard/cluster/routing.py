"""Chooses a replica for a request, by what each has cached and by how busy it is."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, TypeVar

from callboard_runtime.scheduling.plan import PAGE_SIZE

BASE_TOKENS = 32
"""What a request costs even when its whole prompt is cached."""
BASE_LOAD = 2
"""Keeps the first few sequences on a replica from counting for much."""
POPULAR = 4
"""A prefix that this many live requests share is worth computing on another replica too."""


def page_keys(namespace: bytes, tokens: list[int]) -> list[int]:
    """One for each whole page. A collision costs only a worse choice, so any hash will do."""
    keys, key = [], hash(namespace)
    for end in range(PAGE_SIZE, len(tokens) + 1, PAGE_SIZE):
        keys.append(key := hash((key, *tokens[end - PAGE_SIZE : end])))
    return keys


class PrefixMap:
    """A guess at a replica's prefix index, from what it was sent."""

    def __init__(self, pages: int) -> None:
        self._pages = pages
        self._keys: OrderedDict[int, None] = OrderedDict()

    def add(self, keys: list[int]) -> None:
        for key in reversed(keys):  # As in the cache, a prefix's end is the first to go.
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._pages:
            self._keys.popitem(last=False)

    def hits(self, keys: list[int]) -> int:
        return sum(1 for _ in takewhile(self._keys.__contains__, keys))

    def clear(self) -> None:
        self._keys.clear()


class Candidate(Protocol):
    prefixes: PrefixMap
    sequences: int
    requests: int


C = TypeVar("C", bound=Candidate)


def choose(candidates: Sequence[C], length: int, keys: list[int], users: Counter[int]) -> C:
    """The one with the least product of tokens to compute and sequences to share ticks with.

    `users` counts the live requests that have each page.
    """
    popular = sum(1 for _ in takewhile(lambda key: users[key] >= POPULAR, keys))

    def cost(candidate: C) -> tuple[int, int]:
        missing = length - PAGE_SIZE * max(popular, candidate.prefixes.hits(keys))
        return (missing + BASE_TOKENS) * (candidate.sequences + BASE_LOAD), candidate.requests

    return min(candidates, key=cost)
