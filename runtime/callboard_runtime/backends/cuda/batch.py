"""A plan's rows as the one upload that a forward pass reads.

The upload's tables lie where the `Shape` alone says, since a graph holds their addresses.
"""

from array import array

import attrs
from torch import Tensor

from callboard_runtime.backends.cuda.adapters import encode_groups
from callboard_runtime.backends.cuda.kernels.records import (
    BLOCK_WORDS,
    GROUP_ROWS,
    GROUP_WORDS,
    NO_LIMIT,
    RUN_WORDS,
)
from callboard_runtime.backends.cuda.sizes import (
    UNSPLIT_KEYS,
    WIDE_QUERIES,
    Shape,
    bucket,
    narrow_queries,
    output_bucket,
    tiles,
)
from callboard_runtime.backends.cuda.transfers import WORD_BYTES
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan

_BLOCK_WORDS: int = BLOCK_WORDS.value
_ALIGNMENT = 4  # Words. Triton compiles a kernel again for a pointer that is aligned differently.


@attrs.frozen
class Batch:
    """The tables of an upload, on the device."""

    shape: Shape
    tokens: Tensor
    row_blocks: Tensor
    """For each row, a block of its segment. Block 0 is padding."""
    output_rows: Tensor
    blocks: Tensor  # [blocks, BLOCK_WORDS]: the padding block, the narrow ones, the wide ones
    runs: Tensor  # [outputs, RUN_WORDS], if there are states
    row_groups: Tensor  # [groups, GROUP_WORDS], if there are adapters
    output_groups: Tensor
    pages: Tensor

    @classmethod
    def within(cls, words: Tensor, shape: Shape, group: int) -> "Batch":
        sizes = _table_sizes(shape, group)
        tokens, row_blocks, output_rows, blocks, runs, *groups, pages = words.split_with_sizes(
            [*sizes, len(words) - sum(sizes)]
        )
        row_groups, output_groups = (part.view(-1, GROUP_WORDS.value) for part in groups)
        blocks = blocks.view(-1, _BLOCK_WORDS)
        return cls(
            shape, tokens, row_blocks, output_rows, blocks, runs, row_groups, output_groups, pages
        )

    @property
    def narrow_blocks(self) -> Tensor:
        return self.blocks[1 : 1 + self.shape.outputs]

    @property
    def wide_blocks(self) -> Tensor:
        return self.blocks[1 + self.shape.outputs :]


def words_before_pages(shape: Shape, group: int) -> int:
    return sum(_table_sizes(shape, group))


def encode_batch(plan: Plan, group: int, deterministic: bool) -> tuple[Shape, bytes]:
    """If `deterministic`, every block is wide, so that one kernel computes a row in any batch."""
    outputs = output_bucket(plan.outputs, plan.rows)
    narrow_limit = 0 if deterministic else narrow_queries(group)
    tokens: list[int] = []
    row_blocks: list[int] = []
    output_rows: list[int] = []
    runs: list[int] = []
    narrow, wide = [0] * _BLOCK_WORDS, list[int]()
    pages, most_pages = array("i"), 0
    for segment in plan.segments:
        row, rows, start = len(tokens), len(segment.tokens), segment.start
        sinks, budget = 0, NO_LIMIT
        if (window := segment.sequence.job.window) and window.budget < NO_LIMIT:
            sinks, budget = window.sinks, window.budget
        queries, keys = rows * group, (len(pages), segment.skipped, sinks, budget)
        if queries <= narrow_limit:
            row_blocks += [len(narrow) // _BLOCK_WORDS] * rows
            narrow += (row, start, 0, queries, *keys)
            most_pages = max(most_pages, len(segment.pages))
        else:
            row_blocks += [1 + outputs + len(wide) // _BLOCK_WORDS] * rows
            # The last queries see the most keys, so they start first.
            for first in reversed(range(0, queries, WIDE_QUERIES)):
                wide += (row, start, first, min(queries, first + WIDE_QUERIES), *keys)
        output_rows += range(row + rows - segment.outputs, row + rows)
        if segment.state:
            runs += (row, rows, start, *segment.state.words())
        tokens += segment.tokens
        pages += segment.pages

    splits_keys = most_pages * PAGE_SIZE > UNSPLIT_KEYS
    shape = Shape(
        bucket(plan.rows),
        outputs,
        most_pages > 0,
        bool(wide),
        splits_keys,
        bool(runs),
        plan.has_adapters,
    )
    groups = [encode_groups(plan, kind) if shape.has_adapters else [] for kind in (False, True)]
    blocks = narrow + [0] * ((1 + outputs) * _BLOCK_WORDS - len(narrow)) + wide
    tables = zip(
        (tokens, row_blocks, output_rows, blocks, runs, *groups),
        _table_sizes(shape, group),
        strict=True,
    )
    padded = [array("i", table).tobytes().ljust(size * WORD_BYTES, b"\0") for table, size in tables]
    return shape, b"".join([*padded, pages.tobytes()])


def _table_sizes(shape: Shape, group: int) -> list[int]:
    blocks = 1 + shape.outputs
    if shape.has_wide_blocks:  # Each segment may end in a block that is not full.
        blocks += shape.rows * group // WIDE_QUERIES + shape.outputs
    runs = shape.has_states * shape.outputs * RUN_WORDS.value
    # Each segment may end a group that is not full, and no output is in two.
    groups = (min(shape.rows, shape.rows // GROUP_ROWS.value + shape.outputs), shape.outputs)
    group_words = (shape.has_adapters * count * GROUP_WORDS.value for count in groups)
    sizes = (shape.rows, shape.rows, shape.outputs, blocks * _BLOCK_WORDS, runs, *group_words)
    return [tiles(size, _ALIGNMENT) * _ALIGNMENT for size in sizes]
