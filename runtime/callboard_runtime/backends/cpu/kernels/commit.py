"""Touches memory before it is needed. Under a hypervisor a first touch can take milliseconds."""

from typing import Any

from numba.core import types

from callboard_runtime.backends.cpu.kernels.keys import own_page
from callboard_runtime.backends.cpu.kernels.native import (
    HUGE_PAGE,
    I8,
    Record,
    Value,
    entry_point,
    kernel,
    pointer,
    primitive,
)
from callboard_runtime.backends.cpu.kernels.records import BLOCK
from callboard_runtime.scheduling.plan import PAGE_SIZE

COMMITS_AT_ONCE = 2


@primitive(types.void)
def _touch(builder: Any, address: Value) -> None:
    """A write that changes nothing, even while another thread writes there."""
    byte = builder.inttoptr(address.integer(builder), I8.as_pointer())
    builder.cmpxchg(byte, I8(0), I8(0), "monotonic")


@entry_point(release_gil=True)
def commit(start: int, size: int) -> None:
    for address in range(start, start + size, HUGE_PAGE):
        _touch(address)
    _touch(start + size - 1)


@kernel
def commit_pages(op: Record, tick: Record, unit: int) -> None:
    """Touch a tick's new cache pages, and some memory after them, with a huge page for each unit.

    Later in the tick one thread would pay for each, while the others wait.
    """
    run = COMMITS_AT_ONCE * HUGE_PAGE
    for index in range(tick.block_count):
        block = pointer(tick.blocks, BLOCK)[index]
        if block.position % PAGE_SIZE == 0:
            start = own_page(op, tick, block, 0) - op.cache
            for first in range(start // run * run, start + op.page_stride, run):
                _touch(op.cache + min(first + unit * HUGE_PAGE, op.width - 1))
