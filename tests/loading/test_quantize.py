"""Quantising at load."""

import math
import statistics

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import callboard
from callboard_runtime.backends.cpu.packer import PanelPacker
from callboard_runtime.backends.reference_weights import TorchPacker
from callboard_runtime.models.blocks import concatenate
from callboard_runtime.models.quantize import INT4, INT8
from callboard_runtime.models.raw import BFLOAT16
from callboard_runtime.models.rounding import quantize
from callboard_runtime.models.torch_weights import as_torch, dense
from callboard_runtime.models.weights import Linear
from tests.loading.layouts import LAYOUTS, random_blocks
from tests.loading.scoring import score_model
from tests.support import SMOL, bits, gather, save_random_checkpoint, user


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("layout", "peer", "ratio"), [(INT8, "Q8_0", 1.01), (INT4, "Q4_0", 0.9)])
def test_rounding_is_no_coarser_than_llama_cpp_s(layout, peer, ratio):
    weight, kind = noise(64, 256), gguf.GGMLQuantizationType[peer]
    weight[0], weight[1] = 0, 0.25
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (quantize(weight, layout).widen() - weight).norm() < ratio * (theirs - weight).norm()


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_awkward_sizes_match_the_reference(tmp_path, mode):
    save_random_checkpoint(tmp_path, "qwen2")
    ours, expected = (
        score_model(callboard.load_model(tmp_path, quantize=mode, backend=name), list(range(30)))
        for name in ("cpu", "reference")
    )
    assert ours == pytest.approx(expected, abs=0.25)


def test_weights_that_are_not_finite_are_refused(tmp_path):
    tensors = save_random_checkpoint(tmp_path).state_dict()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = math.nan
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(callboard.ModelError, match=r"1\.mlp\.up_proj\.weight has values"):
        callboard.load_model(tmp_path, quantize="int4")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_activations_that_are_not_finite_still_end_their_request(tmp_path):
    tensors = save_random_checkpoint(tmp_path).state_dict()
    tensors["model.norm.weight"][3] = math.nan
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    async with callboard.open_runtime(tmp_path, device="cpu", quantize="int8") as runtime:
        (aborted,) = await gather(runtime.generate([1, 2], max_tokens=1))
    assert aborted.code == 523


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(("mode", "size", "drift"), [("int8", 0.54, 0.08), ("int4", 0.37, 0.6)])
async def test_a_real_model_stays_close_and_repeatable(smol, mode, size, drift):
    model = callboard.load_model(SMOL, device="cpu", quantize=mode)
    assert model.info.weight_bytes < size * 2 * model.info.parameters
    prompts = [user(f"Write about the number {number}.") for number in range(8)]
    options = {"max_tokens": 40, "seed": 3, "logprobs": 1}
    async with callboard.open_runtime(model, max_batch_tokens=50) as runtime:
        together = await gather(*(runtime.generate(prompt, **options) for prompt in prompts))
    async with callboard.open_runtime(model, threads=1, speculate=False) as runtime:
        alone = await runtime.generate(prompts[5], **options)
    assert bits(alone) == bits(together[5])
    expected = score_model(smol, [*alone.prompt_token_ids, *alone.token_ids])
    pairs = zip(alone.logprobs[::-1], expected[::-1], strict=False)
    assert statistics.mean(abs(ours - theirs) for ours, theirs in pairs) < drift


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", [torch.float32, torch.float16, torch.bfloat16, *LAYOUTS])
def test_packers_give_back_what_they_packed(kind, gated):
    weights = [
        random_blocks(LAYOUTS[kind], 70, 512, seed)
        if kind in LAYOUTS
        else noise(70, 131, seed=seed).to(kind)
        for seed in (1, 2)
    ]
    parts = [Linear(weight, np.arange(70, dtype="f4") + i) for i, weight in enumerate(weights)]
    dtype = torch.bfloat16 if kind == torch.bfloat16 else torch.float32
    ours = PanelPacker(BFLOAT16 if kind == torch.bfloat16 else np.dtype("f4"))
    for packer in (ours, TorchPacker(torch.device("cpu"), dtype)):
        back = packer.unpack((packer.gated_matrix if gated else packer.matrix)(*parts), gated)
        assert type(as_torch(back.weight)) is type(weights[0])
        assert torch.equal(dense(back.weight).float(), torch.cat([*map(dense, weights)]).float())
        assert np.array_equal(back.bias, np.concatenate([part.bias for part in parts]))


@pytest.mark.parametrize("first", LAYOUTS)
def test_any_two_layouts_join_without_loss(first):
    for second in LAYOUTS:
        parts = [random_blocks(LAYOUTS[name], 3, 512) for name in (first, second)]
        assert torch.equal(concatenate(parts).widen(), torch.cat([part.widen() for part in parts]))
