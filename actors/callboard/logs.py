"""Structured logs. They carry counts, labels and causes, and never a prompt or a reply."""

import logging
from typing import Literal

import structlog

_standard = logging.getLogger("callboard")
_standard.addHandler(logging.NullHandler())
_through_standard = structlog.wrap_logger(
    _standard, processors=[structlog.processors.KeyValueRenderer(key_order=["event"])]
)


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    # Left unconfigured, structlog would print everything to stdout.
    if structlog.is_configured():
        getattr(structlog.get_logger("callboard"), level)(event, **fields)
    elif _standard.isEnabledFor(getattr(logging, level.upper())):
        getattr(_through_standard, level)(event, **fields)
