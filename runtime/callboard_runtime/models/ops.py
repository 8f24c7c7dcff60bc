"""The operations that models are written against, and that each back end supplies.

A back end chooses what its activations, matrices and vectors are, and whether an operation runs at
once or is recorded to be replayed. So a model may pass them around, and never look inside.
"""

import math
from typing import Generic, Protocol, TypeVar

import attrs

from callboard_runtime.models.config import Activation, DeltaNetConfig
from callboard_runtime.models.stock import Site

UNIT_EPS = 1e-6
"""Added to a squared length, before a vector is scaled to unit length."""
GELU_SLOPE, GELU_BEND = 2 * math.sqrt(2 / math.pi), 0.044715
"""`gelu(x) = x * sigmoid(GELU_SLOPE * (x + GELU_BEND * x**3))`."""

Rows = TypeVar("Rows")
Vector = TypeVar("Vector")
Matrix_contra = TypeVar("Matrix_contra", contravariant=True)


@attrs.frozen
class Attention(Generic[Vector]):
    """One layer's grouped-query attention with rotary positions."""

    layer: int
    """Counted among the attention layers."""
    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of dimensions (i, i + head_dim / 2)."""
    sliding_window: int | None
    query_norm: Vector | None
    key_norm: Vector | None
    eps: float
    only_outputs: bool = False
    """Whether a back end may skip the queries of rows that are not among the tick's outputs."""


@attrs.frozen
class DeltaRule(Generic[Vector]):
    """One layer's causal convolution, gated delta rule (arXiv 2412.06464) and gated norm.

    For each token and value head, with `q` and `k` of unit length and a matrix `S` as the state:

        S *= exp(rate * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = rms_norm(q @ S / sqrt(key_dim)) * silu(z)
    """

    layer: int
    """Counted among the recurrent layers."""
    sizes: DeltaNetConfig
    convolution: Vector  # [taps * channels], the oldest token's weights first
    rates: Vector
    step_biases: Vector
    norm: Vector
    eps: float


class Ops(Protocol[Rows, Matrix_contra, Vector]):
    """Operations on one tick's rows. Which tokens and pages those are is the back end's to know."""

    def embed(self, table: Matrix_contra) -> Rows: ...

    def add_norm(
        self, residual: Rows, delta: Rows | None, weight: Vector, eps: float
    ) -> tuple[Rows, Rows]:
        """`residual + delta`, which may overwrite `residual`, and its RMS norm."""

    def norm(self, x: Rows, weight: Vector, eps: float) -> Rows:
        """The RMS norm of a product, fit to be a `delta`. It may overwrite `x`."""

    def linear(self, x: Rows, matrix: Matrix_contra, site: Site) -> Rows:
        """A product, and on top of it what each row's adapter has for `site`."""

    def gated_linear(
        self, x: Rows, matrix: Matrix_contra, site: Site, activation: Activation
    ) -> Rows:
        """`activation(gate(x)) * up(x)`."""

    def gate(self, x: Rows, logits: Rows) -> Rows:
        """`x * sigmoid(logits)`, of what attention gave and a product. It may overwrite `x`."""

    def recur(self, x: Rows, rule: DeltaRule[Vector]) -> Rows:
        """Take each sequence's state through its rows, which hold q, k, v, z, b and a."""

    def attend(self, qkv: Rows, attention: Attention[Vector]) -> Rows:
        """Norm and rotate queries and keys, store keys and values, and attend to the cache."""

    def keep_outputs(self, x: Rows) -> Rows:
        """Only the rows that need logits."""
