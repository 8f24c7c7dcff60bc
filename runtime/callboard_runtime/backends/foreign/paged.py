"""A tick as one call of the model, whose attention layers call back into our paged cache."""

import math
from contextvars import ContextVar
from typing import Any

import attrs
import torch
import transformers
from torch import Tensor

from callboard_runtime.backends.eager import Pool, slots_of
from callboard_runtime.backends.foreign.model import ForeignModel
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Segment

ATTENTION = "callboard"


@attrs.define
class _Call:
    """Layers are told apart by the order in which they attend."""

    passes: "PagedPasses"
    segments: list[Segment]
    layer: int = 0


# Not every model hands its keyword arguments down to its attention.
_call: ContextVar[_Call] = ContextVar("callboard_attention")


class PagedPasses:
    def __init__(self, model: ForeignModel, pages: int) -> None:
        self._model, self._pages = model, pages
        self._layers: list[tuple[Pool, Pool]] = []
        self.sliding_windows: set[int | None] = set()

    @property
    def page_bytes(self) -> int:
        return sum(pool.device[0].nbytes for layer in self._layers for pool in layer)

    def logits(self, plan: Plan, tokens: list[int]) -> Tensor:
        for layer in self._layers:
            for pool in layer:
                pool.copy(plan.copies)
        positions: list[int] = []
        wanted: list[int] = []
        for segment in plan.segments:
            positions += range(segment.start, segment.start + len(segment.tokens))
            wanted += range(len(positions) - segment.outputs, len(positions))
        entered = _call.set(_Call(self, plan.segments))
        try:
            position_ids = self._model.row(positions)
            return self._model.run(tokens, wanted, position_ids=position_ids, use_cache=False)[0]
        finally:
            _call.reset(entered)

    def layer(self, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, [pages, PAGE_SIZE, kv_heads, size], made on first use."""
        if index == len(self._layers):
            keys, values = (
                Pool(x, self._pages, 0, (PAGE_SIZE, *x.shape[1:])) for x in (key, value)
            )
            self._layers.append((keys, values))
        keys, values = self._layers[index]
        return keys.device, values.device


def _attend(
    module: Any,
    query: Tensor,  # [1, heads, rows, size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("the model makes a mask of its own")
    call = _call.get()
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    keys, values = call.passes.layer(call.layer, key, value)
    call.layer += 1
    call.passes.sliding_windows.add(sliding_window)
    grouped = torch.unflatten(query.float(), 1, (key.shape[1], -1))
    grouped = grouped * (scaling or query.shape[-1] ** -0.5)
    mixed, first = [], 0
    for segment in call.segments:
        count = len(segment.tokens)
        rows, first = slice(first, first + count), first + count
        pages, offsets = slots_of(segment)
        new = pages[-count:], offsets[-count:]
        keys[new], values[new] = key[rows], value[rows]

        scores = torch.einsum("qhgd,khd->hgqk", grouped[rows], keys[pages, offsets].float())
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        positions = torch.arange(len(pages), device=scores.device)
        distance = positions[-count:, None] - positions
        hidden = (distance < 0) | (distance >= (sliding_window or len(pages)))
        scores = scores.masked_fill(hidden, -math.inf)
        if s_aux is not None:  # Each head has a logit that takes a share and gives nothing.
            sinks = s_aux.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, count, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        shares = scores.softmax(-1)[..., : len(pages)]
        mixed.append(torch.einsum("hgqk,khd->qhgd", shares, values[pages, offsets].float()))
    return torch.cat(mixed).flatten(1, 2).to(query.dtype)[None].contiguous(), None


transformers.AttentionInterface.register(ATTENTION, _attend)
