"""What the engine needs from a back end."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import attrs

from callboard_runtime.scheduling.plan import Plan, Sampled
from callboard_runtime.scheduling.scheduler import Limits
from callboard_runtime.scheduling.steering import Steering


class Runner(Protocol):
    """One runtime's KV cache and buffers on one device. One thread makes every call.

    A tick is `launch`, then `sample`, and later `collect`. The next tick may be launched and
    sampled before that, so two can be in flight. They take effect in order.
    """

    def launch(self, plan: Plan) -> None:
        """Start the plan's copies and its forward pass, without waiting for them."""

    def logits(self, output: int) -> Any:
        """Wait for one output of the tick just launched, and return it as a float32 CPU tensor."""

    def sample(self, steering: dict[int, Steering]) -> None:
        """Start scoring and drawing the outputs of the tick just launched."""

    def collect(self) -> Sampled:
        """Wait for the oldest tick."""

    def close(self) -> None:
        """Give back all memory and threads. Ticks in flight are dropped."""


@runtime_checkable
class Portable(Protocol):
    """A runner whose pages can move to another of its kind. No tick may be in flight meanwhile."""

    def read_pages(self, pages: Sequence[int]) -> Any:
        """A copy of some device pages, as a NumPy array with one row of bytes for each."""

    def write_pages(self, pages: Sequence[int], rows: Any) -> None:
        """The inverse. Rows of the wrong shape raise."""


@attrs.frozen
class RunnerSettings:
    limits: Limits
    threads: int | None = None
    deterministic: bool | None = None


@attrs.frozen
class Footprint:
    """A model's sizes on its device, and the settings that suit that device."""

    page_bytes: int
    weight_bytes: int
    kv_cache_bytes: int
    host_cache_bytes: int
    max_running: int
    max_batch_tokens: int
    free_rows: int
    """How many rows take as long to compute as the weights take to read."""
    recurrent_bytes: int = 0
    """Of one sequence's recurrent state, if the model has one."""


class Network(Protocol):
    """A model's weights on a device. It never changes, so that many runners can share it."""

    def footprint(self) -> Footprint: ...

    def open_runner(self, settings: RunnerSettings) -> Runner:
        """Raises `InvalidRequest` for a setting that it cannot honour."""


@attrs.frozen
class LoadedAdapter:
    weights: object
    """For `Lora.weights`."""
    rank: int


@runtime_checkable
class Tunable(Protocol):
    """A network that takes adapters and updates. Both block, and may raise `ModelError`."""

    def load_adapter(self, source: str | os.PathLike[str]) -> LoadedAdapter:
        """It fits every network that `with_weights` derives from this one, too."""

    def with_weights(
        self, source: str | os.PathLike[str] | Mapping[str, Any], quantize: str | None
    ) -> Network:
        """Another network, which shares whatever weights `source` leaves out."""
