"""Writes the line that a steered output draws from."""

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.backends.cuda.kernels.logits import load_part
from callboard_runtime.backends.cuda.kernels.records import (
    EDIT_COUNT,
    EDITS_AT,
    KIND,
    LOGITS_AT,
    MASK_AT,
    OUTPUT_WORDS,
    STEERED,
    load_float,
)


@kernel
def copy_allowed(
    outputs: tl.tensor,
    upload: tl.tensor,
    logits: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    PART: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    output = outputs + row * OUTPUT_WORDS
    if tl.load(output + KIND) != STEERED:
        return
    token, values = load_part(logits, row, tl.program_id(1), VOCAB, PART)
    replacement = tl.load(output + LOGITS_AT)
    if replacement != 0:
        values = load_float(upload + replacement + token, token < VOCAB)
    values = tl.where(_is_allowed(output, upload, token, token < VOCAB), values, float("-inf"))
    tl.store(logits + (row + SLICE).to(tl.int64) * VOCAB + token, values, token < VOCAB)


@kernel
def edit(
    outputs: tl.tensor,
    upload: tl.tensor,
    logits: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    EDITS: tl.constexpr,
) -> None:
    """An output's edits lie in the upload as all the tokens, then the scales, then the shifts."""
    row = tl.program_id(0)
    output = outputs + row * OUTPUT_WORDS
    count, edits = tl.load(output + EDIT_COUNT), upload + tl.load(output + EDITS_AT)
    line = logits + (row + SLICE).to(tl.int64) * VOCAB
    for start in range(0, count, EDITS):
        index = start + tl.arange(0, EDITS)
        token = tl.load(edits + index, index < count, other=0)
        # The mask comes after the edits, so what it forbade must stay as it is.
        applies = (index < count) & _is_allowed(output, upload, token, index < count)
        scale = load_float(edits + count + index, applies)
        shift = load_float(edits + 2 * count + index, applies)
        old = tl.load(line + token, applies)
        new = tl.where(old > 0, tl.div_rn(old, scale), old * scale) + shift
        tl.store(line + token, new, applies)


@kernel
def _is_allowed(
    output: tl.tensor, upload: tl.tensor, token: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    mask = tl.load(output + MASK_AT)
    word = tl.load(upload + mask + token // 32, tl.where(inside, mask, 0) != 0, other=-1)
    return ((word >> (token % 32)) & 1) != 0
