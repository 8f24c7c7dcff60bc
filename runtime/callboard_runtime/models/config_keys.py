"""Reads a config file, and single keys of it. A value that is refused is refused by its key."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from callboard_runtime.errors import ModelError, as_model_error

_ONLY_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "quantization_config": (),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_output_gate": (True,),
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


def read_json(path: Path, *, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    with as_model_error(f"cannot read {path}"):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def refuse_unsupported(
    config: Mapping[str, Any], only: Mapping[str, tuple[Any, ...]] = _ONLY_SUPPORTED
) -> None:
    for key, supported in only.items():
        if config.get(key) not in (None, *supported):
            raise ModelError(f"config.json: {key}={config[key]!r} is not supported")


def read_object(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := config.get(key) or {}, dict):
        raise ModelError(f"config.json: {key} must be an object, not {value!r}")
    return value


def read_count(
    config: Mapping[str, Any], key: str, default: int | None = None, least: int = 1
) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not least <= value < 2**31:
        raise ModelError(f"config.json: {key} must be a positive integer, not {value!r}")
    if value > _MOST.get(key, value):
        raise ModelError(f"config.json: {key}={value} is more than the limit of {_MOST[key]}")
    return value


def read_positive(config: Mapping[str, Any], key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise ModelError(
            f"config.json: {key} must be a positive number of a usable size, not {value!r}"
        )
    return float(value)
