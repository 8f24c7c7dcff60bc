"""The model's operations, recorded on a tape instead of being run."""

from typing import Any

import attrs
import torch
from torch import Tensor

from callboard_runtime.backends.cuda.attention import AttentionRecorder
from callboard_runtime.backends.cuda.batch import Batch
from callboard_runtime.backends.cuda.kernels import rows as kernels
from callboard_runtime.backends.cuda.products import (
    cublas_product,
    kernel_arguments,
    suits_cublas,
    triton_product,
)
from callboard_runtime.backends.cuda.sizes import power_of_two, tiles
from callboard_runtime.backends.cuda.tape import Tape, launch
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.models.blocks import BLOCK
from callboard_runtime.models.ops import Attention
from callboard_runtime.models.weights import Linear

_ROW_TILE = 1024


@attrs.frozen
class RecordingOps:
    """Each kind of operation has one buffer for each width, which its next use overwrites.

    Padding rows go through the row kernels and the products with whatever they hold. Rows never
    mix there, and attention leaves them out.
    """

    batch: Batch
    previous_results: Tensor
    attention: AttentionRecorder
    workspace: Workspace
    deterministic: bool
    tape: Tape = attrs.Factory(list)

    def embed(self, table: Linear) -> Tensor:
        width = table.weight.shape[1]
        out = self.workspace.rows("residual", torch.float32, self.batch.shape.rows, width)
        weight, layout = kernel_arguments(table.weight)
        inputs = weight, self.batch.tokens, self.previous_results
        columns = min(_ROW_TILE, power_of_two(max(width, BLOCK)))
        self._by_tile(kernels.embed, inputs, out, columns, LAYOUT=layout)
        self.tape.append(self.attention.locate_rows())
        return out

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out = self.workspace.rows("normed", weight.dtype, *residual.shape)
        columns = power_of_two(len(weight))
        self._by_tile(kernels.add_norm, (residual, delta, weight), out, columns, EPS=eps)
        return residual, out

    def linear(self, x: Tensor, matrix: Linear) -> Tensor:
        out = self.workspace.rows("product", x.dtype, len(x), len(matrix.weight))
        if self.deterministic or not suits_cublas(len(x), matrix, gated=False):
            self.tape.append(triton_product(x, matrix, out, deterministic=self.deterministic))
        else:
            self.tape.append(cublas_product(x, matrix, out))
        return out

    def gated_linear(self, x: Tensor, matrix: Linear) -> Tensor:
        out = self.workspace.rows("gated", x.dtype, len(x), len(matrix.weight) // 2)
        if self.deterministic or not suits_cublas(len(x), matrix, gated=True):
            product = triton_product(x, matrix, out, gated=True, deterministic=self.deterministic)
            self.tape.append(product)
        else:
            self._by_tile(kernels.activate, (self.linear(x, matrix),), out)
        return out

    def attend(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        width = attention.heads * attention.head_dim
        out = self.workspace.rows("attended", qkv.dtype, len(qkv), width)
        self.tape.extend(self.attention.layer(qkv, attention, out))
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        # Named after its source: in float32 the residual and attention's result can look alike.
        purpose = f"outputs of {x.data_ptr()}"
        out = self.workspace.rows(purpose, x.dtype, self.batch.shape.outputs, x.shape[1])
        self._by_tile(kernels.gather, (x, self.batch.output_rows), out)
        return out

    def _by_tile(
        self,
        kernel: Any,
        inputs: tuple[Tensor | None, ...],
        out: Tensor,
        columns: int | None = None,
        **constants: object,
    ) -> None:
        rows, width = out.shape
        columns = columns or min(_ROW_TILE, power_of_two(width))
        tile_rows = max(1, _ROW_TILE // columns)
        self.tape.append(
            launch(
                kernel,
                (tiles(rows, tile_rows), tiles(width, columns)),
                *(*inputs, out, rows),
                **constants,
                WIDTH=width,
                ROWS=tile_rows,
                COLUMNS=columns,
                num_warps=min(16, max(4, columns // 256)),
            )
        )
