"""Records a model's forward pass as operations on fixed buffers."""

from functools import cached_property

import attrs
import numpy as np

from callboard_runtime.backends.cpu import matmuls
from callboard_runtime.backends.cpu.kernels import (
    adapters,
    attention,
    delta_rule,
    kv_cache,
    rows,
    sampler,
)
from callboard_runtime.backends.cpu.kernels.float_tiles import PANEL
from callboard_runtime.backends.cpu.kernels.matmul import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.pages import (
    COMMITS_AT_ONCE,
    Pool,
    commit_pages,
    copy_pages,
)
from callboard_runtime.backends.cpu.kernels.records import NO_LIMIT, Precision
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.kernels.work_queue import MAX_ITEMS_PER_THREAD, Per, Split
from callboard_runtime.backends.cpu.memory import Arena, Array, address, in_memory, round_up
from callboard_runtime.backends.cpu.recorder import Activations, Recorder
from callboard_runtime.backends.cpu.weights import PackedMatrix
from callboard_runtime.models.adapters import MAX_RANK
from callboard_runtime.models.config import Activation, DecoderConfig
from callboard_runtime.models.decoder import Decoder
from callboard_runtime.models.ops import Attention, DeltaRule
from callboard_runtime.models.stock import Site
from callboard_runtime.scheduling.plan import PAGE_SIZE

LOGITS_SLICE = 64
_SKEW_BYTES = 33 * 64
"""Added to a page, so that one layer's keys in many pages do not compete for a few cache sets."""


@attrs.frozen
class CacheLayout:
    value_width: int
    key_bytes: int
    head_bytes: int
    layer_bytes: int
    page_bytes: int

    @classmethod
    def of(cls, config: DecoderConfig, precision: Precision) -> "CacheLayout":
        value_width, slots_bytes = (
            round_up(config.head_dim, PANEL),
            PAGE_SIZE * precision.stored.itemsize,
        )
        key_bytes = config.head_dim * slots_bytes
        head_bytes = key_bytes + value_width * slots_bytes
        layer_bytes = config.kv_heads * head_bytes
        return cls(
            value_width, key_bytes, head_bytes, layer_bytes, config.attention_layers * layer_bytes
        )


