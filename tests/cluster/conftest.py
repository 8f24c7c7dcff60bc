import pytest
from anyio.from_thread import start_blocking_portal


@pytest.fixture(scope="session")
def local_ray():
    """Keeps one Ray up, so that each cluster need not start its own."""
    from callboard.cluster.connection import connection

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(connection.held()):
        yield
