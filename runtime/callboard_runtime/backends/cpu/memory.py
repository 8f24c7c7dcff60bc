"""Zeroed, aligned memory that is committed as it is touched and returned when it is dropped."""

import contextlib
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from callboard_runtime.backends.cpu.kernels.commit import commit
from callboard_runtime.backends.cpu.kernels.native import HUGE_PAGE

Array: TypeAlias = npt.NDArray[Any]

_ALIGNMENT = 128
_AHEAD = 3 * HUGE_PAGE


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def address(array: Array | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def _commit(memory: Array) -> None:
    commit(address(memory), len(memory))


class Arena:
    """Lays arrays end to end in large mappings, which the kernel can back with huge pages."""

    def __init__(self, mapping_bytes: int = 64 * 2**20, huge_pages: bool = True) -> None:
        self.bytes_used = 0
        self._mapping_bytes = mapping_bytes
        self._huge_pages = huge_pages
        self._rest: Array = np.empty(0, np.uint8)
        self._committer: ThreadPoolExecutor | None = None

    @contextlib.contextmanager
    def committing_ahead(self) -> Iterator[None]:
        """Have another thread touch memory first. Under a hypervisor that takes most of a load."""
        with ThreadPoolExecutor(1, thread_name_prefix="callboard-load") as self._committer:
            yield
        self._committer = None

    def zeros(self, count: int, dtype: npt.DTypeLike) -> Array:
        size = count * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = self._map(round_up(size, HUGE_PAGE) + self._mapping_bytes)
        if self._committer and size >= HUGE_PAGE // 8:
            # What follows a large array may never be used, since the next can need a new mapping.
            ahead = _AHEAD if size < 2 * HUGE_PAGE else 0
            self._committer.submit(_commit, self._rest[: size + ahead])
        array, self._rest = self._rest[:size], self._rest[round_up(size, _ALIGNMENT) :]
        self.bytes_used += size
        return array.view(dtype)

    def _map(self, size: int) -> Array:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=flags)
        if self._huge_pages:
            with contextlib.suppress(AttributeError, OSError):  # Only some kernels have them.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        return whole[-address(whole) % HUGE_PAGE :][:size]
