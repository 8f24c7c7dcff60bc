"""Operations on whole pages of the cache, or on whole recurrent states."""

from typing import NamedTuple

import numpy as np

from callboard_runtime.backends.cpu.kernels.kv_cache import own_page
from callboard_runtime.backends.cpu.kernels.native import (
    HUGE_PAGE,
    Pointer,
    copy_bytes,
    pointer,
    touch,
)
from callboard_runtime.backends.cpu.kernels.records import QueryBlock, Share, Tick
from callboard_runtime.scheduling.plan import PAGE_SIZE

COMMITS_AT_ONCE = 2


class Pool(NamedTuple):
    address: int
    length: int
    stride: int
    holds_states: bool = False


def copy_pages(op: Pool, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    """Do every copy, in order. A unit is a byte of each page."""
    copies = tick.state_copies if op.holds_states else tick.page_copies
    pairs, start = pointer(copies.address, np.int32), op.address + share.first
    for i in range(copies.length):
        source, target = pairs[2 * i], pairs[2 * i + 1]
        copy_bytes(start + target * op.stride, start + source * op.stride, share.end - share.first)


def commit_pages(op: Pool, tick: Tick, share: Share, scratch: Pointer, _: None) -> None:
    """Touch a tick's new pages, and some memory after them, with a huge page for each unit.

    Under a hypervisor a first touch can take milliseconds. Later in the tick one thread would pay
    for each, while the others wait.
    """
    run = COMMITS_AT_ONCE * HUGE_PAGE
    for index in range(tick.blocks.length):
        block = pointer(tick.blocks.address, QueryBlock)[index]
        if block.position % PAGE_SIZE == 0:
            start = own_page(tick, block) * op.stride
            for first in range(start // run * run, start + op.stride, run):
                for unit in range(share.first, share.end):
                    touch(op.address + min(first + unit * HUGE_PAGE, op.length * op.stride - 1))
