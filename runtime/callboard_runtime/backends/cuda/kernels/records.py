"""The records that the host writes and the kernels read, as offsets in 32-bit words.

A record of zeros is padding, and the programs that meet one do nothing.
"""

import enum

import triton.language as tl

from callboard_runtime.backends.cuda.kernels.jit import kernel
from callboard_runtime.scheduling import plan

NO_LIMIT = 2**31 - 1
PAGE_SIZE = tl.constexpr(plan.PAGE_SIZE)
MAX_TOP_LOGPROBS = tl.constexpr(plan.MAX_TOP_LOGPROBS)

# A block is the share of one segment that one program attends for. The segment's queries for one
# key head are numbered `row * group + head`, and the block has FIRST_QUERY up to END_QUERY.
BLOCK_WORDS = tl.constexpr(8)
FIRST_ROW, START, FIRST_QUERY, END_QUERY, TABLE, SKIPPED, SINKS, BUDGET = map(
    tl.constexpr, range(8)
)

# A run is a segment, and three pairs of a count of rows and the slot that the recurrent state goes
# to after that many. The first slot is also where the state comes from.
RUN_WORDS = tl.constexpr(9)
RUN_ROW, RUN_ROWS, RUN_POSITION, SAVES, SLOT = map(tl.constexpr, range(5))

# A group is rows that share an adapter and a scale. Where they are too few, one is listed again.
GROUP_ROWS = RANK_TILE = tl.constexpr(16)
PAIRS_LOW, PAIRS_HIGH, GROUP_SCALE, GROUP_SIZE, MEMBERS = map(tl.constexpr, range(5))
GROUP_WORDS = tl.constexpr(MEMBERS.value + GROUP_ROWS.value)

# An output. SHARPNESS is 1 / temperature, or 0 for greedy. The fields that end in _AT say where in
# the upload a part of the steering lies, or are 0.
OUTPUT_WORDS = tl.constexpr(16)
KIND, TARGET, POSITION = map(tl.constexpr, range(3))
TOP_LOGPROBS, TOP_K, TOP_P, LOG_MIN_P, SHARPNESS, SEED_LOW, SEED_HIGH = map(
    tl.constexpr, range(3, 10)
)
LOGITS_AT, MASK_AT, EDITS_AT, EDIT_COUNT = map(tl.constexpr, range(10, 14))


class Kind(enum.IntEnum):
    PADDING = 0
    SCORED = 1
    DRAWN = 2
    STEERED = 3


PADDING, SCORED, DRAWN, STEERED = (tl.constexpr(kind.value) for kind in Kind)

# A result is a token and its logprob.
RESULT_WORDS = tl.constexpr(2)


@kernel
def load_float(words: tl.tensor, mask: tl.tensor = None) -> tl.tensor:
    return tl.load(words, mask).to(tl.float32, bitcast=True)
