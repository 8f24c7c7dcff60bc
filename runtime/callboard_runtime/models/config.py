"""Reads a checkpoint's config.json, and refuses what would be computed wrongly."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from callboard_runtime.errors import ModelError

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
}
"""What transformers assumes for a key that a config of each family leaves out."""

_WRAPPERS = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
"""Multimodal families, and the family of the text model that each holds."""
FAMILIES = frozenset(_DEFAULTS) | {name for name, text in _WRAPPERS.items() if text in _DEFAULTS}

_ONLY_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "attention_chunk_size": (),
    "clip_qkv": (),
    "per_layer_config": ({},),
}
"""Keys that change the arithmetic, with the values, besides null, that leave it as ours."""

_MOST = {"num_hidden_layers": 4096, "head_dim": 4096, "num_attention_heads": 4096}
"""Tables of these sizes are built before any tensor can show them to be wrong."""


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

    @property
    def layers(self) -> int:
        return len(self.sliding_windows)

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


def text_config(written: Mapping[str, Any]) -> Mapping[str, Any]:
    """The text model's own config, which a multimodal checkpoint nests in its."""
    family = _WRAPPERS.get(str(written.get("model_type")))
    if family is None:
        return written
    if not isinstance(nested := written.get("text_config") or {}, dict):
        raise ModelError(f"config.json: text_config must be an object, not {nested!r}")
    inherited = ("architectures", "quantization_config", "tie_word_embeddings")
    return (
        nested
        | {key: written[key] for key in inherited if written.get(key)}
        | {"model_type": family}
    )


def parse_config(written: Mapping[str, Any]) -> DecoderConfig:
    family = written.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise ModelError(
            f"config.json: model_type {family!r} is not supported; {', '.join(_DEFAULTS)} are"
        )
    for name in written.get("architectures") or ():
        if str(name).lower() != f"{family}forcausallm":
            raise ModelError(f"config.json: the architecture {name} is not supported")
    config = {**_COMMON_DEFAULTS, **_DEFAULTS[family], **written}
    _refuse_unsupported(config)

    hidden_size, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    head_dim = _count(config, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise ModelError("config.json: num_key_value_heads does not divide num_attention_heads")
    if head_dim % 2:
        raise ModelError(f"config.json: head_dim must be even, not {head_dim}")
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return DecoderConfig(
        family=family,
        vocab_size=_count(config, "vocab_size"),
        context_length=_count(config, "max_position_embeddings"),
        hidden_size=hidden_size,
        intermediate_size=_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=_positive(config, "rms_norm_eps"),
        frequencies=_frequencies(config, head_dim),
        sliding_windows=_sliding_windows(config, family),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
        tied_head=bool(config["tie_word_embeddings"]),
    )


def _refuse_unsupported(config: Mapping[str, Any]) -> None:
    for key, supported in _ONLY_SUPPORTED.items():
        if config.get(key) not in (None, *supported):
            raise ModelError(f"config.json: {key}={config[key]!r} is not supported")


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise ModelError(f"config.json: {key} must be a positive integer, not {value!r}")
    if value > _MOST.get(key, value):
        raise ModelError(f"config.json: {key}={value} is more than the limit of {_MOST[key]}")
    return value


def _positive(config: Mapping[str, Any], key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ModelError(f"config.json: {key} must be a positive number, not {value!r}")
    return float(value)


def _sliding_windows(config: Mapping[str, Any], family: str) -> tuple[int | None, ...]:
    layers = _count(config, "num_hidden_layers")
    enabled = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    window = _count(config, "sliding_window") if enabled and config["sliding_window"] else None
    first_sliding = config.get("max_window_layers", 0) if family != "mistral" else 0
    by_type = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if (types := config.get("layer_types")) is None:
        return tuple(window if window and i >= first_sliding else None for i in range(layers))
    known = tuple(by_type)
    if not isinstance(types, list) or len(types) != layers or any(t not in known for t in types):
        raise ModelError(f"config.json: layer_types={types!r} is not supported")
    return tuple(by_type[name] for name in types)


def _frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(written := config.get(key) or {}, dict):
        raise ModelError(f"config.json: {key} must be an object, not {written!r}")
    rope = {"rope_theta": config["rope_theta"], **written}
    _refuse_unsupported(rope)
    theta = _positive(rope, "rope_theta")
    plain = [theta ** (-i / head_dim) for i in range(0, head_dim, 2)]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default" and not any(isinstance(value, dict | list) for value in rope.values()):
        return tuple(plain)
    if kind == "linear":
        return tuple(frequency / _positive(rope, "factor") for frequency in plain)
    if kind == "llama3":
        return tuple(_llama3_frequency(frequency, rope) for frequency in plain)
    raise ModelError(f"config.json: {key}={written!r} is not supported")


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slow down the dimensions that turned only a few times over the original context."""
    turns = _positive(rope, "original_max_position_embeddings") * frequency / math.tau
    few, many = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    unscaled = 0.0 if turns <= few else 1.0 if turns >= many else (turns - few) / (many - few)
    return frequency * (unscaled + (1 - unscaled) / _positive(rope, "factor"))
