"""Models for testing programs that use callboard. They run under the real actors and scheduler."""

from callboard.testing.scripted import NOT_FINITE, ScriptedModel
from callboard.testing.tiny import tiny_model

__all__ = ["NOT_FINITE", "ScriptedModel", "tiny_model"]
