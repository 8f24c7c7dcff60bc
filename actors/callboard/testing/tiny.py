"""A real model that is too small to make sense, and loads in milliseconds."""

from typing import Any

from callboard.model import Model
from callboard.testing.vocabulary import BASE_SIZE, CHAT_TEMPLATE, TURN_END, ByteTokenizer
from callboard_runtime.parts import assemble
from callboard_runtime.text.chat import ChatTemplate

_CONFIG = {
    "model_type": "llama",
    "vocab_size": BASE_SIZE,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
}


def tiny_model(seed: int = 0, *, device: Any = "cpu", **placement: Any) -> Model:
    """A two-layer Llama with random weights and a token for each byte, on the real kernels.

    It takes `load_model`'s `device`, `dtype` and `backend`.
    """
    from callboard_runtime.loading import build_network  # These import torch.
    from callboard_runtime.models.config import parse_config
    from callboard_runtime.models.random_tensors import RandomTensors

    network, info = build_network(
        "tiny", parse_config(_CONFIG), RandomTensors(seed), device=device, **placement
    )
    tokenizer = ByteTokenizer()
    chat = ChatTemplate(CHAT_TEMPLATE, None, tokenizer, {})
    return Model(assemble(info, tokenizer, chat, frozenset({TURN_END}), {}), network)
