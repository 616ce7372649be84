import os
from pathlib import Path

import pytest


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        _setting("FOLDLINE_SLOW")


def _setting(name):
    return os.environ.get(name) or pytest.skip(f"{name} is not set")


@pytest.fixture(scope="session")
def corpus():
    return Path(_setting("FOLDLINE_CORPUS"))


@pytest.fixture(scope="session")
def llama_url():
    """The base URL, ending in /v1, of a llama.cpp server with a window of 2,048 tokens."""
    return _setting("FOLDLINE_LLAMA_URL")


@pytest.fixture(scope="session")
def postgres_url():
    """The URL of a PostgreSQL server on which the tests may create databases."""
    return _setting("FOLDLINE_POSTGRES_URL")
