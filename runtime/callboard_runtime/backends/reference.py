"""The operations in plain torch, on any torch device: slow, short, and the others' yardstick."""

import math
from collections.abc import Sequence
from itertools import pairwise

import attrs
import torch
from torch import Tensor
from torch.nn import functional

from callboard_runtime.backends import reference_states
from callboard_runtime.backends.eager import (
    EagerRunner,
    Pool,
    refuse_tuned_settings,
    slots_of,
    tokens_of,
)
from callboard_runtime.backends.footprint import host_footprint
from callboard_runtime.backends.page_bytes import PageRows, read_pages, write_pages
from callboard_runtime.backends.reference_weights import TorchLinear, TorchPacker, look_up, project
from callboard_runtime.backends.tunable import TunableNetwork
from callboard_runtime.engine.runner import Footprint, RunnerSettings
from callboard_runtime.models.adapters import LowRank
from callboard_runtime.models.config import Activation, DecoderConfig
from callboard_runtime.models.decoder import Decoder, load_decoder
from callboard_runtime.models.ops import Attention, DeltaRule
from callboard_runtime.models.stock import Site
from callboard_runtime.models.weights import Tensors
from callboard_runtime.scheduling.plan import PAGE_SIZE, Plan, Segment, pages_for
from callboard_runtime.scheduling.scheduler import Limits
from callboard_runtime.scheduling.window import SinkWindow


class ReferenceNetwork(TunableNetwork[TorchLinear, Tensor]):
    _device: torch.device

    def __init__(
        self, config: DecoderConfig, tensors: Tensors, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._device, self._dtype = device, dtype
        packer = self._new_packer()
        self._decoder = load_decoder(config, tensors, packer)
        self._footprint = host_footprint(config, dtype.itemsize, packer.bytes_packed)

    def footprint(self) -> Footprint:
        return self._footprint

    def open_runner(self, settings: RunnerSettings) -> "ReferenceRunner":
        refuse_tuned_settings(settings, "reference")
        return ReferenceRunner(self._decoder, settings.limits)

    def _new_packer(self) -> TorchPacker:
        return TorchPacker(self._device, self._dtype)

    def _pack_adapter(self, pairs: Sequence[LowRank | None]) -> list[LowRank | None]:
        device = self._device
        return [pair and LowRank(pair.down.to(device), pair.up.to(device)) for pair in pairs]


class ReferenceRunner(EagerRunner):
    def __init__(self, decoder: Decoder[TorchLinear, Tensor], limits: Limits) -> None:
        super().__init__()
        self._decoder = decoder
        config, like = decoder.config, decoder.final_norm
        page = (config.attention_layers, 2, PAGE_SIZE, config.kv_heads, config.head_dim)
        self._pages = Pool(like, limits.pages, limits.host_pages, page)
        self._slots = Pool(like.float(), limits.states, limits.host_states, config.state_shape)

    def read_pages(self, pages: Sequence[int]) -> PageRows:
        return read_pages(self._pages.device, pages)

    def write_pages(self, pages: Sequence[int], rows: PageRows) -> None:
        write_pages(self._pages.device, pages, rows)

    def close(self) -> None:
        super().close()
        self._pages = self._slots = Pool(torch.empty(0), 0, 0, ())

    def _compute(self, plan: Plan, previous_tokens: list[int]) -> Tensor:
        self._pages.copy(plan.copies)
        self._slots.copy(plan.state_copies)
        ops = ReferenceOps(plan.segments, self._pages.device, previous_tokens, self._slots.device)
        return self._decoder.forward(ops)

    def _head(self, states: Tensor) -> Tensor:
        return project(states, self._decoder.head).float()


@attrs.frozen
class ReferenceOps:
    segments: list[Segment]
    cache: Tensor  # [pages, layers, 2, PAGE_SIZE, kv_heads, head_dim]
    previous_tokens: list[int]
    slots: Tensor = attrs.Factory(lambda: torch.empty(0))  # [states, *state_shape]

    def embed(self, table: TorchLinear) -> Tensor:
        return look_up(table, tokens_of(self.segments, self.previous_tokens))

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        residual = residual if delta is None else residual + delta
        return residual, _norm(residual, weight, eps).to(weight.dtype)

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return _norm(x.float(), weight, eps)

    def linear(self, x: Tensor, matrix: TorchLinear, site: Site) -> Tensor:
        out = project(x, matrix)
        parts = zip(self.segments, self._by_segment(x), self._by_segment(out), strict=True)
        for segment, inputs, outputs in parts:
            if lora := segment.lora:
                for index, (first, end) in enumerate(pairwise(site.edges), site.first):
                    if pair := lora.weights[index]:
                        added = inputs.float() @ pair.down.T @ pair.up.T
                        outputs[:, first:end] += added * lora.scale
        return out

    def gated_linear(
        self, x: Tensor, matrix: TorchLinear, site: Site, activation: Activation
    ) -> Tensor:
        gate, up = self.linear(x, matrix, site).float().chunk(2, dim=-1)
        if activation == "gelu":
            return (functional.gelu(gate, approximate="tanh") * up).to(x.dtype)
        return (functional.silu(gate) * up).to(x.dtype)

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        return (x * logits.float().sigmoid()).to(x.dtype)

    def recur(self, x: Tensor, rule: DeltaRule[Tensor]) -> Tensor:
        slots = self.slots[:, rule.layer]
        parts = zip(self.segments, self._by_segment(x.float()), strict=True)
        return torch.cat([reference_states.recur(*each, rule, slots) for each in parts]).to(x.dtype)

    def attend(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        heads = qkv.float().view(len(qkv), -1, attention.head_dim)
        parts = zip(self.segments, self._by_segment(heads), strict=True)
        mixed = [self._attend_segment(segment, part, attention) for segment, part in parts]
        return torch.cat(mixed).flatten(1).to(qkv.dtype)

    def keep_outputs(self, x: Tensor) -> Tensor:
        parts = zip(self.segments, self._by_segment(x), strict=True)
        return torch.cat([part[-segment.outputs :] for segment, part in parts])

    def _by_segment(self, x: Tensor) -> tuple[Tensor, ...]:
        """Of a tick's rows, or of its outputs."""
        sizes = [len(segment.tokens) for segment in self.segments]
        if sum(sizes) != len(x):
            sizes = [segment.outputs for segment in self.segments]
        return x.split_with_sizes(sizes)

    def _attend_segment(self, segment: Segment, qkv: Tensor, layer: Attention[Tensor]) -> Tensor:
        query, key, value = qkv.split_with_sizes([layer.heads, layer.kv_heads, layer.kv_heads], 1)
        if layer.query_norm is not None and layer.key_norm is not None:
            query = _norm(query, layer.query_norm, layer.eps)
            key = _norm(key, layer.key_norm, layer.eps)
        end = segment.start + len(qkv)
        window = segment.sequence.job.window or SinkWindow(0, end)
        positions = torch.arange(segment.start, end)

        pages, offsets = slots_of(segment)
        slots = torch.arange(len(pages))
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
