"""A GGUF file's tensors, under the names and in the order that transformers gives them."""

import re

import numpy as np

from callboard_runtime.errors import ModelError
from callboard_runtime.models.config import DecoderConfig
from callboard_runtime.models.gguf.file import Entry, GgufFile
from callboard_runtime.models.raw import RawMatrix
from callboard_runtime.models.stored import Header, StoredTensors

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
            _our_name(name): _header(name, entry)
            for name, entry in file.entries.items()
            if name != ROPE_FACTORS
        }
        if len(headers) < len(file.entries.keys() - {ROPE_FACTORS}):
            raise ModelError(f"{file.path} has a tensor under both its GGUF name and another")
        super().__init__(headers)

    def _load(self, name: str) -> RawMatrix:
        stored = self.headers[name].stored_name
        try:
            matrix = self._file.matrix(stored)
        except NotImplementedError:
            raise self._unsupported(name) from None
        if self._config.family == "llama" and re.search(r"\.attn_[qk]\.", stored):
            # llama.cpp rotates neighbouring dimensions, where we pair a head's two halves.
            pairs = np.arange(len(matrix)).reshape(-1, self._config.head_dim // 2, 2)
            return matrix[pairs.swapaxes(1, 2).flatten()]
        return matrix


def _header(name: str, entry: Entry) -> Header:
    encoding = entry.type.encoding
    dtype, layout = (encoding.dtype, encoding.layout) if encoding else (None, None)
    return Header(name, entry.shape, entry.type.name, dtype, layout)


def _our_name(stored: str) -> str:
    module, _, kind = stored.rpartition(".")
    if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", module)) and match[2] in _IN_LAYERS:
        return f"model.layers.{match[1]}.{_IN_LAYERS[match[2]]}.{kind}"
    return f"{_OUTSIDE_LAYERS[module]}.{kind}" if module in _OUTSIDE_LAYERS else stored
