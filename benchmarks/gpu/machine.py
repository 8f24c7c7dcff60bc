"""The device that the benchmarks run on, and what it can do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    tiny: bool
    """On a CPU under Triton's interpreter. That tries the code, and its figures mean nothing."""

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.tiny else "cuda:0")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.tiny else torch.bfloat16

    @property
    def name(self) -> str:
        return "a CPU, in tiny mode" if self.tiny else torch.cuda.get_device_name(self.device)

    def best_seconds(self, work: Callable[[], object], repeats: int = 5) -> float:
        def timed() -> float:
            self._finish()
            start = time.perf_counter()
            work()
            self._finish()
            return time.perf_counter() - start

        return min(timed() for _ in range(repeats))

    def bytes_per_second(self) -> float:
        """Of a large copy, counting both what is read and what is written."""
        size = 2**24 if self.tiny else 2**31
        source, destination = torch.ones(2, size // 4, dtype=torch.float32, device=self.device)
        copies = 8
        seconds = self.best_seconds(lambda: [destination.copy_(source) for _ in range(copies)])
        return 2 * size * copies / seconds

    def _finish(self) -> None:
        if not self.tiny:
            torch.cuda.synchronize(self.device)
