"""An LLM inference runtime that lives inside a trio or asyncio program."""

from callboard.adapter import Adapter
from callboard.errors import (
    Aborted,
    CallboardError,
    EngineFailed,
    InvalidRequest,
    ModelError,
    Overloaded,
    RuntimeClosed,
)
from callboard.events import Delta, Event, Finished, Paused, Resumed
from callboard.model import Model, load_model
from callboard.options import Options
from callboard.request import Request
from callboard.results import Choice, Result, Statistics, Timings, Usage
from callboard.runtime import Runtime, open_runtime
from callboard.session import PreparedTurn, Session
from callboard_runtime.parts import ModelInfo
from callboard_runtime.scheduling.window import SinkWindow
from callboard_runtime.text.tools import ToolCall

__all__ = [
    "Aborted",
    "Adapter",
    "CallboardError",
    "Choice",
    "Delta",
    "EngineFailed",
    "Event",
    "Finished",
    "InvalidRequest",
    "Model",
    "ModelError",
    "ModelInfo",
    "Options",
    "Overloaded",
    "Paused",
    "PreparedTurn",
    "Request",
    "Result",
    "Resumed",
    "Runtime",
    "RuntimeClosed",
    "Session",
    "SinkWindow",
    "Statistics",
    "Timings",
    "ToolCall",
    "Usage",
    "load_model",
    "open_runtime",
]
