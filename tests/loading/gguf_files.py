"""Writes GGUF files as llama.cpp's converter would, with the `gguf` package."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.support import save_random_checkpoint

SIZES = {
    "vocab_size": 131,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
KEPT = [
    Type[name] for name in ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "TQ2_0"]
]
"""The types that stay quantised."""
_HALVES_AT = {Type.Q4_K: (0, 2), Type.Q5_K: (0, 2), Type.Q6_K: (208,), Type.Q3_K: (108,)}
"""The package cannot quantise to these. Any bytes will do, with these float16 scales small."""


def encode(weight, kind):
    if kind not in _HALVES_AT:
        return gguf.quantize(weight, kind)
    size = gguf.GGML_QUANT_SIZES[kind][1]
    random = np.random.default_rng(int(abs(weight[0, 0]) * 1e6))
    blocks = random.integers(0, 256, (weight.size // 256, size), np.uint8)
    for at, scale in zip(_HALVES_AT[kind], (1e-4, 1e-3), strict=False):
        halves = (random.uniform(0.5, 1, (len(blocks), 1)) * scale).astype(np.float16)
        blocks[:, at : at + 2] = halves.view(np.uint8)
    return blocks.reshape(len(weight), -1)


def write_gguf(path, architecture, metadata, tensors):
    """`tensors` maps names to (data, type)."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_random_gguf(folder, family="llama", kind=Type.F32, *, metadata=(), tensors=(), **config):
    """Return the file, and transformers' model with the values that the file holds.

    `kind` is a type, or a function from a matrix's name to one.
    """
    oracle = save_random_checkpoint(folder / "original", family, **SIZES | config)
    c, stored = oracle.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], c.num_hidden_layers)
    for original, parameter in oracle.named_parameters():
        name = names.get_name(original, try_suffixes=(".weight", ".bias"))
        values, chosen = parameter.detach().numpy(), Type.F32
        if values.ndim == 2:
            values, chosen = values / 3, kind(name) if callable(kind) else kind
        data = encode(values, chosen)
        parameter.data = torch.tensor(gguf.dequantize(data, chosen))
        if family == "llama" and ("q_proj" in original or "k_proj" in original):
            halves = data.reshape(-1, 2, c.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        stored[name] = data, chosen
    sizes = {
        "context_length": c.max_position_embeddings,
        "embedding_length": c.hidden_size,
        "feed_forward_length": c.intermediate_size,
        "block_count": c.num_hidden_layers,
        "attention.head_count": c.num_attention_heads,
        "attention.head_count_kv": c.num_key_value_heads,
        "attention.key_length": c.head_dim,
        "attention.value_length": c.head_dim,
        "attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        "rope.freq_base": float(c.rope_parameters["rope_theta"]),
    }
    keys = {f"{family}.{key}": value for key, value in sizes.items()} | dict(metadata)
    stored = {name: each for name, each in (stored | dict(tensors)).items() if each}
    architecture = keys.pop("general.architecture", family)
    return write_gguf(folder / "model.gguf", architecture, keys, stored), oracle


def byte_level_metadata(tokenizer, pre):
    """Of a `tokenizers.Tokenizer`."""
    added, ids = tokenizer.get_added_tokens_decoder(), range(tokenizer.get_vocab_size())
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [tokenizer.id_to_token(id_) for id_ in ids],
        "tokenizer.ggml.token_type": [4 - added[i].special if i in added else 1 for i in ids],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
    }
