import pytest


@pytest.fixture
def anyio_backend():
    """Text and grammars never meet the event loop. A test that does asks for both by name."""
    return "trio"
