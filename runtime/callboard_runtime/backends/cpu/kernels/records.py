"""The structures that Python fills and that all kernels read. Arrays are given by their addresses.

A record is a `NamedTuple`, which `dtype_of` lays out in memory. Each operation has one of its own,
beside its kernel.
"""

from typing import Annotated, NamedTuple

import attrs
import numpy as np

NO_LIMIT = 2**62
GROUP_ROWS = 8


@attrs.frozen
class Precision:
    """The element types that a kernel is compiled for. Each is float32, or uint16 for bfloat16."""

    stored: np.dtype[np.generic]
    """Of weights, and of cached keys and values."""
    operand: np.dtype[np.generic]
    """Of the activations that are multiplied with them."""

    @property
    def stored_per_word(self) -> int:
        return 4 // self.stored.itemsize

    @property
    def operands_per_word(self) -> int:
        return 4 // self.operand.itemsize


class Rows(NamedTuple):
    """A buffer of activations. Its rows are padded to whole panels."""

    address: int
    stride: int
    """In elements."""


class Share(NamedTuple):
    """What one call of an operation has to do."""

    first: int
    end: int
    """Its units of work. What a unit is depends on the operation."""
    item: int
    items: int
    """The same as a fraction of the whole, for an operation that cuts its work up itself."""
    threads: int
    first_row: int
    rows: int
    """The rows that the whole task covers. Only the head and the sampler start past row 0."""


class Table(NamedTuple):
    address: int = 0
    length: int = 0


class Tick(NamedTuple):
    rows: int
    tokens: int
    """An int32 for each row. `~i` stands for the token of the previous tick's output `i`."""
    pages: int
    """Every segment's page table, as int32."""
    blocks: Table  # of QueryBlock
    page_copies: Table  # of (source, target), as int32
    outputs: int  # Output
    results: int  # a Result for each output
    top_logprobs: int  # MAX_TOP_LOGPROBS more for each
    previous_results: int
    adapter_groups: Table = Table()  # of AdapterGroup, over all rows
    output_adapter_groups: Table = Table()  # and over the outputs
    runs: Table = Table()  # of Run
    state_copies: Table = Table()


class QueryBlock(NamedTuple):
    """Rows of one segment that lie in one page, and on one side of its window's first eviction."""

    row: int
    rows: int
    position: int
    table: int
    """Where its page table starts in the tick's `pages`."""
    skipped: int
    """Pages after the sinks that have left the window, and the table."""
    sinks: int
    budget: int
    has_outputs: bool


class Run(NamedTuple):
    """A segment, and what becomes of its recurrent state."""

    row: int
    rows: int
    position: int
    kept_rows: int
    slot: int
    first_save_rows: int
    first_save: int
    second_save_rows: int
    second_save: int


class AdapterGroup(NamedTuple):
    """Rows that share an adapter and a scale. Where they are too few, some are listed again."""

    factors: int
    size: int
    rows: Annotated[list[int], ("i4", GROUP_ROWS)]
    scale: float


class Output(NamedTuple):
    """How to sample from one row's logits."""

    row: int
    target: int
    """A token to score in place of sampling one, or -1."""
    noise_key: int
    top_k: int
    top_logprobs: int
    temperature: float
    top_p: float
    min_p: float
    mask: int = 0
    logits: int = 0
    edit_count: int = 0
    edit_tokens: int = 0
    scales: int = 0
    shifts: int = 0


class Result(NamedTuple):
    token: Annotated[int, "i4"]
    logprob: float
