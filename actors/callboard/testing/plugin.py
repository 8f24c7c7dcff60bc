"""Fixtures for pytest, which finds them by itself. They work with pytest-trio and with anyio."""

from collections.abc import AsyncIterator

import pytest

import callboard
from callboard import testing


@pytest.fixture
def scripted_model() -> testing.ScriptedModel:
    """Call its `script` method to set the replies, or override this fixture."""
    return testing.ScriptedModel()


@pytest.fixture
async def scripted_runtime(
    scripted_model: testing.ScriptedModel,
) -> AsyncIterator[callboard.Runtime]:
    """An open runtime on `scripted_model`."""
    async with callboard.open_runtime(scripted_model) as runtime:
        yield runtime


@pytest.fixture(scope="session")
def tiny_model() -> callboard.Model:
    """A real model with random weights."""
    return testing.tiny_model()


@pytest.fixture
async def tiny_runtime(tiny_model: callboard.Model) -> AsyncIterator[callboard.Runtime]:
    """An open runtime on `tiny_model`."""
    async with callboard.open_runtime(tiny_model) as runtime:
        yield runtime
