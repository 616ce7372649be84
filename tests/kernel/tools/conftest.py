import pytest


@pytest.fixture
def anyio_backend():
    """Reading signatures and values is the same on every event loop. The tests of cancellation and MCP ask for both."""
    return "asyncio"
