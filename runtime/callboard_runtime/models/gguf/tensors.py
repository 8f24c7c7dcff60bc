"""A GGUF file's tensors, under the names and in the order that transformers gives them."""

import re

import numpy as np
import torch

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.gguf.file import GgufFile
from callboard_runtime.models.gguf.formats import FLOATS, decode, layout_of
from callboard_runtime.models.stored import Header, StoredTensors
from callboard_runtime.models.weights import Weight

ROPE_FACTORS = "rope_freqs.weight"
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class GgufTensors(StoredTensors):
    def __init__(self, file: GgufFile, config: DecoderConfig) -> None:
        self._file, self._config = file, config
        headers = {
            _our_name(name): Header(
                name, entry.shape, entry.type.name, FLOATS.get(entry.type), layout_of(entry.type)
            )
            for name, entry in file.entries.items()
            if name != ROPE_FACTORS
        }
        if len(headers) < len(file.entries.keys() - {ROPE_FACTORS}):
            raise ModelError(f"{file.path} has a tensor under both its GGUF name and another")
        super().__init__(headers)

    def _load(self, name: str) -> Weight:
        stored = self.headers[name].stored_name
        entry, data = self._file.entries[stored], self._file.read(stored)
        if self._config.family == "llama" and re.search(r"\.attn_[qk]\.", stored):
            # llama.cpp rotates neighbouring dimensions, where we pair a head's two halves.
            pairs = np.arange(len(data)).reshape(-1, self._config.head_dim // 2, 2)
            data = data[pairs.swapaxes(1, 2).flatten()]
        try:
            weight = decode(data, entry.type)
        except NotImplementedError:
            raise self._unsupported(name) from None
        return weight.view(entry.shape) if isinstance(weight, torch.Tensor) else weight


def _our_name(stored: str) -> str:
    module, _, kind = stored.rpartition(".")
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in _IN_LAYERS:
        return f"model.layers.{match[1]}.{_IN_LAYERS[match[2]]}.{kind}"
    return f"{_OUTSIDE_LAYERS[module]}.{kind}" if module in _OUTSIDE_LAYERS else stored
