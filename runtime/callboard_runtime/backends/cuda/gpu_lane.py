"""A lane on a real GPU: a stream that is not the host program's, with events and graphs."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from ctypes import c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from callboard_runtime.backends.cuda.driver import Driver
from callboard_runtime.backends.cuda.tape import Tape

_cuda: Any = torch.cuda  # Much of it has no annotations.

_in_tape = threading.RLock()
"""Held to run or capture a tape, and to free memory.

Freeing waits for the whole device, which would spoil another lane's capture. And torch frees
nothing while any thread allocates from a pool.
"""

_spare_streams: defaultdict[torch.device, list[tuple[Any, Any]]] = defaultdict(list)
"""Streams with their pools. torch keeps a cuBLAS workspace for each stream that it has seen."""


class GpuLane:
    """Only the thread that makes it may use it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.processors: int = _cuda.get_device_properties(device).multi_processor_count
        self._driver = Driver()
        self._driver.ignore_other_captures()
        self._graphs: list[c_void_p] = []
        with _cuda.device(device):
            try:
                self._stream, self._pool = _spare_streams[device].pop()
            except IndexError:
                # torch deals each priority's streams round robin, and few hosts ask for this one.
                self._stream = _cuda.Stream(device, priority=-1)
                self._pool = _cuda.MemPool() if _cuda.get_allocator_backend() == "native" else None
            self._stream.synchronize()  # Makes the device's context current on this thread.
        self._handle: int = self._stream.cuda_stream

    @contextmanager
    def active(self) -> Iterator[None]:
        with _cuda.device(self.device), _cuda.stream(self._stream):
            yield

    def pinned(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

    def copy(self, destination: Tensor, source: Tensor, size: int) -> None:
        self._driver.copy(destination.data_ptr(), source.data_ptr(), size, self._handle)

    def run(self, tape: Tape) -> None:
        # Graphs point into cuBLAS's workspace, which torch.compile drops whenever it records a
        # graph of its own. In a pool, that memory stays ours.
        with _in_tape, nullcontext() if self._pool is None else _cuda.use_mem_pool(self._pool):
            for step in tape:
                step()

    def capture(self, tape: Tape) -> Callable[[], None] | None:
        try:
            with _in_tape:
                graph = self._driver.capture(partial(self.run, tape), self._handle)
        except RuntimeError:  # As when another thread waits for the whole device meanwhile.
            return None
        self._graphs.append(graph)
        return partial(self._driver.replay, graph, self._handle)

    def mark(self) -> Callable[[], None]:
        event = _cuda.Event(blocking=True)  # Otherwise the wait spins on one of the host's cores.
        event.record(self._stream)
        wait: Callable[[], None] = event.synchronize
        return wait

    def drop_captures(self) -> None:
        self._stream.synchronize()
        while self._graphs:
            self._driver.destroy(self._graphs.pop())

    def close(self) -> None:
        _spare_streams[self.device].append((self._stream, self._pool))
        release_cached_memory()


def release_cached_memory() -> None:
    with _in_tape:
        _cuda.empty_cache()
        # Private, but the only way to unpin memory in every supported version of torch.
        if empty_host_cache := getattr(torch._C, "_host_emptyCache", None):
            empty_host_cache()


def free_gpu_bytes(device: torch.device) -> int:
    """What torch holds and does not use counts too: it lets go of that before it fails."""
    unused = _cuda.memory_reserved(device) - _cuda.memory_allocated(device)
    return int(_cuda.mem_get_info(device)[0] + unused)
