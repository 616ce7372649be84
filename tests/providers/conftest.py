import anyio
import anyio.lowlevel
import pytest

from support.fake_calls import FAKES


@pytest.fixture(params=FAKES, ids=lambda fake: fake.provider_class.__name__)
def fake_class(request):
    return request.param


@pytest.fixture
def waits(monkeypatch):
    """The backoffs that were asked for. None of them takes any time."""
    asked = []

    async def record(seconds):
        asked.append(seconds)
        await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(anyio, "sleep", record)
    return asked
