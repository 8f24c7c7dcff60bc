"""The CPU's quantised kernels, in every layout, against the reference on the widened weights."""

import os
import platform
import subprocess
import sys
import zlib

import attrs
import pytest
import torch

from callboard_runtime.backends.cpu.runner import CpuNetwork
from callboard_runtime.backends.reference import ReferenceNetwork
from callboard_runtime.models.blocks import Layout, concatenate
from callboard_runtime.models.config import parse_config
from callboard_runtime.models.random_tensors import RandomTensors
from tests.loading.layouts import LAYOUTS, random_blocks
from tests.loading.scoring import score

CONFIG = {
    "model_type": "qwen2",
    "vocab_size": 150,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
}
TOKENS = [(7 * i) % 150 for i in range(80)]  # More than one slice of logits


@attrs.frozen
class RandomBlocks(RandomTensors):
    layouts: tuple[Layout, ...]

    def read_matrix(self, name, outputs, inputs):
        seed = zlib.crc32(name.encode())
        return random_blocks(self.layouts[seed % len(self.layouts)], outputs, inputs, seed)


@pytest.mark.parametrize("name", [*LAYOUTS, "mixed"])
def test_scores_match_the_reference_and_do_not_depend_on_the_batch(name):
    tensors = RandomBlocks(0, tuple(LAYOUTS.values()) if name == "mixed" else (LAYOUTS[name],))
    config = parse_config(CONFIG)
    network = CpuNetwork(config, tensors, torch.bfloat16)
    reference = ReferenceNetwork(config, tensors, torch.device("cpu"), torch.float32)
    ours, expected = score(network, TOKENS, rows=128, threads=1), score(reference, TOKENS)
    error = (torch.tensor(ours) - torch.tensor(expected)).std()
    assert error < 0.04 * torch.tensor(expected).std()
    for rows, threads in [(1, 2), (2, 1), (5, 3), (13, 2)]:
        assert score(network, TOKENS, rows=rows, threads=threads) == ours


@pytest.mark.parametrize("first", LAYOUTS)
def test_any_two_layouts_join_without_loss(first):
    for second in LAYOUTS:
        parts = [random_blocks(LAYOUTS[name], 3, 512) for name in (first, second)]
        assert torch.equal(concatenate(parts).widen(), torch.cat([part.widen() for part in parts]))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_a_processor_without_dot_products_or_half_floats():
    plain = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "+sse2,+ssse3,+sse4.1"}
    command = [sys.executable, "-m", "pytest", __file__, "-k", "test_scores_match"]
    done = subprocess.run(command, env=os.environ | plain, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
