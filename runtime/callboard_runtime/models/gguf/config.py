"""A GGUF file's metadata as the config.json that it was made from."""

from typing import Any

import attrs
import numpy as np

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config import DecoderConfig, parse_config
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.tensors import ROPE_FACTORS

_FAMILIES = ("llama", "qwen2", "qwen3")
_COUNTS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_OTHER_KEYS = {
    *("attention.head_count_kv", "attention.key_length", "attention.layer_norm_rms_epsilon"),
    *("rope.freq_base", "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"),
    # These do not change the arithmetic.
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("vocab_size", "use_parallel_residual"),
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(file: GgufFile) -> DecoderConfig:
    family = file.get("general.architecture", str)
    if family not in _FAMILIES:
        raise ModelError(
            f"{file.path}: the architecture {family!r} is not supported in GGUF; "
            f"{', '.join(_FAMILIES)} are"
        )
    if file.get("split.count", int, 1) > 1:
        raise ModelError(f"{file.path} is one part of a split file; merge it with llama-gguf-split")
    written = _as_written(file, family)
    try:
        config = parse_config(written)
    except ModelError as error:
        raise ModelError(str(error).replace("config.json", str(file.path))) from None
    _refuse_other_keys(file, family, config)
    return _with_rope_factors(file, config) if ROPE_FACTORS in file.entries else config


def read_sampling_defaults(file: GgufFile) -> dict[str, Any]:
    keys = {f"general.sampling.{key}": option for key, option in _SAMPLING.items()}
    return {option: file.metadata[key] for key, option in keys.items() if key in file.metadata}


def _as_written(file: GgufFile, family: str) -> dict[str, Any]:
    def number(key: str, default: float | None = None) -> float:
        return file.get(f"{family}.{key}", float, default)

    written: dict[str, Any] = {
        ours: file.get(f"{family}.{key}", int) for key, ours in _COUNTS.items()
    }
    if "token_embd.weight" not in file.entries:
        raise ModelError(f"{file.path} has no tensor named token_embd.weight")
    scaling = file.get(f"{family}.rope.scaling.type", str, "linear")
    factor = number("rope.scaling.factor", number("rope.scale_linear", 1.0)) or 1.0
    return written | {
        "model_type": family,
        "vocab_size": file.entries["token_embd.weight"].shape[0],
        "num_key_value_heads": file.metadata.get(f"{family}.attention.head_count_kv"),
        "head_dim": file.metadata.get(f"{family}.attention.key_length"),
        "rms_norm_eps": number("attention.layer_norm_rms_epsilon"),
        "rope_theta": number("rope.freq_base", 10_000.0),
        "rope_scaling": None if scaling == "none" else {"rope_type": scaling, "factor": factor},
        "attention_bias": "blk.0.attn_q.bias" in file.entries,
        "mlp_bias": "blk.0.ffn_up.bias" in file.entries,
        "tie_word_embeddings": "output.weight" not in file.entries,
    }


def _refuse_other_keys(file: GgufFile, family: str, config: DecoderConfig) -> None:
    ours = {
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
        "attention.causal": True,
    }
    for key, value in file.metadata.items():
        prefix, _, name = key.partition(".")
        known = name in _COUNTS or name in _OTHER_KEYS
        if prefix == family and not known and value != ours.get(name, 0):
            raise ModelError(f"{file.path}: {key}={value!r} is not supported")


def _with_rope_factors(file: GgufFile, config: DecoderConfig) -> DecoderConfig:
    """Llama 3's scaling is stored as a divisor for each frequency."""
    entry, count = file.entries[ROPE_FACTORS], len(config.frequencies)
    encoding = entry.type.encoding
    if encoding and encoding.layout is None and entry.shape == (count,):
        factors = file.matrix(ROPE_FACTORS).widen().flatten()
        if (factors > 0).all():
            frequencies = np.array(config.frequencies, np.float64) / factors
            return attrs.evolve(config, frequencies=tuple(frequencies.tolist()))
    raise ModelError(f"{file.path}: {ROPE_FACTORS} must be {count} positive numbers")
