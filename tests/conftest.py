import pytest

import callboard
from tests.support import SMOL


@pytest.fixture(params=["trio", "asyncio"])
def anyio_backend(request):
    """Every test that is marked `anyio` runs on both event loops."""
    return request.param


@pytest.fixture(scope="session")
def smol():
    return callboard.load_model(SMOL, device="cpu")
