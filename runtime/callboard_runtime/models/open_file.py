"""A file of weights that any number of threads can read at once."""

import os
import weakref
from pathlib import Path

from callboard_runtime.errors import ModelError
from callboard_runtime.models.canonical import Bytes

_LARGEST_READ = 2**30
"""macOS refuses a read of 2 GiB or more."""


class OpenFile:
    """It closes once nothing refers to it, so no reader can be left with a stale descriptor.

    It is read and not mapped: mapped pages count as the process's own memory, and touching one
    after the file has shrunk kills the process.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        # A thread may still be reading while the interpreter exits.
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def read_into(self, offset: int, out: Bytes) -> None:
        """Fill `out`, which is contiguous and not empty, with the bytes from `offset` on."""
        rest = out.data.cast("B")
        while rest:
            try:
                count = os.preadv(self.descriptor, [rest[:_LARGEST_READ]], offset)
            except OSError as error:
                raise ModelError(f"cannot read {self.path}: {error}") from error
            if not count:
                raise ModelError(f"cannot read {self.path}: it was truncated while it was loading")
            rest, offset = rest[count:], offset + count