class Tape:
    """The ops of a tick, and all the memory that they name."""

    def __init__(
        self,
        decoder: Decoder[PackedMatrix, Array],
        precision: Precision,
        max_rows: int,
        pages: int,
        slots: int = 0,
    ) -> None:
        config = decoder.config
        self._precision, self._decoder = precision, decoder
        self._recorder = recorder = Recorder(max_rows)
        self._record, self._activations = recorder.record, recorder.activations
        self._angles: dict[tuple[float, ...], int] = {}
        self._queries: Array | None = None

        self._layout = CacheLayout.of(config, precision)
        page_stride = self._layout.page_bytes + _SKEW_BYTES
        cache = Arena(mapping_bytes=0).zeros(pages * page_stride, np.uint8)
        self.pages = cache.reshape(pages, page_stride)[:, : self._layout.page_bytes]
        self._cache = Pool(recorder.keep(cache), pages, page_stride)
        self._record(commit_pages, self._cache, None, Split(Per.TICK, COMMITS_AT_ONCE))
        self._record(copy_pages, self._cache, None, Split(Per.TICK_WITH_PAGE_COPIES, page_stride))
        if net := config.delta_net:
            slot_bytes = len(net.layers) * net.value_heads * 4 * delta_rule.head_floats(net)
            states = recorder.keep(Arena(0).zeros(slots * slot_bytes, np.uint8))
            self._states = Pool(states, slots, slot_bytes, holds_states=True)
            self._record(
                copy_pages, self._states, None, Split(Per.TICK_WITH_STATE_COPIES, slot_bytes)
            )
        final_states = decoder.forward(self)

        forward_length, self.most_ops = len(recorder.plain), len(recorder.adapted)
        self.logits = recorder.allocate(
            min(max_rows, LOGITS_SLICE), decoder.head.width + LANES, np.float32
        )
        logits = Activations(self.logits, config.vocab_size, on_outputs=True)
        matmuls.record_matmul(recorder, precision, final_states, decoder.head, logits)
        sample, uneven = sampler.Sample(logits.rows, logits.width), _uneven(Per.ROW, 1)
        self._record(sampler.sample, sample, None, uneven, on_outputs=True)
        ops = recorder.assemble(recorder.plain)
        self.forward, self.head_and_sampler = ops[:forward_length], ops[forward_length:]
        self.scratch_floats = max(
            self.logits.shape[1],
            matmuls.scratch_floats(max_rows),
            adapters.scratch_floats(MAX_RANK),
            delta_rule.scratch_floats(net) if net else 0,
            attention.scratch_floats(config.heads // config.kv_heads, self._layout.value_width),
        )

    @cached_property
    def adapted_forward(self) -> Array:
        """In place of `forward`, for a tick in which some rows have adapters."""
        return self._recorder.assemble(self._recorder.adapted)[: self.most_ops]

    # The operations

    def embed(self, table: PackedMatrix) -> Activations:
        return matmuls.record_embed(self._recorder, self._precision, table)

    def add_norm(
        self, residual: Activations, delta: Activations | None, weight: Array, eps: float
    ) -> tuple[Activations, Activations]:
        out = self._activations(residual.width, self._precision.operand, residual.on_outputs)
        norm = rows.Norm(address(weight), residual.width, eps)
        op = rows.AddNorm(residual.rows, delta.rows.address if delta else 0, norm, out.rows)
        self._record(rows.add_norm, op, self._precision, on_outputs=out.on_outputs)
        return residual, out

    def norm(self, x: Activations, weight: Array, eps: float) -> Activations:
        op = rows.NormInPlace(x.rows, rows.Norm(address(weight), x.width, eps))
        self._record(rows.norm_in_place, op, None, on_outputs=x.on_outputs)
        return x

    def linear(self, x: Activations, matrix: PackedMatrix, site: Site) -> Activations:
        out = self._activations(matrix.outputs, np.float32, x.on_outputs)
        self._adapted_matmul(x, matrix, site, out, site.edges, pitch=HALF_PANEL)
        return out

    def gated_linear(
        self, x: Activations, matrix: PackedMatrix, site: Site, activation: Activation
    ) -> Activations:
        recorder, precision, is_gelu = self._recorder, self._precision, activation == "gelu"
        out = self._activations(matrix.outputs, precision.operand, x.on_outputs)
        unfused = [recorder.adapted]
        if is_gelu:
            unfused.append(recorder.plain)
        else:
            with recorder.only(recorder.plain):
                matmuls.record_matmul(recorder, precision, x, matrix, out, gated=True)
        with recorder.only(*unfused):
            sums = self._activations(matrix.width, np.float32, x.on_outputs)
            self._adapted_matmul(x, matrix, site, sums, [0, HALF_PANEL], pitch=PANEL)
            op = rows.Activate(sums.rows, out.rows, out.width, is_gelu)
            self._record(rows.activate, op, precision, on_outputs=x.on_outputs)
        return out

    def gate(self, x: Activations, logits: Activations) -> Activations:
        op = rows.Gate(x.rows, logits.rows, x.width)
        self._record(rows.gate, op, self._precision, on_outputs=x.on_outputs)
        return x

    def recur(self, x: Activations, rule: DeltaRule[Array]) -> Activations:
        net, head_bytes = rule.sizes, 4 * delta_rule.head_floats(rule.sizes)
        out = self._activations(net.value_heads * net.value_dim, self._precision.operand, False)
        op = delta_rule.Recur(
            source=x.rows,
            target=out.rows,
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_dim=net.key_dim,
            value_dim=net.value_dim,
            taps=net.taps,
            convolution=address(rule.convolution),
            rates=address(rule.rates),
            step_biases=address(rule.step_biases),
            norm=rows.Norm(address(rule.norm), net.value_dim, rule.eps),
            states=self._states.address + rule.layer * net.value_heads * head_bytes,
            slot_bytes=self._states.stride,
            head_bytes=head_bytes,
        )
        self._record(delta_rule.recur, op, self._precision, _uneven(Per.RUN, net.value_heads))
        return out

    def attend(self, qkv: Activations, layer: Attention[Array]) -> Activations:
        precision, heads = self._precision, self._heads_of(layer)
        out = self._activations(layer.heads * layer.head_dim, precision.operand, on_outputs=False)
        norms = (
            rows.Norm(address(weight), layer.head_dim, layer.eps)
            for weight in (layer.query_norm, layer.key_norm)
        )
        store = kv_cache.StoreKeys(qkv.rows, heads, self._angles_for(layer.frequencies), *norms)
        self._record(kv_cache.store_keys, store, precision, Split(Per.QUERY_BLOCK, layer.kv_heads))
        op = attention.Attend(heads, layer.sliding_window or NO_LIMIT, layer.only_outputs, out.rows)
        self._record(attention.attend, op, precision, _uneven(Per.QUERY_BLOCK, layer.kv_heads))
        return out

    def keep_outputs(self, x: Activations) -> Activations:
        out = self._activations(x.width, x.buffer.dtype, on_outputs=True)
        op = rows.KeepOutputs(x.rows.address, out.rows.address, x.buffer.strides[0])
        self._record(rows.keep_outputs, op, None, on_outputs=True)
        return out

    # Recording

    def _adapted_matmul(
        self,
        x: Activations,
        matrix: PackedMatrix,
        site: Site,
        out: Activations,
        starts: list[int],
        pitch: int,
    ) -> None:
        recorder, parts = self._recorder, len(site.parts)
        matmuls.record_matmul(recorder, self._precision, x, matrix, out)
        pairs = zip(starts, site.parts, strict=False)
        columns = in_memory([adapters.Columns(start, part.width, pitch) for start, part in pairs])
        op = adapters.Adapt(
            x.rows, out.rows, x.width, site.first, parts, recorder.keep(columns), x.on_outputs
        )
        with recorder.only(recorder.adapted):
            split = Split(Per.ADAPTER_GROUP, parts)
            self._record(adapters.adapt, op, self._precision, split, x.on_outputs)

    def _heads_of(self, layer: Attention[Array]) -> kv_cache.Heads:
        layout, query_stride = self._layout, round_up(layer.head_dim, LANES)
        if self._queries is None:
            size = self._recorder.max_rows * layer.heads * query_stride
            self._queries = self._recorder.allocate(2, size, self._precision.operand)
        return kv_cache.Heads(
            kv_heads=layer.kv_heads,
            group=layer.heads // layer.kv_heads,
            head_dim=layer.head_dim,
            value_width=layout.value_width,
            cache=self._cache.address + layer.layer * layout.layer_bytes,
            page_bytes=self._cache.stride,
            head_bytes=layout.head_bytes,
            key_bytes=layout.key_bytes,
            queries=address(self._queries[0]),
            sink_queries=address(self._queries[1]),
            query_stride=query_stride,
        )

    def _angles_for(self, frequencies: tuple[float, ...]) -> int:
        """The address of each row's cosines and sines, which are computed once a tick."""
        if frequencies not in self._angles:
            recorder, head_dim = self._recorder, 2 * len(frequencies)
            angles = address(recorder.allocate(recorder.max_rows, 2 * head_dim, np.float32))
            op = kv_cache.Angles(recorder.keep(np.array(frequencies)), head_dim, angles)
            self._record(kv_cache.compute_angles, op, None, Split(Per.QUERY_BLOCK))
            self._angles[frequencies] = angles
        return self._angles[frequencies]


def _uneven(per: Per, units: int) -> Split:
    return Split(per, units, items_per_thread=MAX_ITEMS_PER_THREAD)
