"""The model's operations, recorded on a tape instead of being run."""

from typing import Any

import attrs
import torch
from torch import Tensor

from callboard_runtime.backends.cuda.adapters import adapt_launch
from callboard_runtime.backends.cuda.attention import AttentionRecorder
from callboard_runtime.backends.cuda.batch import Batch
from callboard_runtime.backends.cuda.kernels import rows as kernels
from callboard_runtime.backends.cuda.kernels.delta_rule import recur
from callboard_runtime.backends.cuda.products import (
    cublas_product,
    kernel_arguments,
    suits_cublas,
    triton_product,
)
from callboard_runtime.backends.cuda.sizes import power_of_two, tiles
from callboard_runtime.backends.cuda.tape import Tape, launch
from callboard_runtime.backends.cuda.workspace import Workspace
from callboard_runtime.backends.reference_weights import TorchLinear
from callboard_runtime.models.config import Activation
from callboard_runtime.models.layout import BLOCK
from callboard_runtime.models.ops import Attention, DeltaRule
from callboard_runtime.models.stock import Site

_ROW_TILE = 1024


@attrs.define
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
    slots: Tensor | None = None  # [layers, states, value_heads, head_values]
    tape: Tape = attrs.Factory(list)
    _on_outputs: bool = False

    def embed(self, table: TorchLinear) -> Tensor:
        width = table.weight.shape[1]
        out = self.workspace.rows("residual", torch.float32, self.batch.shape.rows, width)
        weight, layout = kernel_arguments(table.weight)
        inputs = weight, self.batch.tokens, self.previous_results
        columns = min(_ROW_TILE, power_of_two(max(width, BLOCK)))
        self._by_tile(kernels.embed, inputs, out, columns, LAYOUT=layout)
        return out

    def add_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        out = self.workspace.rows("normed", weight.dtype, *residual.shape)
        columns = power_of_two(len(weight))
        self._by_tile(kernels.add_norm, (residual, delta, weight), out, columns, EPS=eps)
        return residual, out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.workspace.rows("normed product", torch.float32, *x.shape)
        self._by_tile(kernels.add_norm, (x, None, weight), out, power_of_two(len(weight)), EPS=eps)
        return out

    def linear(self, x: Tensor, matrix: TorchLinear, site: Site) -> Tensor:
        return self._product(x, matrix, site, x.dtype)

    def gated_linear(
        self, x: Tensor, matrix: TorchLinear, site: Site, activation: Activation
    ) -> Tensor:
        out = self.workspace.rows("gated", x.dtype, len(x), len(matrix.weight) // 2)
        may_fuse = activation == "silu" and not self.batch.shape.has_adapters
        if may_fuse and (self.deterministic or not suits_cublas(len(x), matrix, gated=True)):
            product = triton_product(x, matrix, out, gated=True, deterministic=self.deterministic)
            self.tape.append(product)
        else:
            # In float32 the sums are those that the fused kernel would have had.
            sums = self._product(x, matrix, site, torch.float32 if self.deterministic else x.dtype)
            self._by_tile(kernels.activate, (sums,), out, GELU=activation == "gelu")
        return out

    def gate(self, x: Tensor, logits: Tensor) -> Tensor:
        self._by_tile(kernels.gate_rows, (logits,), x)
        return x

    def recur(self, x: Tensor, rule: DeltaRule[Tensor]) -> Tensor:
        assert self.slots is not None
        net, weights = rule.sizes, (rule.convolution, rule.rates, rule.step_biases, rule.norm)
        out = self.workspace.rows("attended", x.dtype, len(x), net.value_heads * net.value_dim)
        self.tape.append(
            launch(
                recur,
                (self.batch.shape.outputs, net.value_heads),
                *(x, self.batch.runs, self.slots[rule.layer], *weights, out),
                EPS=rule.eps,
                KEY_HEADS=net.key_heads,
                HEADS=net.value_heads,
                KEY_DIM=net.key_dim,
                VALUE_DIM=net.value_dim,
                TAPS=net.taps,
                KEYS=power_of_two(net.key_dim),
                VALUES=power_of_two(net.value_dim),
                RING=power_of_two(net.taps),
                num_warps=8,
            )
        )
        return out

    def attend(self, qkv: Tensor, attention: Attention[Tensor]) -> Tensor:
        width = attention.heads * attention.head_dim
        out = self.workspace.rows("attended", qkv.dtype, len(qkv), width)
        self.tape.extend(self.attention.layer(qkv, attention, out))
        return out

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._on_outputs = True
        # Named after its source: in float32 the residual and attention's result can look alike.
        purpose = f"outputs of {x.data_ptr()}"
        out = self.workspace.rows(purpose, x.dtype, self.batch.shape.outputs, x.shape[1])
        self._by_tile(kernels.gather, (x, self.batch.output_rows), out)
        return out

    def _product(self, x: Tensor, matrix: TorchLinear, site: Site, dtype: torch.dtype) -> Tensor:
        batch, out = self.batch, self.workspace.rows("product", dtype, len(x), len(matrix.weight))
        if self.deterministic or not suits_cublas(len(x), matrix, gated=False):
            self.tape.append(triton_product(x, matrix, out, deterministic=self.deterministic))
        else:
            self.tape.append(cublas_product(x, matrix, out))
        if batch.shape.has_adapters:
            groups = batch.output_groups if self._on_outputs else batch.row_groups
            self.tape.append(adapt_launch(x, site, groups, out, self.workspace))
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
