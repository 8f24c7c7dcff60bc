"""Quantised matrices in the Triton kernels."""

import pytest
import torch
from cuda_harness import DEVICE, EXACT, TOLERANCE, cuda_network, job, prompt, run, tiny_config

from callboard_runtime.backends.cuda.products import triton_product
from callboard_runtime.backends.reference import ReferenceNetwork
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.models.quantize import Quantizing
from callboard_runtime.models.random_tensors import RandomTensors
from tests.loading.layouts import LAYOUTS, random_blocks


@pytest.mark.parametrize(
    ("name", "rows"),
    # On Hopper the larger tiles widen into shared memory, for other matrix units.
    [(name, 3) for name in LAYOUTS] + list(zip(list(LAYOUTS)[-2:], (40, 150), strict=True)),
)
@pytest.mark.parametrize("gated", [False, True])
def test_products_match_the_widened_matrix(name, rows, gated):
    blocks = random_blocks(LAYOUTS[name], 70, 512)
    x = torch.randn(rows, 512, generator=torch.Generator().manual_seed(0)).to(EXACT)
    expected = x.float() @ blocks.widen().T
    if gated:
        expected = torch.nn.functional.silu(expected[:, :35]) * expected[:, 35:]
    out = torch.empty(expected.shape, device=DEVICE)
    matrix = TorchLinear(blocks.map(lambda array: array.to(DEVICE)))
    triton_product(x.to(DEVICE), matrix, out, gated=gated, deterministic=False)()
    torch.testing.assert_close(out.cpu(), expected, atol=TOLERANCE[EXACT], rtol=TOLERANCE[EXACT])


def test_a_model_of_no_round_size_matches_the_reference():
    config = tiny_config(model_type="qwen2", hidden_size=40, num_hidden_layers=1)
    tensors = Quantizing(RandomTensors(0), "int4")
    reference = ReferenceNetwork(config, tensors, torch.device("cpu"), torch.float32)
    ours, theirs = (
        run(network, [job(prompt(9), 0, score_from=0)])[0][0].scores
        for network in (cuda_network(config, tensors=tensors), reference)
    )
    assert ours == pytest.approx(theirs, abs=TOLERANCE[EXACT])
