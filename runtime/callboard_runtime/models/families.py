"""What sets each family's config.json apart. What would be computed wrongly is refused."""

import math
from collections.abc import Mapping
from typing import Any

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config_keys import (
    read_count,
    read_object,
    read_positive,
    refuse_unsupported,
)
from callboard_runtime.models.rotary import read_frequencies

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


def with_defaults(written: Mapping[str, Any]) -> dict[str, Any]:
    """The text model's config, with the keys that it leaves out."""
    written = text_config(written)
    family = written.get("model_type")
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise ModelError(
            f"config.json: model_type {family!r} is not supported; {', '.join(_DEFAULTS)} are"
        )
    stem = family.removesuffix("_text")
    classes = [f"{stem}forcausallm"] + [f"{stem}forconditionalgeneration"] * (stem in _WRAPPERS)
    named = written.get("architectures") or []
    for name in named if isinstance(named, list) else [named]:
        if str(name).lower() not in classes:
            raise ModelError(f"config.json: the architecture {name} is not supported")
    config = {**_COMMON_DEFAULTS, **_DEFAULTS[family], **written}
    refuse_unsupported(config)
    return config


def own_fields(config: Mapping[str, Any], head_dim: int) -> dict[str, Any]:
    """The fields of a `DecoderConfig` that each family reads in its own way."""
    family = config["model_type"]
    if family == "gemma3_text":
        return _gemma3(config, head_dim)
    refuse_unsupported(config, {"hidden_act": ("silu", "swish")})
    if family == "qwen3_5_text":
        return _qwen3_5(config, head_dim)
    return {
        "frequencies": read_frequencies(config, head_dim),
        "sliding_windows": _sliding_windows(config, family),
    }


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
    net: dict[str, Any] = {
        "layers": tuple(index for index, recurs in enumerate(recurrent) if recurs),
        "key_heads": read_count(config, "linear_num_key_heads"),
        "value_heads": read_count(config, "linear_num_value_heads"),
        "key_dim": read_count(config, "linear_key_head_dim"),
        "value_dim": read_count(config, "linear_value_head_dim"),
        "taps": read_count(config, "linear_conv_kernel_dim"),
    }
    if net["value_heads"] % net["key_heads"]:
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
        "delta_net": net if any(recurrent) else None,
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
    is_qwen = family in ("qwen2", "qwen3")
    enabled = family == "mistral" or (is_qwen and config.get("use_sliding_window"))
    window = read_count(config, "sliding_window") if enabled and config["sliding_window"] else None
    first_sliding = read_count(config, "max_window_layers", 0, least=0) if is_qwen else 0
    by_type = {"full_attention": None} | ({"sliding_attention": window} if window else {})
    if (types := config.get("layer_types")) is None:
        return tuple(window if window and i >= first_sliding else None for i in range(layers))
    _check_layer_types(types, layers, tuple(by_type))
    return tuple(by_type[name] for name in types)
