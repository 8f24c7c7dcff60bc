"""How sizes are rounded: to tiles for the kernels, and to buckets so that ticks share graphs."""

import attrs

WIDE_QUERIES = 64
"""The queries in a block of a long segment: the fewest that Hopper's own matrix units take."""
MAX_SPLITS = 32
UNSPLIT_KEYS = 256
"""Up to this many keys are not worth the launch that merges splits."""


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def bucket(rows: int) -> int:
    """Powers of two up to 16, then steps of 16 that grow to waste at most a fifth."""
    step = min(power_of_two(rows), max(16, power_of_two(rows) // 8))
    return tiles(rows, step) * step


def output_bucket(outputs: int, rows: int) -> int:
    """Powers of four, since each makes another graph and only the last layer gains by it."""
    size = 16
    while size < outputs:
        size *= 4
    return min(size, bucket(rows))


def narrow_queries(group: int) -> int:
    """The queries in a block that is a whole segment: a decoding row, or a few with drafts."""
    return min(max(16, power_of_two(group)), WIDE_QUERIES)


@attrs.frozen
class Shape:
    """All that a forward pass's launches depend on."""

    rows: int
    outputs: int
    """Also a bound on the segments, each of which has an output."""
    has_narrow_blocks: bool
    has_wide_blocks: bool
    splits_keys: bool
    has_states: bool = False
    has_adapters: bool = False
