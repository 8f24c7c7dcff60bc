"""What the back ends that run torch operation by operation have in common."""

import abc
from collections import deque

import attrs
import torch
from torch import Tensor

from callboard_runtime.backends.reference_sampler import sample_outputs
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.errors import InvalidRequest
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Sampled, Segment
from callboard_runtime.scheduling.steering import Steering

_LOGITS_SLICE = 64


def refuse_tuned_settings(settings: RunnerSettings, backend: str) -> None:
    if settings.deterministic:
        raise InvalidRequest(f"deterministic: the {backend} back end cannot promise that")
    if settings.threads is not None:
        raise InvalidRequest(f"threads: the {backend} back end uses torch's own threads")


def tokens_of(segments: list[Segment], previous_tokens: list[int]) -> list[int]:
    tokens = (token for segment in segments for token in segment.tokens)
    return [token if token >= 0 else previous_tokens[~token] for token in tokens]


def slots_of(segment: Segment) -> tuple[Tensor, Tensor]:
    """The page, and the place in it, of each token that is cached once the segment is."""
    slots = torch.arange(segment.start + len(segment.tokens) - segment.skipped * PAGE_SIZE)
    return torch.tensor(segment.pages)[slots // PAGE_SIZE], slots % PAGE_SIZE


class Pool:
    """Pages or states. Ids past the device's own name those in host memory."""

    def __init__(self, like: Tensor, count: int, host_count: int, shape: tuple[int, ...]) -> None:
        self.device = like.new_empty((count, *shape))
        self._host = like.new_empty((host_count, *shape), device="cpu")

    def copy(self, copies: list[tuple[int, int]]) -> None:
        for source, destination in copies:
            self._at(destination).copy_(self._at(source))

    def _at(self, index: int) -> Tensor:
        count = len(self.device)
        return self.device[index] if index < count else self._host[index - count]


@attrs.define
class _Tick:
    plan: Plan
    steering: dict[int, Steering] = attrs.Factory(dict)
    states: Tensor | None = None


class EagerRunner(abc.ABC):
    """Computes a tick only when it is asked for results, since torch may not return before."""

    def __init__(self) -> None:
        self._ticks: deque[_Tick] = deque()
        self._previous_tokens: list[int] = []

    def launch(self, plan: Plan) -> None:
        self._ticks.append(_Tick(plan))

    def logits(self, output: int) -> Tensor:
        return self._head(self._forward(self._ticks[-1])[output]).cpu()

    def sample(self, steering: dict[int, Steering]) -> None:
        self._ticks[-1].steering = steering

    def collect(self) -> Sampled:
        tick = self._ticks.popleft()
        states = torch.split(self._forward(tick), _LOGITS_SLICE)
        rows = (row for part in states for row in self._head(part))
        sampled = sample_outputs(tick.plan, rows, tick.steering)
        self._previous_tokens = sampled.tokens
        return sampled

    def close(self) -> None:
        self._ticks.clear()

    def _forward(self, tick: _Tick) -> Tensor:
        if tick.states is None:
            tick.states = self._compute(tick.plan, self._previous_tokens)
        return tick.states

    @abc.abstractmethod
    def _compute(self, plan: Plan, previous_tokens: list[int]) -> Tensor:
        """Do the plan's copies and its forward pass, and return the states of its outputs."""

    @abc.abstractmethod
    def _head(self, states: Tensor) -> Tensor:
        """Float32 logits."""
