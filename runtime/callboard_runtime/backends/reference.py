"""The operations in plain torch, on any torch device: slow, short, and the others' yardstick."""

import math
from collections import deque

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.backends.footprint import host_footprint
from callboard_runtime.backends.reference_sampler import sample_outputs
from callboard_runtime.backends.reference_weights import TorchPacker, look_up, project
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.errors import InvalidRequest
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.decoder import Decoder, load_decoder
from callboard_runtime.models.ops import Attention
from callboard_runtime.models.weights import Linear, Tensors
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Sampled, Segment, pages_for
from callboard_runtime.scheduling.steering import Steering
from callboard_runtime.scheduling.window import SinkWindow

_LOGITS_SLICE = 64


class ReferenceNetwork:
    def __init__(
        self, config: DecoderConfig, tensors: Tensors, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._packer = TorchPacker(device, dtype)
        self._decoder = load_decoder(config, tensors, self._packer)

    def footprint(self) -> Footprint:
        packer = self._packer
        return host_footprint(self._decoder.config, packer.dtype.itemsize, packer.bytes_packed)

    def open_runner(self, settings: RunnerSettings) -> "ReferenceRunner":
        if settings.deterministic:
            raise InvalidRequest("deterministic: the reference back end cannot promise that")
        if settings.threads is not None:
            raise InvalidRequest("threads: the reference back end uses torch's own threads")
        return ReferenceRunner(self._decoder, settings.limits.pages, settings.limits.host_pages)


@attrs.define
class _Tick:
    plan: Plan
    steering: dict[int, Steering] = attrs.Factory(dict)
    states: Tensor | None = None


class ReferenceRunner:
    """Computes a tick only when it is asked for results, since torch may not return before."""

    def __init__(self, decoder: Decoder[Linear, Tensor], pages: int, host_pages: int) -> None:
        self._decoder = decoder
        config, like = decoder.config, decoder.final_norm
        page = (config.layers, 2, PAGE_SIZE, config.kv_heads, config.head_dim)
        self._cache = like.new_empty((pages, *page))
        self._host = like.new_empty((host_pages, *page), device="cpu")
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
        rows = (
            row
            for part in torch.split(self._forward(tick), _LOGITS_SLICE)
            for row in self._head(part)
        )
        sampled = sample_outputs(tick.plan, rows, tick.steering)
        self._previous_tokens = sampled.tokens
        return sampled

    def close(self) -> None:
        self._ticks.clear()
        self._cache = self._host = torch.empty(0)

    def _forward(self, tick: _Tick) -> Tensor:
        if tick.states is None:
            for source, destination in tick.plan.copies:
                self._page(destination).copy_(self._page(source))
            ops = ReferenceOps(tick.plan.segments, self._cache, self._previous_tokens)
            tick.states = self._decoder.forward(ops)
        return tick.states

    def _head(self, states: Tensor) -> Tensor:
        return project(states, self._decoder.head).float()

    def _page(self, page: int) -> Tensor:
        return self._cache[page] if page < len(self._cache) else self._host[page - len(self._cache)]


@attrs.frozen
class ReferenceOps:
    segments: list[Segment]
    cache: Tensor  # [pages, layers, 2, PAGE_SIZE, kv_heads, head_dim]
    previous_tokens: list[int]

    def embed(self, table: Linear) -> Tensor:
        tokens = [token for segment in self.segments for token in segment.tokens]
        return look_up(table, [t if t >= 0 else self.previous_tokens[~t] for t in tokens])

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        residual = residual if delta is None else residual + delta
        return residual, _norm(residual, weight, eps).to(weight.dtype)

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        return project(x, matrix)

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        gate, up = self.linear(x, matrix).float().chunk(2, dim=-1)
        return (functional.silu(gate) * up).to(x.dtype)

    def attend(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        heads = qkv.float().view(len(qkv), -1, attention.head_dim)
        parts = zip(self.segments, self._by_segment(heads), strict=True)
        mixed = [self._attend_segment(segment, part, attention) for segment, part in parts]
        return torch.cat(mixed).flatten(1).to(qkv.dtype)

    def keep_outputs(self, x: Tensor) -> Tensor:
        parts = zip(self.segments, self._by_segment(x), strict=True)
        return torch.cat([part[-segment.outputs :] for segment, part in parts])

    def _by_segment(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split_with_sizes([len(segment.tokens) for segment in self.segments])

    def _attend_segment(self, segment: Segment, qkv: Tensor, layer: Attention[Tensor]) -> Tensor:
        query, key, value = qkv.split_with_sizes([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query = _norm(query, layer.query_norm, layer.eps)
            key = _norm(key, layer.key_norm, layer.eps)
        end = segment.start + len(qkv)
        window = segment.sequence.job.window or SinkWindow(0, end)
        positions = torch.arange(segment.start, end)

        slots = torch.arange(end - segment.skipped * PAGE_SIZE)
        pages, offsets = torch.tensor(segment.pages)[slots // PAGE_SIZE], slots % PAGE_SIZE
        keys, values = self.cache[:, layer.layer].unbind(1)
        new = pages[-len(qkv) :], offsets[-len(qkv) :]
        keys[new], values[new] = _rotate(key, positions, layer).to(keys), value.to(values)
        group = layer.heads // layer.kv_heads
        keys = keys[pages, offsets].float().repeat_interleave(group, dim=1)
        values = values[pages, offsets].float().repeat_interleave(group, dim=1)

        # A query meets the sinks as if nothing had been evicted between them and its window.
        after_sinks = slots >= pages_for(window.sinks) * PAGE_SIZE
        key_positions = slots + after_sinks * segment.skipped * PAGE_SIZE
        is_sink = key_positions < window.sinks
        compacted = positions.clamp(max=window.budget - 1)
        distance = torch.where(is_sink, compacted[:, None], positions[:, None]) - key_positions
        visible = (distance >= 0) & (is_sink | (distance < window.budget - window.sinks))
        visible &= distance < (layer.sliding_window or end)

        scores = torch.einsum("qhd,khd->hqk", _rotate(query, positions, layer), keys)
        scores[..., : window.sinks] = torch.einsum(
            "qhd,khd->hqk", _rotate(query, compacted, layer), keys[: window.sinks]
        )
        scores = scores.masked_fill(~visible.to(qkv.device), -math.inf) / math.sqrt(layer.head_dim)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.float(), eps)


def _rotate(x: Tensor, positions: Tensor, layer: Attention[Tensor]) -> Tensor:
    angles = positions[:, None, None] * torch.tensor(layer.frequencies, dtype=torch.float64)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
