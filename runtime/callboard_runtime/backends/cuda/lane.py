"""A runner's queue of work on its device, and the one that a CPU stands in with."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from callboard_runtime.backends.cuda.tape import Tape


class Lane(Protocol):
    """Work takes effect in the order in which it is queued, at some later time."""

    device: torch.device
    processors: int

    def active(self) -> AbstractContextManager[object]:
        """Enter this in order to allocate, to compile or to queue work."""

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        """Host memory that the device can copy to and from without the host's help."""

    def copy(self, destination: Tensor, source: Tensor, size: int) -> None:
        """Queue a copy of the first `size` bytes. Both tensors must outlive it."""

    def run(self, tape: Tape) -> None:
        """Queue each step."""

    def capture(self, tape: Tape) -> Callable[[], None] | None:
        """A call that queues the whole tape, which must have run before. None if that failed."""

    def mark(self) -> Callable[[], None]:
        """A call that waits for what has been queued so far."""

    def drop_captures(self) -> None:
        """Wait for the queue to empty, and then void all that `capture` has returned."""

    def close(self) -> None:
        """Return to the system the memory that nothing refers to any more."""


class InterpreterLane:
    """Runs kernels on CPU tensors. Like a GPU, it may put work off until someone waits for it."""

    processors = 4

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self._queue: Tape = []
        self._done = 0

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu")

    def copy(self, destination: Tensor, source: Tensor, size: int) -> None:
        to, origin = (part.view(-1).view(torch.uint8)[:size] for part in (destination, source))
        self._queue.append(lambda: to.copy_(origin))

    def run(self, tape: Tape) -> None:
        self._queue += tape

    def capture(self, tape: Tape) -> Callable[[], None] | None:
        return lambda: self.run(tape)

    def mark(self) -> Callable[[], None]:
        end = self._done + len(self._queue)

        def wait() -> None:
            with np.errstate(all="ignore"):  # Kernels compute with infinities on purpose.
                while self._done < end:
                    self._done += 1
                    self._queue.pop(0)()

        return wait

    def drop_captures(self) -> None:
        self.mark()()

    def close(self) -> None:
        self._queue.clear()
