"""Reads a LoRA adapter as PEFT saves it, and refuses what would be computed wrongly."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from callboard_runtime.errors import ModelError, as_model_error
from callboard_runtime.models.config_keys import read_json
from callboard_runtime.models.finding import find_folder
from callboard_runtime.models.names import text_name
from callboard_runtime.models.stock import Part

if TYPE_CHECKING:
    from torch import Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_RANK = 4096

_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    # These choose the modules, and the tensors say which were chosen.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # These matter only to training, or only beside a key that is refused.
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "megatron_core", "qalora_group_size"),
    *("runtime_config", "ensure_weight_tying"),
}
_ONLY_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # The rest change the base too.
}
"""Any other key must be unset, since each of PEFT's variants of LoRA comes as a new one."""

_FACTOR = re.compile(r"(.*)\.lora_([AB])(?:\.default)?\.weight")
_MOST_REPEATS, _MOST_CHOICES = 3, 8
"""Of a pattern for modules. Python's matching backtracks, and holds the GIL while it does."""


@attrs.frozen
class LowRank:
    """Adds `x @ down.T @ up.T` to a part's outputs."""

    down: "Tensor"  # [rank, inputs]
    up: "Tensor"  # [outputs, rank]


def read_adapter(source: str | os.PathLike[str], parts: Sequence[Part]) -> list[LowRank | None]:
    """What the adapter adds to each of a model's parts, in float32."""
    folder = find_folder(source, None, False, [CONFIG, WEIGHTS])
    config = read_json(folder / CONFIG, required=True)
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _ONLY_SUPPORTED.get(key, ()):
            raise ModelError(f"{CONFIG}: {key}={value!r} is not supported")
    by_name = {part.name: part for part in parts}
    pairs: dict[str, LowRank] = {}
    for module, factors in _read_factors(folder).items():
        if (part := by_name.get(text_name(module) or "")) is None:
            raise ModelError(
                f"the adapter's {module} matches no projection in the model's layers; "
                "embeddings and lm_head cannot be adapted"
            )
        if part.name in pairs:
            raise ModelError(f"the adapter has {part.name} under two names")
        pairs[part.name] = _pair(config, module, factors, part)
    if not pairs:
        raise ModelError(f"{folder / WEIGHTS} matches no tensor of the text model")
    return [
        LowRank(pair.down, pair.up[part.selection]) if (pair := pairs.get(part.name)) else None
        for part in parts
    ]


def _read_factors(folder: Path) -> dict[str, dict[str, "Tensor"]]:
    """Each module's "A" and "B"."""
    from safetensors.torch import load_file  # It imports torch, which only adapters need.

    with as_model_error(
        f"{folder / WEIGHTS} is missing or damaged, and other formats are not read"
    ):
        tensors = load_file(folder / WEIGHTS)
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if text_name(name) is None:
            continue
        if not (match := _FACTOR.fullmatch(name)):
            raise ModelError(f"the adapter's {name} is not supported: only lora_A and lora_B are")
        if not tensor.is_floating_point() or not tensor.float().isfinite().all():
            raise ModelError(f"the adapter's {name} does not hold finite floating-point numbers")
        module = match[1].removeprefix("base_model.model.")
        modules.setdefault(module, {})[match[2]] = tensor.float()
    return modules


def _pair(
    config: Mapping[str, Any], module: str, factors: dict[str, "Tensor"], part: Part
) -> LowRank:
    rank = _setting(config, "r", "rank_pattern", module)
    alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
    if type(rank) is not int or not 0 < rank <= MAX_RANK:
        raise ModelError(f"{CONFIG}: r must be an integer from 1 to {MAX_RANK}, not {rank!r}")
    if not isinstance(alpha, int | float) or not -1e30 < alpha < 1e30:
        raise ModelError(f"{CONFIG}: lora_alpha must be a finite number, not {alpha!r}")
    for letter, shape in (("A", (rank, part.inputs)), ("B", (part.outputs, rank))):
        name = f"{module}.lora_{letter}"
        if letter not in factors:
            raise ModelError(f"the adapter has no {name}")
        if factors[letter].shape != shape:
            raise ModelError(
                f"the adapter's {name} has shape {tuple(factors[letter].shape)}; "
                f"the model and a rank of {rank} imply {shape}"
            )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    pair = LowRank(factors["A"], factors["B"] * scale)
    if not pair.up.isfinite().all():
        raise ModelError(f"{CONFIG}: lora_alpha={alpha} makes {module}.lora_B overflow")
    return pair


def _setting(config: Mapping[str, Any], key: str, patterns_key: str, module: str) -> Any:
    """The value under the first pattern that matches the end of a module's name, or the usual."""
    if not isinstance(patterns := config.get(patterns_key) or {}, dict):
        raise ModelError(f"{CONFIG}: {patterns_key} must be an object, not {patterns!r}")
    with as_model_error(f"{CONFIG}: {patterns_key} is not valid"):
        matches = (value for pattern, value in patterns.items() if _matches_end(pattern, module))
        return next(matches, config.get(key, 8))


def _matches_end(pattern: str, module: str) -> bool:
    repeats, choices = sum(map(pattern.count, "*+{")), sum(map(pattern.count, "(?"))
    if repeats > _MOST_REPEATS or choices > _MOST_CHOICES or re.search(r"\)\s*[*+{]", pattern):
        raise ValueError(f"{pattern!r:.200} repeats a group, or has too many repeats or groups")
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))
