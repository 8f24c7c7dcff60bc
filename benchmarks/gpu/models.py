"""The shapes that are timed, and checkpoints of them with random weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from callboard_runtime.backends.reference_weights import TorchPacker
from callboard_runtime.models.config import parse_config
from callboard_runtime.models.decoder import load_decoder

_LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": _LLAMA
    | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": _LLAMA
    | {
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rope_theta": 1_000_000.0,
        "tie_word_embeddings": True,
    },
}
TINY = CONFIGS["qwen3-0.6b"] | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 128,
}


class _RandomTensors:
    """Makes up whatever tensors the model asks for, and keeps them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.made: dict[str, torch.Tensor] = {}
        self._generator = torch.Generator(device).manual_seed(0)
        self._device, self._dtype = device, dtype

    def __contains__(self, name: str) -> bool:
        return name in self.made

    def stored_dtype(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def read(self, name: str, *shape: int) -> torch.Tensor:
        tensor = torch.ones(shape, device=self._device, dtype=self._dtype)
        if len(shape) > 1:
            tensor.normal_(std=0.02, generator=self._generator)
        self.made[name] = tensor.cpu()
        return self.made[name].to("meta")


def write_checkpoint(
    folder: Path, config: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> None:
    """It has no tokenizer and no stop token. `device` is where the weights are drawn."""
    tensors = _RandomTensors(device, dtype)
    load_decoder(parse_config(config), tensors, TorchPacker(torch.device("meta"), dtype))
    save_file(tensors.made, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
