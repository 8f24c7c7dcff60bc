"""The structures that Python fills and kernels read. Arrays are given by their addresses."""

import enum

import numpy as np

NO_LIMIT = 2**62


class Kind(enum.IntEnum):
    COPY_PAGES = enum.auto()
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


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


OP = _record(
    "kind on_outputs"
    " source source_stride target target_stride residual"  # strides count elements
    " weight bias width depth"  # a matrix has `width` columns and sums over `depth`
    " chunks patches"  # only a squeezed matrix has them
    " layout"  # only a quantised one has it
    " panel_bytes step_bytes"
    " next_product"  # the op whose weights are read next
    " heads kv_heads head_dim value_width sliding_window key_norm angles"
    " queries sink_queries query_stride"
    " cache page_stride head_stride",  # these strides count bytes
    "eps",
)
"""One operation of a tape. Each kind uses some of the fields."""

CHUNK = np.dtype([("base", "i4"), ("first_patch", "i4"), ("end_patch", "i4")])
"""Some steps of a squeezed panel. A patch is a weight's index in them, and below that its bits."""

LAYOUT = _record(
    "bits low_bits high_bits zero span group span_groups has_steps has_offsets span_bytes"
    " low high scales offsets scale_steps offset_steps"  # bytes from the start of a span
)
"""How a quantised matrix is stored. See `models.blocks`."""

TICK = _record(
    "rows block_count copy_count tokens pages copies blocks outputs results alternatives previous"
)

BLOCK = _record("row count position table skipped sinks budget")
"""Rows of one segment that lie in one page, and on one side of its window's first eviction."""

OUTPUT = _record(
    "row target noise_key top_k top_logprobs mask logits edit_count edit_tokens scales shifts",
    "temperature top_p min_p",
)

RESULT = np.dtype([("token", "i4"), ("logprob", "f4")])

STEP = _record("op tick first count items items_done")
"""An op, due for `count` rows of a tick and cut into items. `items_done` runs over all steps."""

BOARD = _record("threads steps step_capacity counters claims scratch scratch_stride")
