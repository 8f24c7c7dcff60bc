"""Records a model's forward pass as operations on fixed buffers."""

import weakref
from collections import defaultdict

import attrs
import numpy as np

from callboard_runtime.backends.cpu.kernels import attention as attention_kernel
from callboard_runtime.backends.cpu.kernels import products
from callboard_runtime.backends.cpu.kernels.records import NO_LIMIT, OP, Kind
from callboard_runtime.backends.cpu.kernels.tiles import PANEL
from callboard_runtime.backends.cpu.kernels.vectors import LANES
from callboard_runtime.backends.cpu.memory import Arena, Array, address, round_up
from callboard_runtime.backends.cpu.weights import Panels, Precision
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.decoder import Decoder
from callboard_runtime.models.ops import Attention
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
        return cls(value_width, head_bytes, layer_bytes, config.layers * layer_bytes)


@attrs.frozen(eq=False)
class Rows:
    """An activation. Its buffer goes back to the recorder when the model lets go of it."""

    buffer: Array  # [rows, stride]
    width: int
    on_outputs: bool

    def fields(self, role: str) -> dict[str, int]:
        return {role: address(self.buffer), f"{role}_stride": self.buffer.shape[1]}


class Tape:
    """The ops of a tick, and all the memory that they name."""

    def __init__(
        self, decoder: Decoder[Panels, Array], precision: Precision, max_rows: int, pages: int
    ) -> None:
        config = decoder.config
        self._precision, self._max_rows = precision, max_rows
        self._arena = Arena()
        self._memory: list[object] = [decoder]
        self._spare: defaultdict[tuple[int, np.dtype[np.generic]], list[Array]] = defaultdict(list)
        self._angles: dict[tuple[float, ...], int] = {}
        self._queries: Array | None = None
        self._recorded: list[dict[str, float]] = []

        self._layout = CacheLayout.of(config, precision)
        self._page_stride = self._layout.page_bytes + _SKEW_BYTES
        self._cache = Arena(mapping_bytes=0).zeros(pages * self._page_stride, np.uint8)
        self._record(Kind.COPY_PAGES, cache=address(self._cache), page_stride=self._page_stride)
        states = decoder.forward(self)

        forward_length = len(self._recorded)
        self.logits = self._allocate(
            min(max_rows, LOGITS_SLICE), decoder.head.width + LANES, _FLOAT
        )
        logits = Rows(self.logits, config.vocab_size, on_outputs=True)
        self._product(Kind.LINEAR, states, decoder.head, logits)
        self._record(Kind.SAMPLE, on_outputs=True, width=logits.width, **logits.fields("source"))
        ops = self._assemble()
        self.forward, self.head_and_sampler = ops[:forward_length], ops[forward_length:]
        self.scratch_floats = max(
            self.logits.shape[1],
            products.scratch_floats(max_rows),
            attention_kernel.scratch_floats(
                config.heads // config.kv_heads, self._layout.value_width
            ),
        )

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

    def linear(self, x: Rows, matrix: Panels) -> Rows:
        return self._product(
            Kind.LINEAR, x, matrix, self._rows(matrix.outputs, _FLOAT, x.on_outputs)
        )

    def gated_linear(self, x: Rows, matrix: Panels) -> Rows:
        out = self._rows(matrix.outputs, self._precision.operand, x.on_outputs)
        return self._product(Kind.GATED_LINEAR, x, matrix, out)

    def attend(self, qkv: Rows, attention: Attention[Array]) -> Rows:
        operand, layout = self._precision.operand, self._layout
        query_stride = round_up(attention.head_dim, LANES)
        if self._queries is None:
            self._queries = self._allocate(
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
        self._record(Kind.ATTEND, **fields, **out.fields("target"))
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

    def _record(self, kind: Kind, **fields: float) -> None:
        self._recorded.append({"kind": kind, **fields})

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
            table, head_dim = np.array(frequencies), 2 * len(frequencies)
            self._memory.append(table)
            angles = address(self._allocate(self._max_rows, 2 * head_dim, _FLOAT))
            self._record(Kind.ANGLES, weight=address(table), head_dim=head_dim, angles=angles)
            self._angles[frequencies] = angles
        return self._angles[frequencies]

    def _rows(self, width: int, like: np.generic, on_outputs: bool) -> Rows:
        # The extra line keeps rows of a power-of-two width out of each other's cache sets.
        stride = round_up(width, PANEL) + 2 * LANES
        spare = self._spare[width, like.dtype]
        buffer = spare.pop() if spare else self._allocate(self._max_rows, stride, like)
        rows = Rows(buffer, width, on_outputs)
        weakref.finalize(rows, spare.append, buffer)
        return rows

    def _allocate(self, rows: int, stride: int, like: np.generic) -> Array:
        buffer = self._arena.zeros(rows * stride, like.dtype).reshape(rows, stride)
        self._memory.append(buffer)
        return buffer

    def _assemble(self) -> Array:
        assert OP.names
        ops = np.array([tuple(op.get(name, 0) for name in OP.names) for op in self._recorded], OP)
        matrices = np.flatnonzero(np.isin(ops["kind"], (Kind.LINEAR, Kind.GATED_LINEAR)))
        following = np.searchsorted(matrices, np.arange(len(ops)), side="right") % len(matrices)
        ops["next_product"] = address(ops) + matrices[following] * OP.itemsize
        return ops
