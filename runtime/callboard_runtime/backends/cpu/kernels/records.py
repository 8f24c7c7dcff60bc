"""The structures that Python fills and kernels read. Arrays are given by their addresses."""

import enum

import numpy as np

NO_LIMIT = 2**62
GROUP_ROWS = 8


class Kind(enum.IntEnum):
    COPY_PAGES = enum.auto()
    COMMIT_PAGES = enum.auto()
    EMBED = enum.auto()
    ANGLES = enum.auto()
    ADD_NORM = enum.auto()
    QUANTIZE = enum.auto()
    LINEAR = enum.auto()
    GATED_LINEAR = enum.auto()
    STORE_KEYS = enum.auto()
    ATTEND = enum.auto()
    KEEP_OUTPUTS = enum.auto()
    SAMPLE = enum.auto()
    COPY_STATES = enum.auto()
    # These call the op's `function`, and differ in what a unit of work is.
    EACH_ROW = enum.auto()
    ADAPT = enum.auto()
    RECUR = enum.auto()


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


OP = _record(
    "kind on_outputs"
    " source source_stride target target_stride residual"  # strides count elements
    " weight bias width depth"  # a matrix has `width` columns and sums over `depth`
    " patch_edges patches"  # only a squeezed matrix has them
    " layout"  # only a quantised one has it
    " panel_bytes step_bytes"
    " next_product"  # the op whose weights are read next
    " heads kv_heads head_dim value_width sliding_window key_norm angles"
    " queries sink_queries query_stride"
    " function first_part parts is_gelu taps rates"
    " cache page_stride head_stride",  # these strides count bytes
    "eps",
)
"""One operation of a tape. Each kind uses some of the fields."""

LAYOUT = _record(
    "bits low_bits high_bits zero span group span_groups has_steps has_offsets span_bytes"
    " low high scales offsets scale_steps offset_steps"  # bytes from the start of a span
)
"""How a quantised matrix is stored. See `models.blocks`."""

TICK = _record(
    "rows block_count copy_count tokens pages copies blocks outputs results alternatives previous"
    " groups group_count output_groups output_group_count"
    " runs run_count state_copies state_copy_count"
)

BLOCK = _record("row count position table skipped sinks budget has_outputs")
"""Rows of one segment that lie in one page, and on one side of its window's first eviction."""

RUN = _record(
    "row count position kept_rows slot first_save_rows first_save second_save_rows second_save"
)
"""A segment, and what becomes of its recurrent state."""

GROUP = np.dtype(
    [("pairs", "i8"), ("count", "i8"), ("rows", "i4", GROUP_ROWS), ("scale", "f4")], align=True
)
"""Rows that share an adapter and a scale. Where they are too few, some are listed again."""

LOW_RANK = _record("down up rank")
"""An adapter has one for each of the model's parts, with a rank of 0 where it adds nothing."""

COLUMNS = _record("first width pitch")
"""Where a part's outputs lie in a product: in runs of half a panel, `pitch` apart."""

OUTPUT = _record(
    "row target noise_key top_k top_logprobs mask logits edit_count edit_tokens scales shifts",
    "temperature top_p min_p",
)

RESULT = np.dtype([("token", "i4"), ("logprob", "f4")])

STEP = _record("op tick first count items items_done")
"""An op, due for `count` rows of a tick and cut into items. `items_done` runs over all steps."""

BOARD = _record("threads steps step_capacity counters claims scratch scratch_stride")
