"""The two ways in which a layer mixes tokens: attention, and a gated delta net."""

from typing import Generic, Self

import attrs
import numpy as np

from callboard_runtime.models.canonical import Floats
from callboard_runtime.models.config import DecoderConfig, DeltaNetConfig
from callboard_runtime.models.ops import Attention, DeltaRule, Ops, Rows
from callboard_runtime.models.stock import Loader, Matrix, Part, Projection, Vector


@attrs.frozen
class SelfAttention(Generic[Matrix, Vector]):
    qkv: Projection[Matrix]
    attention: Attention[Vector]
    gate: Projection[Matrix] | None
    output: Projection[Matrix]

    def mix(self, ops: Ops[Rows, Matrix, Vector], x: Rows) -> Rows:
        mixed = ops.attend(ops.linear(x, *self.qkv), self.attention)  # [rows, heads * head_dim]
        return mixed if self.gate is None else ops.gate(mixed, ops.linear(x, *self.gate))

    @classmethod
    def load(cls, config: DecoderConfig, index: int, loader: Loader[Matrix, Vector]) -> Self:
        at, hidden, size = f"model.layers.{index}.self_attn", config.hidden_size, config.head_dim
        order = _rotary_order(config.frequencies)

        def part(name: str, heads: int, stride: int, taken: list[int]) -> Part:
            whole = Part(f"{at}.{name}", heads * stride, hidden, config.qkv_bias)
            if taken == list(range(stride)):
                return whole
            rows = tuple(head * stride + row for head in range(heads) for row in taken)
            return attrs.evolve(whole, rows=rows)

        def norm(name: str, scale: float) -> Vector | None:
            if not config.qk_norm:
                return None
            return loader.vector(
                f"{at}.{name}.weight",
                size,
                prepare=lambda weight: (weight[order] + config.norm_offset) * scale,
            )

        # A gated head's rows of q_proj are its query's and then its gate's.
        query_stride, gate = size * (1 + config.gated_attention), None
        qkv = loader.projection(
            part("q_proj", config.heads, query_stride, order),
            part("k_proj", config.kv_heads, size, order),
            part("v_proj", config.kv_heads, size, list(range(size))),
        )
        if config.gated_attention:
            gates = part("q_proj", config.heads, query_stride, list(range(size, query_stride)))
            gate = loader.projection(gates)
        window = config.sliding_windows[index]
        recurrent = config.delta_net.layers if config.delta_net else ()
        attention = Attention(
            layer=index - sum(other < index for other in recurrent),
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_dim=size,
            frequencies=(config.sliding_frequencies if window else None) or config.frequencies,
            sliding_window=window,
            query_norm=norm("q_norm", config.query_scale),
            key_norm=norm("k_norm", 1.0),
            eps=config.eps,
            only_outputs=index == config.layers - 1,
        )
        output = Part(f"{at}.o_proj", hidden, config.heads * size, config.output_bias)
        return cls(qkv, attention, gate, loader.projection(output))


def _rotary_order(frequencies: tuple[float, ...]) -> list[int]:
    """A head's dimensions, so that each pair that turns lies half a head apart.

    A checkpoint that turns only a part of each head pairs dimensions within that part. Queries and
    keys are reordered alike, which leaves their products as they were.
    """
    half, turning = len(frequencies), sum(frequency != 0 for frequency in frequencies)
    still = list(range(2 * turning, 2 * half))
    first, second = still[: half - turning], still[half - turning :]
    return [*range(turning), *first, *range(turning, 2 * turning), *second]


def _decay_rates(logs: Floats) -> Floats:
    # In float32, the last bit of NumPy's `exp` depends on the processor.
    return -np.exp(logs.astype(np.float64)).astype(np.float32)


@attrs.frozen
class DeltaNet(Generic[Matrix, Vector]):
    inputs: Projection[Matrix]
    rule: DeltaRule[Vector]
    output: Projection[Matrix]

    def mix(self, ops: Ops[Rows, Matrix, Vector], x: Rows) -> Rows:
        return ops.recur(ops.linear(x, *self.inputs), self.rule)  # [rows, value_heads * value_dim]

    @classmethod
    def load(
        cls, config: DecoderConfig, net: DeltaNetConfig, index: int, loader: Loader[Matrix, Vector]
    ) -> Self:
        at, hidden, heads = f"model.layers.{index}.linear_attn", config.hidden_size, net.value_heads
        widths = {"qkv": net.channels, "z": heads * net.value_dim, "b": heads, "a": heads}
        inputs = [Part(f"{at}.in_proj_{name}", width, hidden) for name, width in widths.items()]
        rule = DeltaRule(
            layer=net.layers.index(index),
            sizes=net,
            convolution=loader.vector(
                f"{at}.conv1d.weight",
                *(net.channels, 1, net.taps),
                prepare=lambda weight: weight[:, 0].T.flatten(),
            ),
            rates=loader.vector(f"{at}.A_log", heads, prepare=_decay_rates),
            step_biases=loader.vector(f"{at}.dt_bias", heads),
            norm=loader.vector(f"{at}.norm.weight", net.value_dim),
            eps=config.eps,
        )
        output = Part(f"{at}.out_proj", hidden, widths["z"])
        return cls(loader.projection(*inputs), rule, loader.projection(output))
