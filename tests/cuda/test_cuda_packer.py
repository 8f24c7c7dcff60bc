"""Packing for a device other than the host. The meta device stands in for a GPU."""

import numpy as np
import pytest
import torch

from callboard_runtime.backends.reference_weights import TorchPacker
from callboard_runtime.models.quantize import INT8
from callboard_runtime.models.rounding import quantize
from callboard_runtime.models.weights import Linear


@pytest.mark.parametrize("quantised", [(), ("cpu",), ("cpu", "meta")])
def test_an_update_joins_parts_from_the_device_and_from_the_host(quantised):
    def part(device):
        weight, bias = torch.ones(3, 32, device=device), np.ones(3, np.float32)
        return Linear(quantize(weight, INT8) if device in quantised else weight, bias)

    packed = TorchPacker(torch.device("meta"), torch.bfloat16).matrix(part("cpu"), part("meta"))
    assert (packed.weight.shape, packed.bias.shape) == ((6, 32), (6,))
    assert (packed.weight.low if "meta" in quantised else packed.weight).is_meta
