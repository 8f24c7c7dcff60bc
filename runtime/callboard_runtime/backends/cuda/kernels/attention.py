"""Paged attention, for one block of queries and one key head a program.

Tiles of keys lie at fixed positions of the sequence, and a tile that a query cannot see leaves its
sums exactly as they were. So, unless the keys are split, a query's result does not depend on which
others share its block.
"""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import (
    BLOCK_WORDS,
    BUDGET,
    END_QUERY,
    FIRST_QUERY,
    FIRST_ROW,
    PAGE_SIZE,
    SINKS,
    SKIPPED,
    START,
    TABLE,
)

# The peak before any key is seen. With -inf, a tile that hides every key would give inf - inf.
_NO_PEAK = tl.constexpr(-1e30)


@kernel
def attend(
    queries: tl.tensor,
    sink_queries: tl.tensor,
    cache: tl.tensor,
    blocks: tl.tensor,
    pages: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    sliding_window: tl.int32,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """The grid's second axis splits the keys. Without partial buffers, it must have length 1.

    SCALE includes log2(e), so that scores are powers of two.
    """
    block, kv_head = (
        blocks + tl.program_id(0) // KV_HEADS * BLOCK_WORDS,
        tl.program_id(0) % KV_HEADS,
    )
    first_query, end_query = tl.load(block + FIRST_QUERY), tl.load(block + END_QUERY)
    start, first_row = tl.load(block + START), tl.load(block + FIRST_ROW)
    sinks, budget = tl.load(block + SINKS), tl.load(block + BUDGET)
    table, skipped = pages + tl.load(block + TABLE), tl.load(block + SKIPPED)
    if end_query == 0:
        return
    split, splits = tl.program_id(1), tl.num_programs(1)
    lane, dim = tl.arange(0, QUERIES), tl.arange(0, DIMS)[None, :]
    query = first_query + lane
    position = start + query // GROUP
    head = (first_row + query // GROUP) * (KV_HEADS * GROUP) + kv_head * GROUP + query % GROUP
    at = head.to(tl.int64)[:, None] * DIM + dim
    inside = (query < end_query)[:, None] & (dim < DIM)
    keys = cache + kv_head * (PAGE_SIZE * DIM)
    last = start + (end_query - 1) // GROUP

    sums = tl.full((QUERIES, DIMS), 0.0, tl.float32)
    peak = tl.full((QUERIES,), _NO_PEAK, tl.float32)
    total = tl.full((QUERIES,), 0.0, tl.float32)
    if (last >= budget) & (split == 0):
        has_slid = position >= budget
        sink_query = tl.load(sink_queries + at, inside & has_slid[:, None], other=0.0)
        oldest_sink = tl.where(has_slid, budget - sliding_window, sinks)
        for tile in tl.range(0, (sinks + KEYS - 1) // KEYS, num_stages=1):
            key = tile * KEYS + tl.arange(0, KEYS)
            visible = (key[None, :] >= oldest_sink[:, None]) & (key < sinks)[None, :]
            key_at, stored = _find(keys, table, key, key < sinks, KV_HEADS, DIM, DIMS)
            sums, peak, total = _absorb(
                sink_query, key_at, stored, visible, sums, peak, total, SCALE, KV_HEADS, DIM
            )

    own_query = tl.load(queries + at, inside, other=0.0)
    oldest = _oldest(position, sinks, budget, sliding_window)
    first = _oldest(start + first_query // GROUP, sinks, budget, sliding_window)
    share = (last // KEYS - first // KEYS + splits) // splits
    first_tile = first // KEYS + split * share
    for tile in range(first_tile, tl.minimum(first_tile + share, last // KEYS + 1)):
        key = tile * KEYS + tl.arange(0, KEYS)
        visible = (key[None, :] >= oldest[:, None]) & (key[None, :] <= position[:, None])
        exists = (key >= first) & (key <= last)
        key_at, stored = _find(keys, table - skipped, key, exists, KV_HEADS, DIM, DIMS)
        sums, peak, total = _absorb(
            own_query, key_at, stored, visible, sums, peak, total, SCALE, KV_HEADS, DIM
        )

    if partial_sums is None:
        tl.store(out + at, (sums / total[:, None]).to(out.dtype.element_ty), inside)
    else:
        part = (tl.program_id(0) * QUERIES + lane) * splits + split
        tl.store(partial_sums + part[:, None] * DIM + dim, sums, inside)
        tl.store(partial_weights + part * 2, peak, query < end_query)
        tl.store(partial_weights + part * 2 + 1, total, query < end_query)


@kernel
def merge(
    partial_sums: tl.tensor,
    partial_weights: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Join the splits of blocks that are whole segments. The grid's second axis is the group."""
    block, kv_head = (
        blocks + tl.program_id(0) // KV_HEADS * BLOCK_WORDS,
        tl.program_id(0) % KV_HEADS,
    )
    first_row, member = tl.load(block + FIRST_ROW), tl.program_id(1)
    split, dim = tl.arange(0, SPLITS), tl.arange(0, DIMS)
    for row in range(tl.load(block + END_QUERY) // GROUP):
        part = (tl.program_id(0) * QUERIES + row * GROUP + member) * splits + split
        peaks = tl.load(partial_weights + part * 2, split < splits, other=_NO_PEAK)
        totals = tl.load(partial_weights + part * 2 + 1, split < splits, other=0.0)
        inside = (split < splits)[:, None] & (dim < DIM)[None, :]
        sums = tl.load(partial_sums + part[:, None] * DIM + dim[None, :], inside, other=0.0)
        weights = tl.exp2(peaks - tl.max(peaks, 0))
        mixed = tl.sum(sums * weights[:, None], 0) / tl.sum(totals * weights, 0)
        head = ((first_row + row) * KV_HEADS + kv_head) * GROUP + member
        tl.store(out + head.to(tl.int64) * DIM + dim, mixed.to(out.dtype.element_ty), dim < DIM)


@kernel
def _oldest(
    position: tl.tensor, sinks: tl.tensor, budget: tl.tensor, sliding_window: tl.tensor
) -> tl.tensor:
    """The first key of the unbroken run that a position sees."""
    windowed = tl.where(position >= budget, position - (budget - sinks) + 1, 0)
    return tl.maximum(windowed, position - sliding_window + 1)


@kernel
def _find(
    keys: tl.tensor,
    table: tl.tensor,
    key: tl.tensor,
    exists: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """Pointers to a tile of keys, and a mask that keeps out the NaNs that other slots may hold."""
    page = tl.load(table + key // PAGE_SIZE, exists, other=0).to(tl.int64)
    line = page * (2 * KV_HEADS * PAGE_SIZE) + key % PAGE_SIZE
    dim = tl.arange(0, DIMS)[None, :]
    return keys + line[:, None] * DIM + dim, exists[:, None] & (dim < DIM)


@kernel
def _absorb(
    query: tl.tensor,
    key_at: tl.tensor,
    stored: tl.tensor,
    visible: tl.tensor,
    sums: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Add a tile of keys to a running softmax."""
    keys = tl.load(key_at, stored, other=0.0)
    values = tl.load(key_at + KV_HEADS * PAGE_SIZE * DIM, stored, other=0.0)
    scores = tl.where(visible, tl.dot(query, tl.trans(keys)) * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return sums, new_peak, total * decay + tl.sum(weights, 1)
