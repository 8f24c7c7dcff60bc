"""All the operations of a forward pass together, on this process's instruction set."""

import zlib

import attrs
import numpy as np
import pytest
import torch

from callboard_runtime.backends.cpu.runner import CpuNetwork
from callboard_runtime.backends.reference import ReferenceNetwork
from callboard_runtime.models.config import parse_config
from callboard_runtime.models.random_tensors import RandomTensors
from callboard_runtime.models.raw import BFLOAT16
from tests.cpu.kit import random_quantized
from tests.cpu.test_matmuls import LAYOUTS
from tests.loading.scoring import score

CONFIG = {
    "model_type": "qwen2",
    "vocab_size": 150,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
TOKENS = [(7 * i) % 150 for i in range(280)]  # More than a span of keys, and a slice of logits


@attrs.frozen
class Mixed(RandomTensors):
    """As in a Q4_K_M file, where rows that are not whole spans fall back to another type."""

    def read_matrix(self, name, outputs, inputs):
        kind = "Q8_0" if inputs % 256 else "Q6_K" if "v_proj" in name else "Q4_K"
        return random_quantized(LAYOUTS[kind], outputs, inputs, zlib.crc32(name.encode()))


@pytest.mark.parametrize(
    ("tensors", "error"), [(RandomTensors(0), 0.03), (Mixed(0), 0.1)], ids=["plain", "quantised"]
)
def test_scores_match_the_reference_and_do_not_depend_on_the_batch(tensors, error):
    config = parse_config(CONFIG)
    network = CpuNetwork(config, tensors, BFLOAT16)
    reference = ReferenceNetwork(config, tensors, torch.device("cpu"), torch.float32)
    ours, expected = score(network, TOKENS, rows=300, threads=1), score(reference, TOKENS)
    assert np.std(np.subtract(ours, expected)) < error * np.std(expected)
    for rows, threads in [(1, 2), (2, 1), (5, 3), (13, 2)]:
        assert score(network, TOKENS, rows=rows, threads=threads) == ours
