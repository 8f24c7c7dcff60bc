"""A tick as one call of the model for each sequence, on a cache of the model's own kind."""

from typing import Any

import torch
from torch import Tensor

from callboard_runtime.backends.eager import Pool, slots_of
from callboard_runtime.backends.foreign.model import ForeignModel
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan


class SeparatePasses:
    """Pages hold only tokens, from which any sequence can be computed again.

    A model's cache may be recurrent, and so can be neither cut nor safely fed several tokens. It
    is kept for one tick, for a sequence that goes on by one token.
    """

    def __init__(self, model: ForeignModel, pages: int) -> None:
        self._model = model
        self._tokens = Pool(torch.empty(0, dtype=torch.int64), pages, 0, (PAGE_SIZE,))
        self._caches: dict[tuple[int, ...], list[dict[str, Any]]] = {}

    def logits(self, plan: Plan, tokens: list[int]) -> Tensor:
        self._tokens.copy(plan.copies)
        previous, self._caches = self._caches, {}
        logits = []
        parts = torch.tensor(tokens).split_with_sizes([len(each.tokens) for each in plan.segments])
        for segment, new in zip(plan.segments, parts, strict=True):
            pages, offsets = slots_of(segment)
            self._tokens.device[pages[-len(new) :], offsets[-len(new) :]] = new
            if not segment.outputs:
                continue
            fed = history = self._tokens.device[pages, offsets].tolist()
            cache: dict[str, Any] = {}
            if len(new) == 1 and (kept := previous.get(tuple(history[:-1]))):
                fed, cache = history[-1:], kept.pop()
            wanted = list(range(len(fed) - segment.outputs, len(fed)))
            rows, cache = self._model.run(fed, wanted, use_cache=True, **cache)
            logits.append(rows)
            if cache:
                self._caches.setdefault(tuple(history), []).append(cache)
        return torch.cat(logits) if logits else torch.empty(0, 0)
