"""Reads a checkpoint's config.json, and refuses what would be computed wrongly."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import attrs

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config_keys import (
    read_count,
    read_object,
    read_positive,
    refuse_unsupported,
)
from callboard_runtime.models.rotary import read_frequencies

Activation: TypeAlias = Literal["silu", "gelu"]
"""GELU is its tanh approximation."""

_COMMON_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "gemma3_text": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
    },
    "qwen3_5_text": {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
}
"""What transformers assumes for a key that a config of each family leaves out."""

_WRAPPERS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
"""Multimodal families, and the family of the text model that each holds."""
FAMILIES = frozenset({*_DEFAULTS, *_WRAPPERS})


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


def text_config(written: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's own config, which a multimodal checkpoint nests in its."""
    family = _WRAPPERS.get(str(written.get("model_type")))
    if family is None:
        return written
    nested = read_object(written, "text_config")
    inherited = ("architectures", "quantization_config", "tie_word_embeddings")
    return (
        nested
        | {key: written[key] for key in inherited if written.get(key)}
        | {"model_type": family}
    )


def parse_config(written: Mapping[str, Any]) -> DecoderConfig:
    written = text_config(written)
    family = written.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise ModelError(
            f"config.json: model_type {family!r} is not supported; {', '.join(_DEFAULTS)} are"
        )
    stem = family.removesuffix("_text")
    classes = [f"{stem}forcausallm"] + [f"{stem}forconditionalgeneration"] * (stem in _WRAPPERS)
    for name in written.get("architectures") or ():
        if str(name).lower() not in classes:
            raise ModelError(f"config.json: the architecture {name} is not supported")
    config = {**_COMMON_DEFAULTS, **_DEFAULTS[family], **written}
    refuse_unsupported(config)

    hidden_size, heads = (
        read_count(config, "hidden_size"),
        read_count(config, "num_attention_heads"),
    )
    kv_heads = read_count(config, "num_key_value_heads", heads)
    head_dim = read_count(config, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ModelError("config.json: num_key_value_heads does not divide num_attention_heads")
    if head_dim % 2:
        raise ModelError(f"config.json: head_dim must be even, not {head_dim}")
    attention_bias = family not in ("mistral", "qwen2") and bool(config.get("attention_bias"))
    common = partial(
        DecoderConfig,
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
    )
    if family == "gemma3_text":
        return common(**_gemma3(config, head_dim))
    refuse_unsupported(config, {"hidden_act": ("silu", "swish")})
    if family == "qwen3_5_text":
        return common(**_qwen3_5(config, head_dim))
    return common(
        frequencies=read_frequencies(config, head_dim),
        sliding_windows=_sliding_windows(config, family),
    )


def _gemma3(config: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    refuse_unsupported(config, {"hidden_activation": ("gelu_pytorch_tanh",)})
    sliding = _special_layers(config, "sliding_attention", "sliding_window_pattern")
    window = read_count(config, "sliding_window") if any(sliding) else None
    ropes = read_object(config, "rope_parameters")
    if unknown := ropes.keys() - {"full_attention", "sliding_attention"}:
        raise ModelError(f"config.json: rope_parameters.{min(unknown)} is not supported")
    full = read_object(ropes, "full_attention") | read_object(config, "rope_scaling")
    local = read_object(ropes, "sliding_attention")
    return {
        "frequencies": read_frequencies(
            {"rope_theta": config["rope_theta"], "rope_parameters": full}, head_dim
        ),
        "sliding_frequencies": read_frequencies(
            {"rope_theta": config["rope_local_base_freq"], "rope_parameters": local}, head_dim
        ),
        "sliding_windows": tuple(window if slides else None for slides in sliding),
        "activation": "gelu",
        "norm_offset": 1.0,
        "post_norms": True,
        "embedding_scale": math.sqrt(read_count(config, "hidden_size")),
        "query_scale": math.sqrt(head_dim / read_positive(config, "query_pre_attn_scalar")),
    }


def _qwen3_5(config: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    recurrent = _special_layers(config, "linear_attention", "full_attention_interval")
    if all(recurrent):
        raise ModelError("config.json: layer_types without full_attention is not supported")
    net = DeltaNetConfig(
        layers=tuple(index for index, recurs in enumerate(recurrent) if recurs),
        key_heads=read_count(config, "linear_num_key_heads"),
        value_heads=read_count(config, "linear_num_value_heads"),
        key_dim=read_count(config, "linear_key_head_dim"),
        value_dim=read_count(config, "linear_value_head_dim"),
        taps=read_count(config, "linear_conv_kernel_dim"),
    )
    if net.value_heads % net.key_heads:
        raise ModelError("config.json: linear_num_key_heads does not divide linear_num_value_heads")
    written = read_object(config, "rope_scaling") or read_object(config, "rope_parameters")
    # Text has the same position on each axis of the multimodal rotation, which makes it plain.
    rope = {key: value for key, value in written.items() if not key.startswith("mrope_")}
    rotated = int(head_dim * read_positive({**config, **rope}, "partial_rotary_factor"))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise ModelError(f"config.json: partial_rotary_factor leaves {rotated} dimensions to turn")
    rope.pop("partial_rotary_factor", None)
    turning = read_frequencies(
        {"rope_theta": config["rope_theta"], "rope_parameters": rope}, rotated
    )
    return {
        "frequencies": turning + (0.0,) * ((head_dim - rotated) // 2),
        "sliding_windows": (None,) * len(recurrent),
        "norm_offset": 1.0,
        "gated_attention": True,
        "delta_net": net if net.layers else None,
    }


def _special_layers(config: Mapping[str, Any], kind: str, interval_key: str) -> list[bool]:
    """Whether each layer is of `kind`, where the others have full attention."""
    layers = read_count(config, "num_hidden_layers")
    if (types := config.get("layer_types")) is None:
        return [(index + 1) % read_count(config, interval_key) > 0 for index in range(layers)]
    _check_layer_types(types, layers, (kind, "full_attention"))
    return [name == kind for name in types]


def _check_layer_types(types: Any, layers: int, known: tuple[str, ...]) -> None:
    if not isinstance(types, list) or len(types) != layers or any(t not in known for t in types):
        raise ModelError(f"config.json: layer_types={types!r} is not supported")


def _sliding_windows(config: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    layers = read_count(config, "num_hidden_layers")
    enabled = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    window = read_count(config, "sliding_window") if enabled and config["sliding_window"] else None
    first_sliding = config.get("max_window_layers", 0) if family != "mistral" else 0
    by_type = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if (types := config.get("layer_types")) is None:
        return tuple(window if window and i >= first_sliding else None for i in range(layers))
    _check_layer_types(types, layers, tuple(by_type))
    return tuple(by_type[name] for name in types)
