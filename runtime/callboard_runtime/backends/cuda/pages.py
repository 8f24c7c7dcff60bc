"""The KV cache or the recurrent states on the device, and their overflow in pinned host memory."""

from collections.abc import Iterable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from callboard_runtime.backends.cuda.lane import Lane
from callboard_runtime.backends.cuda.tape import Tape
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.scheduling.plan import PAGE_SIZE
from callboard_runtime.scheduling.scheduler import Limits

HOST_CHUNK_BYTES = 64 * 2**20
"""Pinning is slow and takes memory from everyone, so it is done a chunk at a time, when needed."""


class Pages:
    @classmethod
    def of_keys(cls, lane: Lane, config: DecoderConfig, dtype: torch.dtype, limits: Limits) -> Self:
        shape = (config.attention_layers, 2 * config.kv_heads, PAGE_SIZE, config.head_dim)
        return cls(lane, shape, dtype, limits.pages, limits.host_pages)

    @classmethod
    def of_states(cls, lane: Lane, config: DecoderConfig, limits: Limits) -> Self:
        return cls(lane, config.state_shape, torch.float32, limits.states, limits.host_states)

    def __init__(
        self, lane: Lane, shape: tuple[int, ...], dtype: torch.dtype, count: int, host_count: int
    ) -> None:
        self._lane, self._count, self._host_count = lane, count, host_count
        # Layers come first, so that one launch keeps to one stretch of memory.
        self.cache = torch.empty((shape[0], count, *shape[1:]), dtype=dtype, device=lane.device)
        self._transit = self.cache.new_empty(shape)
        self._chunk_pages = max(1, HOST_CHUNK_BYTES // max(1, self._transit.nbytes))
        self._chunks: dict[int, Tensor] = {}

    def copy(self, copies: Iterable[tuple[int, int]]) -> None:
        tape: Tape = []
        for source, destination in copies:
            origin = self._page(source)
            if max(source, destination) >= self._count:
                # A copy over the bus needs contiguous memory at both ends.
                tape.append(partial(self._transit.copy_, origin, non_blocking=True))
                origin = self._transit
            tape.append(partial(self._page(destination).copy_, origin, non_blocking=True))
        self._lane.run(tape)

    def _page(self, page: int) -> Tensor:
        if page < self._count:
            return self.cache[:, page]
        chunk, index = divmod(page - self._count, self._chunk_pages)
        if chunk not in self._chunks:
            count = min(self._chunk_pages, self._host_count - chunk * self._chunk_pages)
            memory = self._lane.pinned(count * self._transit.numel(), self._transit.dtype)
            self._chunks[chunk] = memory.view(count, *self._transit.shape)
        return self._chunks[chunk][index]
