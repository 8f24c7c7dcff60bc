"""Records a model's forward pass as operations on fixed buffers."""

from functools import cached_property

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels import adapters, delta_rule, gates, products
from callboard_runtime.backends.cpu.kernels import attention as attention_kernel
from callboard_runtime.backends.cpu.kernels.products import HALF_PANEL
from callboard_runtime.backends.cpu.kernels.records import COLUMNS, NO_LIMIT, Kind
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up
from callboard_runtime.backends.cpu.recorder import Recorder, Rows
from callboard_runtime.backends.cpu.weights import Panels, Precision
from callboard_runtime.models.adapters import MAX_RANK
from callboard_runtime.models.config import Activation, DecoderConfig
from callboard_runtime.models.decoder import Decoder
from callboard_runtime.models.ops import Attention, DeltaRule
from callboard_runtime.models.stock import Site
from callboard_runtime.scheduling.plan import PAGE_SIZE

LOGITS_SLICE = 64
_FLOAT = np.float32(0)
_SKEW_BYTES = 33 * 64
"""Added to a page, so that one layer's keys in many pages do not compete for a few cache sets."""


@attrs.frozen
class CacheLayout:
    value_width: int
    head_bytes: int
    layer_bytes: int
    page_bytes: int

    @classmethod
    def of(cls, config: DecoderConfig, precision: Precision) -> "CacheLayout":
        value_width = round_up(config.head_dim, PANEL)
        head_bytes = PAGE_SIZE * (config.head_dim + value_width) * precision.stored.itemsize
        layer_bytes = config.kv_heads * head_bytes
        return cls(value_width, head_bytes, layer_bytes, config.attention_layers * layer_bytes)


