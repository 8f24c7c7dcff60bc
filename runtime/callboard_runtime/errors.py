"""The errors that the synchronous half raises. `callboard` exports them."""


class CallboardError(Exception):
    """The base of every error that callboard raises on purpose."""


class InvalidRequest(CallboardError, ValueError):
    """The caller's input was refused before admission. Nothing else was disturbed."""


class ModelError(CallboardError):
    """A checkpoint is missing, damaged or unsupported, or does not fit its device."""
