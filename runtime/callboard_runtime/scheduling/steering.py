"""The one form in which every penalty, bias, ban and grammar reaches a back end's sampler."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import attrs

if TYPE_CHECKING:
    from array import array


@attrs.define
class Edits:
    """Changes to single logits, at most one a token.

    A logit `x` becomes `x / scale + shift` if it is positive, and else `x * scale + shift`.
    """

    tokens: array[int]
    scales: array[float]
    shifts: array[float]


@attrs.define
class Steering:
    """What to do to one output's logits before drawing from them, in this order.

    Logprobs are taken first, and see none of it.
    """

    logits: Any = None
    """A float32 CPU tensor to use in place of the model's."""
    edits: Edits | None = None
    mask: bytes | None = None
    """Bit `t % 8` of byte `t // 8` allows token `t`. It is `mask_bytes(vocab_size)` long."""


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 32) * 4


def allows(mask: bytes | bytearray | None, token: int) -> bool:
    return mask is None or bool(mask[token >> 3] >> (token & 7) & 1)


class Guide(Protocol):
    """Steers one sequence by what it has drawn so far. Only the engine calls it."""

    def steer(self, drafts: list[int], logits: Callable[[], Any]) -> list[Steering]:
        """The steering for the next token, and for the one after each of `drafts`."""

    def advance(self, tokens: list[int]) -> int | None:
        """Follow drawn tokens. If a grammar ends among them, return how many it took."""