class Tape:
    """The ops of a tick, and all the memory that they name."""

    def __init__(
        self,
        decoder: Decoder[Panels, Array],
        precision: Precision,
        max_rows: int,
        pages: int,
        slots: int = 0,
    ) -> None:
        config = decoder.config
        self._precision, self._max_rows = precision, max_rows
        self._decoder = decoder
        self._recorder = recorder = Recorder(max_rows, precision.operand)
        self._record, self._rows = recorder.record, recorder.rows
        self._angles: dict[tuple[float, ...], int] = {}
        self._queries: Array | None = None

        self._layout = CacheLayout.of(config, precision)
        self._page_stride = self._layout.page_bytes + _SKEW_BYTES
        self._cache = Arena(mapping_bytes=0).zeros(pages * self._page_stride, np.uint8)
        self.pages = self._cache.reshape(pages, self._page_stride)[:, : self._layout.page_bytes]
        for kind in (Kind.COMMIT_PAGES, Kind.COPY_PAGES):
            self._record(
                kind,
                cache=address(self._cache),
                width=len(self._cache),
                page_stride=self._page_stride,
            )
        if net := config.delta_net:
            self._slot_stride = len(net.layers) * net.value_heads * 4 * delta_rule.head_floats(net)
            self._slots = recorder.keep(Arena(0).zeros(slots * self._slot_stride, np.uint8))
            self._record(Kind.COPY_STATES, cache=self._slots, page_stride=self._slot_stride)
        states = decoder.forward(self)

        forward_length, self.most_ops = len(recorder.plain), len(recorder.adapted)
        self.logits = self._recorder.allocate(
            min(max_rows, LOGITS_SLICE), decoder.head.width + LANES, _FLOAT
        )
        logits = Rows(self.logits, config.vocab_size, on_outputs=True)
        self._product(Kind.LINEAR, states, decoder.head, logits)
        self._record(Kind.SAMPLE, on_outputs=True, width=logits.width, **logits.fields("source"))
        ops = recorder.assemble(recorder.plain)
        self.forward, self.head_and_sampler = ops[:forward_length], ops[forward_length:]
        self.scratch_floats = max(
            self.logits.shape[1],
            products.scratch_floats(max_rows),
            adapters.scratch_floats(MAX_RANK),
            delta_rule.scratch_floats(net) if net else 0,
            attention_kernel.scratch_floats(
                config.heads // config.kv_heads, self._layout.value_width
            ),
        )

    @cached_property
    def adapted_forward(self) -> Array:
        """In place of `forward`, for a tick in which some rows have adapters."""
        return self._recorder.assemble(self._recorder.adapted)[: self.most_ops]

    # The operations

    def embed(self, table: Panels) -> Rows:
        out = self._rows(table.inputs, _FLOAT, on_outputs=False)
        self._record(Kind.EMBED, **table.fields(), **out.fields("target"))
        return out

    def add_norm(
        self, residual: Rows, delta: Rows | None, weight: Array, eps: float
    ) -> tuple[Rows, Rows]:
        width = residual.width
        out = self._rows(width, self._precision.operand, residual.on_outputs)
        self._record(
            Kind.ADD_NORM,
            on_outputs=residual.on_outputs,
            residual=address(residual.buffer),
            source=address(delta.buffer) if delta else 0,
            source_stride=residual.buffer.shape[1],
            weight=address(weight),
            width=width,
            eps=eps,
            **out.fields("target"),
        )
        return residual, out

    def norm(self, x: Rows, weight: Array, eps: float) -> Rows:
        return self._each_row(gates.norm, x, x, weight=address(weight), eps=eps)

    def linear(self, x: Rows, matrix: Panels, site: Site) -> Rows:
        out = self._rows(matrix.outputs, _FLOAT, x.on_outputs)
        return self._adapted_product(x, matrix, site, out, site.edges, pitch=HALF_PANEL)

    def gated_linear(self, x: Rows, matrix: Panels, site: Site, activation: Activation) -> Rows:
        recorder, is_gelu = self._recorder, activation == "gelu"
        out = self._rows(matrix.outputs, self._precision.operand, x.on_outputs)
        unfused = [recorder.adapted]
        if is_gelu:
            unfused.append(recorder.plain)
        else:
            with recorder.only(recorder.plain):
                self._product(Kind.GATED_LINEAR, x, matrix, out)
        with recorder.only(*unfused):
            sums = self._rows(matrix.width, _FLOAT, x.on_outputs)
            self._adapted_product(x, matrix, site, sums, [0, HALF_PANEL], pitch=PANEL)
            return self._each_row(gates.activate, sums, out, is_gelu=is_gelu)

    def gate(self, x: Rows, logits: Rows) -> Rows:
        return self._each_row(gates.gate, logits, x)

    def recur(self, x: Rows, rule: DeltaRule[Array]) -> Rows:
        net, head_bytes = rule.sizes, 4 * delta_rule.head_floats(rule.sizes)
        out = self._rows(net.value_heads * net.value_dim, self._precision.operand, on_outputs=False)
        self._record(
            Kind.RECUR,
            function=delta_rule.recur,
            heads=net.value_heads,
            kv_heads=net.key_heads,
            head_dim=net.key_dim,
            value_width=net.value_dim,
            taps=net.taps,
            weight=address(rule.convolution),
            rates=address(rule.rates),
            bias=address(rule.step_biases),
            key_norm=address(rule.norm),
            eps=rule.eps,
            cache=self._slots + rule.layer * net.value_heads * head_bytes,
            page_stride=self._slot_stride,
            head_stride=head_bytes,
            **x.fields("source"),
            **out.fields("target"),
        )
        return out

    def attend(self, qkv: Rows, attention: Attention[Array]) -> Rows:
        operand, layout = self._precision.operand, self._layout
        query_stride = round_up(attention.head_dim, LANES)
        if self._queries is None:
            self._queries = self._recorder.allocate(
                2, self._max_rows * attention.heads * query_stride, operand
            )
        out = self._rows(attention.heads * attention.head_dim, operand, on_outputs=False)
        fields = {
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "value_width": layout.value_width,
            "sliding_window": attention.sliding_window or NO_LIMIT,
            "weight": address(attention.query_norm),
            "key_norm": address(attention.key_norm),
            "eps": attention.eps,
            "angles": self._angles_for(attention.frequencies),
            "queries": address(self._queries[0]),
            "sink_queries": address(self._queries[1]),
            "query_stride": query_stride,
            "cache": address(self._cache) + attention.layer * layout.layer_bytes,
            "page_stride": self._page_stride,
            "head_stride": layout.head_bytes,
        }
        self._record(Kind.STORE_KEYS, **fields, **qkv.fields("source"))
        self._record(
            Kind.ATTEND, on_outputs=attention.only_outputs, **fields, **out.fields("target")
        )
        return out

    def keep_outputs(self, x: Rows) -> Rows:
        out = self._rows(x.width, x.buffer.dtype.type(0), on_outputs=True)
        self._record(
            Kind.KEEP_OUTPUTS,
            on_outputs=True,
            source=address(x.buffer),
            target=address(out.buffer),
            width=x.buffer.strides[0],
        )
        return out

    # Recording

    def _each_row(self, function: object, x: Rows, out: Rows, **fields: float) -> Rows:
        fields |= x.fields("source") | out.fields("target") | {"width": out.width}
        self._record(Kind.EACH_ROW, function=function, on_outputs=x.on_outputs, **fields)
        return out

    def _adapted_product(
        self, x: Rows, matrix: Panels, site: Site, out: Rows, starts: list[int], pitch: int
    ) -> Rows:
        self._product(Kind.LINEAR, x, matrix, out)
        columns = [
            (start, part.width, pitch) for start, part in zip(starts, site.parts, strict=False)
        ]
        with self._recorder.only(self._recorder.adapted):
            self._record(
                Kind.ADAPT,
                function=adapters.adapt,
                on_outputs=x.on_outputs,
                first_part=site.first,
                parts=len(site.parts),
                weight=self._recorder.keep(np.array(columns, COLUMNS)),
                depth=x.width,
                **x.fields("source"),
                **out.fields("target"),
            )
        return out

    def _product(self, kind: Kind, x: Rows, matrix: Panels, out: Rows) -> Rows:
        if matrix.layout is not None:
            x = self._quantized(x, matrix)
        self._record(
            kind,
            on_outputs=x.on_outputs,
            **matrix.fields(),
            **x.fields("source"),
            **out.fields("target"),
        )
        return out

    def _quantized(self, x: Rows, matrix: Panels) -> Rows:
        """The rows as int8, in the matrix's groups."""
        out = self._rows(matrix.quantized_words, np.int32(0), x.on_outputs)
        fields = matrix.fields() | x.fields("source") | out.fields("target") | {"width": x.width}
        self._record(Kind.QUANTIZE, on_outputs=x.on_outputs, **fields)
        return out

    def _angles_for(self, frequencies: tuple[float, ...]) -> int:
        """The address of each row's cosines and sines, which are computed once a tick."""
        if frequencies not in self._angles:
            table, head_dim = self._recorder.keep(np.array(frequencies)), 2 * len(frequencies)
            angles = address(self._recorder.allocate(self._max_rows, 2 * head_dim, _FLOAT))
            self._record(Kind.ANGLES, weight=table, head_dim=head_dim, angles=angles)
            self._angles[frequencies] = angles
        return self._angles[frequencies]
