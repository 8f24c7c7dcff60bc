"""Zeroed, aligned memory that is committed as it is touched and returned when it is dropped."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from callboard_runtime.backends.cpu.kernels.native import HUGE_PAGE, dtype_of

Array: TypeAlias = npt.NDArray[Any]

_ALIGNMENT = 128


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def address(array: Array | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def in_memory(records: Sequence[NamedTuple]) -> Array:
    """Records of one class, as kernels read them."""
    return np.array(records, dtype_of(type(records[0]))) if records else np.empty(0)


class Arena:
    """Lays arrays end to end in large mappings, which the system can back with huge pages."""

    def __init__(self, mapping_bytes: int = 64 * 2**20, huge_pages: bool = True) -> None:
        self.bytes_used = 0
        self._mapping_bytes = mapping_bytes
        self._huge_pages = huge_pages
        self._rest: Array = np.empty(0, np.uint8)

    def zeros(self, count: int, dtype: npt.DTypeLike) -> Array:
        size = count * np.dtype(dtype).itemsize
        if size > len(self._rest):
            self._rest = self._map(round_up(size, HUGE_PAGE) + self._mapping_bytes)
        array, self._rest = self._rest[:size], self._rest[round_up(size, _ALIGNMENT) :]
        self.bytes_used += size
        return array.view(dtype)

    def _map(self, size: int) -> Array:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=flags)
        if self._huge_pages:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, if that.
                mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = np.frombuffer(mapping, np.uint8)
        return whole[-address(whole) % HUGE_PAGE :][:size]
