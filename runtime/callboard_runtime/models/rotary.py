"""The frequencies of rotary positions, as a config.json describes them."""

import math
from collections.abc import Mapping
from typing import Any

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config_keys import (
    read_object,
    read_positive,
    refuse_unsupported,
)


def read_frequencies(config: Mapping[str, Any], head_dim: int) -> tuple[float, ...]:
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    written = read_object(config, key)
    rope = {"rope_theta": config["rope_theta"], **written}
    refuse_unsupported(rope)
    refuse_unsupported({**config, **rope}, {"partial_rotary_factor": (1,)})
    theta = read_positive(rope, "rope_theta")
    plain = [theta ** (-i / head_dim) for i in range(0, head_dim, 2)]
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default" and not any(isinstance(value, dict | list) for value in rope.values()):
        return tuple(plain)
    if kind == "linear":
        return tuple(frequency / read_positive(rope, "factor") for frequency in plain)
    if kind == "llama3":
        return tuple(_llama3_frequency(frequency, rope) for frequency in plain)
    raise ModelError(f"config.json: {key}={written!r} is not supported")


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slow down the dimensions that turned only a few times over the original context."""
    turns = read_positive(rope, "original_max_position_embeddings") * frequency / math.tau
    few, many = read_positive(rope, "low_freq_factor"), read_positive(rope, "high_freq_factor")
    unscaled = 0.0 if turns <= few else 1.0 if turns >= many else (turns - few) / (many - few)
    return frequency * (unscaled + (1 - unscaled) / read_positive(rope, "factor"))
