"""Compiles every kernel that a runner would, for a GPU that need not be there.

    python tests/cuda/compile_kernels.py 90 [MODEL ...]

It prints a line of JSON for each. It is a program because TRITON_INTERPRET must be off.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from benchmarks.gpu.models import CONFIGS
from callboard_runtime.backends.cuda.lane import InterpreterLane
from callboard_runtime.backends.cuda.memory import ShapesOnly
from callboard_runtime.backends.cuda.products import triton_product
from callboard_runtime.backends.cuda.program import Program
from callboard_runtime.backends.reference_weights import TorchLinear, TorchPacker
from callboard_runtime.engine.runner import RunnerSettings
from callboard_runtime.models.config import parse_config
from callboard_runtime.models.decoder import load_decoder
from callboard_runtime.models.layout import Layout
from callboard_runtime.models.quantize import INT4, Quantizing
from callboard_runtime.models.rounding import quantize
from callboard_runtime.scheduling.scheduler import Limits

NOWHERE = torch.device("meta")
ODD = {
    "model_type": "qwen2",
    "vocab_size": 5001,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
NEWER = {
    "gemma": {"model_type": "gemma3_text", "sliding_window_pattern": 2},
    "hybrid": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "full_attention_interval": 2,
    },
}


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def quantized_launches():
    """Products and look-ups in the simplest layout and in the most involved."""
    x = torch.empty(256, 1024, dtype=torch.bfloat16, device=NOWHERE)
    blocks = quantize(torch.empty(2048, 1024, device=NOWHERE), INT4)
    involved = Layout(6, 32, group=16, has_steps=True, has_offsets=True)
    for weight in (blocks, blocks.converted(involved)):
        for rows, gated in [(1, True), (64, False), (256, True)]:
            out = x.new_empty(rows, 1024 if gated else 2048)
            yield triton_product(
                x[:rows], TorchLinear(weight), out, gated=gated, deterministic=False
            )
    tensors = Quantizing(ShapesOnly(), "int8")
    yield from (each for each in launches("odd", tensors) if each.kernel.__name__ == "embed")


def newer_launches():
    """What Gemma 3, Qwen3.5 and adapters add: kernels of their own, and heads of 256."""
    added = {"gemma": {"activate", "add_norm", "attend"}, "hybrid": {"recur", "gate_rows", "adapt"}}
    for model, names in added.items():
        each = launches(model, has_adapters=model == "hybrid")
        yield from (launch for launch in each if launch.kernel.__name__ in names)


def launches(model, tensors=None, has_adapters=False):
    """`odd` has biases and no round size, in float16. The others are in bfloat16."""
    is_odd = model == "odd"
    config = parse_config((ODD if is_odd else (CONFIGS | NEWER)[model]) | {"num_hidden_layers": 2})
    packer = TorchPacker(NOWHERE, torch.float16 if is_odd else torch.bfloat16)
    decoder, lane = load_decoder(config, tensors or ShapesOnly(), packer), InterpreterLane()
    lane.device, lane.processors = NOWHERE, 132
    for deterministic in [False] if is_odd else [False, True]:
        settings = RunnerSettings(
            Limits(1000, 0, 256, 16 if is_odd else 2048, states=4), None, deterministic
        )
        yield from Program(lane, decoder, settings, lambda: None).every_kernel(has_adapters)


def describe(launch, compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = compiled.asm["ptx"]
    matrix_units = re.search(r"wgmma|mma\.sync", ptx)
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "matrix_units": matrix_units and matrix_units[0],
        "prefetches": "cp.async" in ptx,
        "constants": launch.constants,
    }


def main(capability, *models):
    triton.runtime.driver.set_active(AbsentGpu(int(capability)))
    seen, special = set(), {"quantized": quantized_launches, "newer": newer_launches}
    for model in models or [*CONFIGS, "odd", "quantized", "newer"]:
        for launch in special[model]() if model in special else launches(model):
            compiled = launch.compile()
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                print(json.dumps({"model": model} | describe(launch, compiled)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
