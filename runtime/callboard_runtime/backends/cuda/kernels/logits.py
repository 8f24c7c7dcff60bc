"""What the sampler's kernels share, and the first of them.

The logits of a slice of outputs are the first SLICE *lines* of a buffer. An output that is steered
has a second line, SLICE further on, to draw from. A line is cut into *parts* of PART tokens, and
most kernels have a program for each output and part, so that one output can fill a GPU.
"""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.records import KIND, OUTPUT_WORDS, PADDING, STEERED


@kernel
def survey(
    outputs: tl.tensor,
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    floors: tl.tensor,
    steered: tl.int32,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Note each part's largest logit, and its mass relative to that. Reset the filters' floor."""
    row, part = tl.program_id(0), tl.program_id(1)
    kind = tl.load(outputs + row * OUTPUT_WORDS + KIND)
    if (kind == PADDING) | ((steered != 0) & (kind != STEERED)):
        return
    line = row + steered * SLICE
    _, values = load_part(logits, line, part, VOCAB, PART)
    peak = tl.max(values, 0)
    mass = tl.sum(tl.exp(values - tl.where(peak == float("-inf"), 0.0, peak)), 0)
    tl.store(peaks + line * PARTS + part, peak)
    tl.store(masses + line * PARTS + part, mass)
    tl.store(floors + row, float("-inf"), part == 0)


@kernel
def drawing_line(output: tl.tensor, row: tl.tensor, SLICE: tl.constexpr) -> tl.tensor:
    return tl.where(tl.load(output + KIND) == STEERED, row + SLICE, row)


@kernel
def load_part(
    logits: tl.tensor, line: tl.tensor, part: tl.tensor, VOCAB: tl.constexpr, PART: tl.constexpr
) -> tl.tensor:
    token = part * PART + tl.arange(0, PART)
    at = logits + line.to(tl.int64) * VOCAB + token
    return token, tl.load(at, token < VOCAB, other=float("-inf"))


@kernel
def load_by_part(
    table: tl.tensor,
    line: tl.tensor,
    OTHER: tl.constexpr,
    VOCAB: tl.constexpr,
    PART: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """A line's entries in a table of [lines, PARTS]. PARTS is rounded up to a power of two."""
    part = tl.arange(0, PARTS)
    return tl.load(table + line * PARTS + part, part * PART < VOCAB, other=OTHER)
