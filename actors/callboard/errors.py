"""Errors, split by whose fault they are."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from callboard_runtime.errors import CallboardError, InvalidRequest, ModelError
from callboard_runtime.scheduling.reports import AbortCode

if TYPE_CHECKING:
    from callboard.results import Result

__all__ = [
    "Aborted",
    "CallboardError",
    "EngineFailed",
    "InvalidRequest",
    "ModelError",
    "Overloaded",
    "RuntimeClosed",
]


class Overloaded(CallboardError):
    """`max_waiting` requests are waiting already. This one was not admitted."""


class RuntimeClosed(CallboardError):
    """The runtime, or the session, was used after its block had ended."""


class EngineFailed(CallboardError):
    """Ticks kept failing, and `__cause__` says how. Admission is closed until a `reset()`."""


class Aborted(CallboardError):
    """Someone other than its caller ended the request, so `partial` is not a whole answer.

    `code` is 521 for a failed transfer, 522 for a pause, deadline, output cap, shutdown or fault of
    the request's own, 523 for non-finite numbers and 524 for a cache that was too small.
    """

    def __init__(self, code: int, reason: str, partial: Result) -> None:
        super().__init__(f"{reason} (code {int(code)})")
        self.code = int(code)
        self.reason = reason
        self.partial = partial

    @property
    def retryable(self) -> bool:
        """Whether the cause lay in resources, and not in the request or in someone's decision."""
        return self.code in (AbortCode.TRANSFER, AbortCode.CAPACITY)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.reason, self.partial)
