"""The operations that models are written against, and that each back end supplies.

A back end chooses what its activations, matrices and vectors are, and whether an operation runs at
once or is recorded to be replayed. So a model may pass them around, and never look inside.
"""

from typing import Generic, Protocol, TypeVar

import attrs

Rows = TypeVar("Rows")
Matrix = TypeVar("Matrix")
Vector = TypeVar("Vector")
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)


@attrs.frozen
class Attention(Generic[Vector]):
    """One layer's grouped-query attention with rotary positions."""

    layer: int
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of dimensions (i, i + head_dim / 2)."""
    sliding_window: int | None
    query_norm: Vector | None
    key_norm: Vector | None
    eps: float


class Ops(Protocol[Rows, Matrix_contra, Vector]):
    """Operations on one tick's rows. Which tokens and pages those are is the back end's to know."""

    def embed(self, table: Matrix_contra) -> Rows: ...

    def add_norm(
        self, residual: Rows, delta: Rows | None, weight: Vector, eps: float
    ) -> tuple[Rows, Rows]:
        """`residual + delta`, which may overwrite `residual`, and its RMS norm."""

    def linear(self, x: Rows, matrix: Matrix_contra) -> Rows: ...

    def gated_linear(self, x: Rows, matrix: Matrix_contra) -> Rows:
        """`silu(gate(x)) * up(x)`."""

    def attend(self, qkv: Rows, attention: Attention[Vector]) -> Rows:
        """Norm and rotate queries and keys, store keys and values, and attend to the cache."""

    def keep_outputs(self, x: Rows) -> Rows:
        """Only the rows that need logits."""
