"""Times our matrix product beside cuBLAS, to decide `suits_cublas` by. Run it as a module."""

import argparse
import os
from functools import partial
from itertools import product

import torch

from benchmarks.gpu.machine import Target
from benchmarks.gpu.models import CONFIGS, TINY
from benchmarks.markdown import cell, table
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.models.config import parse_config

MICROSECOND = 1e-6
_WEIGHT_BYTES = 2**29
"""Each product reads another copy of the matrix, so that none finds it in the L2 cache."""


def time_products(target: Target, rows: int, inputs: int, outputs: int) -> list[str]:
    from callboard_runtime.backends.cuda.gpu_lane import GpuLane
    from callboard_runtime.backends.cuda.lane import InterpreterLane
    from callboard_runtime.backends.cuda.products import cublas_product, triton_product

    lane = InterpreterLane() if target.tiny else GpuLane(target.device)
    copies = 2 if target.tiny else max(2, _WEIGHT_BYTES // (2 * inputs * outputs))
    random = partial(torch.randn, device=target.device, dtype=target.dtype)
    cells = []
    with lane.active():
        x, out = random(rows, inputs), random(rows, outputs)
        matrices = [TorchLinear(random(outputs, inputs)) for _ in range(copies)]
        for step in (cublas_product, partial(triton_product, deterministic=False)):
            tape = [step(x, matrix, out) for matrix in matrices]
            lane.run(tape)
            if (replay := lane.capture(tape)) is None:
                raise RuntimeError("the products could not be captured")
            seconds = target.best_seconds(lambda replay=replay: (replay(), lane.mark()()))
            cells.append(cell(seconds / copies, "{:,.1f} µs", MICROSECOND))
        lane.drop_captures()
    lane.close()
    return cells


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu.products")
    parser.add_argument("--tiny", action="store_true", help="try this on a CPU")
    target = Target(parser.parse_args().tiny)
    if target.tiny:
        os.environ["TRITON_INTERPRET"] = "1"
    lines = []
    for name, written in ({"tiny": TINY} if target.tiny else CONFIGS).items():
        config = parse_config(written)
        hidden, inner, heads = config.hidden_size, config.intermediate_size, config.heads
        matrices = {
            "qkv": (hidden, (heads + 2 * config.kv_heads) * config.head_dim),
            "output": (heads * config.head_dim, hidden),
            "gate and up": (hidden, 2 * inner),
            "down": (inner, hidden),
        }
        for (matrix, sizes), rows in product(matrices.items(), (1, 16, 64, 256, 2048)):
            lines.append([f"{name} {matrix}", str(rows), *time_products(target, rows, *sizes)])
    print(table(["Matrix", "Rows", "cuBLAS", "Ours"], lines))


if __name__ == "__main__":
    main()
