"""The errors that the synchronous half raises. `callboard` exports them."""

from collections.abc import Iterator
from contextlib import contextmanager


class CallboardError(Exception):
    """The base of every error that callboard raises on purpose."""


class InvalidRequest(CallboardError, ValueError):
    """The caller's input was refused before admission. Nothing else was disturbed."""


class ModelError(CallboardError):
    """A checkpoint is missing, damaged or unsupported, or does not fit its device."""


@contextmanager
def as_model_error(context: str) -> Iterator[None]:
    """For handing a checkpoint's data to a library, which may reject it in any way."""
    try:
        yield
    except ModelError:
        raise
    except BaseException as error:
        # A panic in Rust is no `Exception`, and each library has a class of its own for it.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"{context}: {reason}") from error
