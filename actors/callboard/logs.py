"""Structured logs. They carry counts, labels and causes, and never a prompt or a reply."""

import logging
import sys
from typing import Literal

_standard = logging.getLogger("callboard")
_standard.addHandler(logging.NullHandler())


def log(level: Literal["debug", "info", "warning", "error"], event: str, **fields: object) -> None:
    # structlog takes a tenth of a second to import, and a program that configured it has done so.
    if "structlog" in sys.modules:
        import structlog

        if structlog.is_configured():  # Left unconfigured, it would print everything to stdout.
            getattr(structlog.get_logger("callboard"), level)(event, **fields)
            return
    if _standard.isEnabledFor(getattr(logging, level.upper())):
        pairs = {"event": event, **fields}.items()
        getattr(_standard, level)(" ".join(f"{key}={value!r}" for key, value in pairs))
