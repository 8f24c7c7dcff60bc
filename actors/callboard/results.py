"""What a request comes to, and what a runtime has done."""

from typing import Any

import attrs

from callboard.events import FinishReason
from callboard.options import Options
from callboard_runtime.text.tools import ToolCall


@attrs.frozen
class Choice:
    index: int
    text: str
    """The answer, without control tokens, stop tokens, stop strings, reasoning or tool calls."""
    token_ids: list[int]
    logprobs: list[float]
    """Under the model's own distribution, before temperature, penalties and masks."""
    top_logprobs: list[dict[int, float]] | None
    """With `logprobs=k`, the k likeliest tokens at each step, likeliest first."""
    finish_reason: FinishReason
    matched: str | int | None
    reasoning: str
    tool_calls: list[ToolCall]

    @property
    def message(self) -> dict[str, Any]:
        """The choice as an assistant's chat message, to go on with the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@attrs.frozen
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that did not have to be computed."""
    output_tokens: int
    reasoning_tokens: int = 0
    """Those of the output that were drawn inside a reasoning block."""
    draft_rounds: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0


@attrs.frozen
class Timings:
    """Seconds on the event loop's clock. A stage that was never reached is None."""

    queue: float
    """From the call to the first tick, tokenizing included."""
    prefill: float | None
    first_token: float | None
    """From the call: `queue + prefill`."""
    decode: float | None
    total: float


@attrs.frozen
class Result:
    choices: list[Choice]
    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None] | None
    prompt_top_logprobs: list[dict[int, float] | None] | None
    options: Options
    """As they took effect. Passing them again repeats the request."""
    seed: int
    usage: Usage
    timings: Timings
    weight_version: int = 0
    """How many times `update_weights` had taken effect when the last token was drawn."""

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def logprobs(self) -> list[float]:
        return self.choices[0].logprobs

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finish_reason

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.choices[0].tool_calls


@attrs.frozen
class Statistics:
    running: int
    waiting: int
    paused: int
    """Requests that are paused alone or parked, and so neither running nor waiting."""
    ticks_in_flight: int
    pages_total: int
    pages_held: int
    """By requests and sessions."""
    pages_cached: int
    """Held by nobody, and kept for the prefix cache until they are needed."""
    host_pages_held: int
    forward_passes: int
    tokens_computed: int
    tokens_generated: int
    requests: int
    """All that were ever admitted."""
    retractions: int
    restarts: int
    healthy: bool
    """False once the runtime is closed, and while a failed engine awaits `reset()`."""
