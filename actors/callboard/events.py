"""What iterating a request yields."""

from typing import Literal, TypeAlias

import attrs

from callboard_runtime.text.tools import ToolCall

FinishReason: TypeAlias = Literal["stop", "length", "abort"]
PauseReason: TypeAlias = Literal["caller", "runtime", "capacity", "backpressure"]


@attrs.define
class Delta:
    """More of one choice. Joined in order, a choice's deltas equal its part of the `Result`.

    Text can lag behind its tokens, while it may still turn out to be half a character or the start
    of a stop string.
    """

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = attrs.Factory(list)
    """Fragments. Those with the same `index` are parts of one call."""
    prompt_logprobs: list[float | None] | None = None
    """Only on a request's first delta."""
    prompt_top_logprobs: list[dict[int, float] | None] | None = None


@attrs.frozen
class Paused:
    """No tokens come until `Resumed`. A second `Paused` before then gives a further reason."""

    reason: PauseReason


@attrs.frozen
class Resumed:
    """Every reason for pausing is gone."""


@attrs.frozen
class Finished:
    """The last event of one choice."""

    index: int
    reason: FinishReason
    matched: str | int | None = None
    """The stop string or stop token that ended it."""


Event: TypeAlias = Delta | Paused | Resumed | Finished
