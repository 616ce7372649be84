"""A session's log in a store of its own, to write to and search."""

import pytest

from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.seal import seal
from foldline.kernel.history.search import search
from foldline.kernel.stores import open_store
from support.history import numbered


@pytest.fixture
async def log():
    store = open_store(":memory:")
    await store.open()
    yield LogReader(store, "s")
    await store.aclose()


async def write(log, *events):
    head = await log.head()
    await log.store.append(log.session_id, head, *seal(numbered(events, head.count + 1), head))


async def found(log, query, limit=5, **options):
    return [hit.seq for hit in await search(log, query, limit, **options)]
