"""Chooses who computes a matrix product, and in what tiles."""

from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from callboard_runtime.backends.cuda.kernels.products import multiply
from callboard_runtime.backends.cuda.sizes import tiles
from callboard_runtime.backends.cuda.tape import Launch, launch
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.models.blocks import Blocks
from callboard_runtime.models.layout import PLANES
from callboard_runtime.models.torch_weights import TorchWeight

FEW_ROWS = 16
SOME_ROWS = 128


@attrs.frozen
class _Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# With few rows, the aim is many programs that each have many weights on their way from memory.
# Every tile fits the 99 KiB of shared memory that the smallest supported GPUs give a program.
_FEW = _Tile(rows=16, columns=32, depth=128, warps=4, stages=4)
_SOME = _Tile(rows=64, columns=32, depth=64, warps=4, stages=6)
_MANY = _Tile(rows=128, columns=128, depth=64, warps=8, stages=3)
_MANY_GATED = attrs.evolve(_MANY, columns=64)


def kernel_arguments(weight: TorchWeight) -> tuple[Any, tuple[int, ...] | None]:
    """The `weight` and LAYOUT that `load_weights` takes."""
    if not isinstance(weight, Blocks):
        return weight, None
    layout = weight.layout
    padded = weight.scales.shape[1] * layout.span
    return weight.arrays, (padded, *PLANES[layout.bits], layout.zero, layout.span, layout.group)


def suits_cublas(rows: int, matrix: TorchLinear, gated: bool) -> bool:
    """Our kernel takes the products in which it saves a launch that would matter."""
    plain = isinstance(matrix.weight, Tensor) and matrix.bias is None
    return plain and not (gated and rows <= FEW_ROWS)


def cublas_product(x: Tensor, matrix: TorchLinear, out: Tensor) -> partial[Tensor]:
    assert isinstance(matrix.weight, Tensor)
    return partial(torch.mm, x, matrix.weight.T, out=out)


def triton_product(
    x: Tensor, matrix: TorchLinear, out: Tensor, *, gated: bool = False, deterministic: bool
) -> Launch:
    """If `deterministic`, only tiles that use the same instructions at the same depth."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    if rows > SOME_ROWS:
        tile = _MANY_GATED if gated else _MANY
    else:
        tile = _SOME if deterministic or rows > FEW_ROWS else _FEW
    weight, layout = kernel_arguments(matrix.weight)
    return launch(
        multiply,
        (tiles(rows, tile.rows) * tiles(outputs, tile.columns),),
        *(x, weight, matrix.bias, out, rows),
        INPUTS=inputs,
        OUTPUTS=outputs,
        LAYOUT=layout,
        GATED=gated,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
