"""Buffers of 32-bit words on the device, and the pinned memory that they travel through.

Two ticks can be in flight, so each buffer has two pinned twins and uses them in turn. One is enough
on the device, where ticks run in order.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from callboard_runtime.backends.cuda.lane import Lane
from callboard_runtime.backends.cuda.sizes import power_of_two

WORD_BYTES = 4


class _Buffer:
    def __init__(self, lane: Lane, size: int) -> None:
        self._lane = lane
        self._allocate(size)

    def _allocate(self, size: int) -> None:
        self.words = torch.empty(size, dtype=torch.int32, device=self._lane.device)
        twins = [self._lane.pinned(size, torch.int32) for _ in range(2)]
        self._twins = [(twin, twin.numpy().data.cast("B")) for twin in twins]

    def _next_twin(self) -> tuple[Tensor, memoryview]:
        self._twins.reverse()
        return self._twins[0]


class Upload(_Buffer):
    """It grows when it has to, after calling `before_moving`, which must wait for the device."""

    def __init__(self, lane: Lane, size: int, before_moving: Callable[[], None]) -> None:
        super().__init__(lane, size)
        self._before_moving = before_moving

    def send(self, data: bytes | bytearray) -> None:
        """At most once a tick."""
        if len(data) > self.words.nbytes:
            self._before_moving()
            self._allocate(power_of_two(len(data)) // WORD_BYTES)
        twin, view = self._next_twin()
        view[: len(data)] = data
        self._lane.copy(self.words, twin, len(data))


class Download(_Buffer):
    def fetch(self, size: int) -> memoryview:
        """At most once a tick. The bytes are there once the lane has got this far."""
        twin, view = self._next_twin()
        self._lane.copy(twin, self.words, size * WORD_BYTES)
        return view[: size * WORD_BYTES]
