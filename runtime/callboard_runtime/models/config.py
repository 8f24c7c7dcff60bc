"""A decoder's sizes and arithmetic, as read from its config.json."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import attrs

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config_keys import read_count, read_positive
from callboard_runtime.models.families import own_fields, with_defaults

Activation: TypeAlias = Literal["silu", "gelu"]
"""GELU is its tanh approximation."""

_WIDEST_ATTENTION = 2**17


@attrs.frozen
class DeltaNetConfig:
    """The sizes of the gated delta-net layers, which keep a state in place of keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """How many tokens the convolution spans."""

    @property
    def channels(self) -> int:
        """Those that the convolution runs over: queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def head_values(self) -> int:
        """A value head's state: its channels of the last few tokens, and its matrix."""
        return self.taps * (2 * self.key_dim + self.value_dim) + self.key_dim * self.value_dim


@attrs.frozen
class DecoderConfig:
    family: str
    vocab_size: int
    context_length: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    frequencies: tuple[float, ...]
    sliding_windows: tuple[int | None, ...]
    """One for each layer."""
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    activation: Activation = "silu"
    sliding_frequencies: tuple[float, ...] | None = None
    """Those of the layers with a sliding window, where they have their own."""
    norm_offset: float = 0.0
    """Added to the stored weights of norms."""
    post_norms: bool = False
    """Whether each block's output is normed too, before it joins the residual."""
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    """On top of the usual `head_dim ** -0.5`."""
    gated_attention: bool = False
    delta_net: DeltaNetConfig | None = None

    @property
    def layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def attention_layers(self) -> int:
        return self.layers - (len(self.delta_net.layers) if self.delta_net else 0)

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.attention_layers * self.kv_heads * self.head_dim

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The float32s of one sequence's recurrent state, by layer and head."""
        net = self.delta_net
        return (len(net.layers), net.value_heads, net.head_values) if net else (0, 0, 0)

    @property
    def recurrent_bytes(self) -> int:
        return 4 * math.prod(self.state_shape)


def parse_config(written: Mapping[str, Any]) -> DecoderConfig:
    config = with_defaults(written)
    family = config["model_type"]
    hidden_size = read_count(config, "hidden_size")
    heads = read_count(config, "num_attention_heads")
    kv_heads = read_count(config, "num_key_value_heads", heads)
    head_dim = read_count(config, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ModelError("config.json: num_key_value_heads does not divide num_attention_heads")
    if head_dim % 2:
        raise ModelError(f"config.json: head_dim must be even, not {head_dim}")
    if heads * head_dim > _WIDEST_ATTENTION:
        raise ModelError(
            f"config.json: num_attention_heads * head_dim exceeds the limit of {_WIDEST_ATTENTION}"
        )
    attention_bias = family not in ("mistral", "qwen2") and bool(config.get("attention_bias"))
    own = own_fields(config, head_dim)
    if sizes := own.pop("delta_net", None):
        own["delta_net"] = DeltaNetConfig(**sizes)
    return DecoderConfig(
        family=family,
        vocab_size=read_count(config, "vocab_size"),
        context_length=read_count(config, "max_position_embeddings"),
        hidden_size=hidden_size,
        intermediate_size=read_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=read_positive(config, "rms_norm_eps"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family not in ("llama", "mistral", "qwen2"),
        tied_head=bool(config["tie_word_embeddings"]),
        **own,
    )
