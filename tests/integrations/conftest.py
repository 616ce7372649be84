import pytest

from foldline.kernel import RuntimeKernel
from support.frameworks import QUIET


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def kernel():
    async with RuntimeKernel(store=":memory:") as kernel:
        yield kernel
