import random
import zlib
from contextlib import suppress

import anyio
import pytest

from foldline.kernel import NotFound
from foldline.kernel.history.index import Index, indexed_through
from foldline.kernel.history.reader import LogReader
from foldline.kernel.history.seal import seal
from foldline.kernel.history.search import catch_up_index, search
from foldline.kernel.stores import open_store
from foldline.kernel.stores.base import Rewrite
from foldline.runtime import FoldlineError, TurnStarted
from foldline.runtime.search.pages import MANIFEST
from foldline.runtime.search.query import Query
from support.history import asks, numbered, says
from support.search import found, log, write
from support.stores import _database, database, path, spec

__all__ = ["_database", "database", "log", "path", "spec"]
pytestmark = pytest.mark.anyio


def watch_pages(log):
    """A dict that follows the pages in the store."""
    write_index, stored = log.store.write_index, {}

    async def watching(session_id, through, expected, pages):
        if written := await write_index(session_id, through, expected, pages):
            stored.update(pages)
            for key in [key for key, page in pages.items() if page is None]:
                del stored[key]
        return written

    log.store.write_index = watching
    return stored


async def test_an_index_is_left_alone_until_it_lags_by_more_than_is_allowed(log):
    await write(log, *[says("word " * 200)] * 5)
    await catch_up_index(log, 10_000)
    assert await indexed_through(log) == 0
    await write(log, *[says("word " * 200)] * 10)
    await catch_up_index(log, 10_000)
    assert await indexed_through(log) == 15


def before_next(log, method, action, *, skipping=0):
    """Run `action` once, just before a later call of one of the store's methods."""
    original = getattr(log.store, method)

    async def interrupted(*arguments, **options):
        nonlocal skipping
        if (skipping := skipping - 1) < 0:
            setattr(log.store, method, original)
            await action()
        return await original(*arguments, **options)

    setattr(log.store, method, interrupted)


async def tamper(log, pages):
    manifest = (await log.store.read_index("s", [0])).get(0)
    assert await log.store.write_index("s", await log.head(), manifest, pages)


async def test_catching_up_twice_at_once_indexes_each_event_once(spec):
    logs = [LogReader(open_store(spec), "s") for _ in range(2)]
    for one in logs:
        await one.store.open()
    try:
        await write(logs[0], *[says(f"item_{n}") for n in range(1200)])
        async with anyio.create_task_group() as group:
            for one in logs * 2:
                group.start_soon(catch_up_index, one)
        assert await indexed_through(logs[1]) == (await Index.open(logs[0])).manifest.entries == 1200
        assert await found(logs[0], "item_1100") == [1101]
        await write(logs[0], says("item_1100 again"))
        assert await found(logs[1], "item_1100") == [1201, 1101]
    finally:
        for one in logs:
            await one.store.aclose()


async def test_an_index_built_bit_by_bit_stays_compact_and_answers_like_one_built_at_once(log):
    rng, stored, whole = random.Random(1), watch_pages(log), LogReader(log.store, "whole")
    words, events = [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"], []
    for size in [200, *rng.choices([1, 1, 3, 8, 40], k=60)]:
        texts = [" ".join(rng.choices(words, range(1, 27), k=rng.randint(1, 12))) for _ in range(size)]
        events += (more := [TurnStarted(), *(rng.choice([asks, says])(text) for text in texts)])
        await write(log, *more)
        await catch_up_index(log)
    manifest = (await Index.open(log)).manifest
    assert len(manifest.segments) < 10
    assert sum(key >= manifest.segment_page(0, 0).key for key in stored) == sum(one.pages for one in manifest.segments)
    await write(whole, *events)
    for query in [" ".join(rng.sample(words, rng.randint(1, 3))) for _ in range(10)]:
        assert await search(log, query) == await search(whole, query) != []


async def test_the_pages_hold_no_readable_text(log):
    stored = watch_pages(log)
    await write(log, asks("swordfish 北京烤鸭"))
    await catch_up_index(log)
    content = b"".join(map(zlib.decompress, stored.values()))
    assert len(stored) > 1
    assert not any(word.encode(code) in content for word in ("sword", "北京") for code in ("utf-8", "utf-16-le"))


async def test_whichever_page_is_lost_damaged_or_out_of_date_the_answer_stays_right(log):
    stored = watch_pages(log)
    await write(log, says("the red door"))
    await catch_up_index(log)
    earlier = dict(stored)
    await write(log, says("the blue door"))
    await catch_up_index(log)
    sound = dict(stored)
    for key, page in sound.items():
        another = next(other for other in sound.values() if other != page)
        for damaged in None, b"junk", page[:-1], page[:9] + bytes([page[9] ^ 1]) + page[10:], another, earlier.get(key):
            await tamper(log, sound | {key: damaged})
            assert await found(log, "blue door") == [2, 1]


async def test_an_index_of_another_version_is_built_again(log):
    stored = watch_pages(log)
    await write(log, says("the blue door"))
    await tamper(log, {0: zlib.compress(b"search index 0;whatever it held")})
    assert await found(log, "door") == [1]
    assert zlib.decompress(stored[0]).startswith(MANIFEST.stamp)


async def test_a_store_that_never_keeps_the_index_is_an_error_and_not_a_hang(log):
    async def refuse(*arguments):
        return False

    await write(log, says("the blue door"))
    log.store.write_index = refuse
    with pytest.raises(FoldlineError, match="search index of session 's'"):
        await found(log, "door")


async def test_a_search_goes_on_when_another_worker_merges_the_segments_under_it(log):
    async def grow():
        for n in range(4):
            await write(log, says(f"door {n}"))
            await (await Index.open(log)).extend()

    await write(log, says("the blue door"))
    await catch_up_index(log)
    before_next(log, "read_index", grow, skipping=1)
    assert await found(log, "blue") == [1]
    assert (await Index.open(log)).manifest.segments[0].stop > 1


async def test_text_that_is_redacted_while_it_is_being_indexed_stays_out_of_the_index(log):
    async def redact():
        rows, _ = seal(numbered([says("the code is hidden")]), await log.head_at(0))
        await log.store.rewrite([Rewrite("s", await log.head(), rows)])

    await write(log, says("the code is swordfish"))
    before_next(log, "write_index", redact)
    assert await found(log, "hidden") == [1]
    (key,) = Query.of("swordfish").written
    assert await (await Index.open(log)).look_up({key}) == {key: 0}


@pytest.mark.parametrize("method", ["read", "write_index"])
async def test_a_session_that_is_deleted_while_it_is_being_indexed_leaves_no_page(log, method):
    stored = watch_pages(log)
    await write(log, says("swordfish"))
    before_next(log, method, lambda: log.store.delete("s"))
    with suppress(NotFound):
        assert await found(log, "swordfish") == []
    assert not stored


async def test_indexing_that_is_cut_off_inside_a_huge_message_goes_on_from_there(log):
    async def fail():
        raise OSError("The disk is full.")

    await write(log, says("first"), says(" ".join(map(str, range(10**15, 10**15 + 45_000)))), says("last"))
    before_next(log, "write_index", fail, skipping=1)
    with pytest.raises(OSError, match="full"):
        await catch_up_index(log)
    cut_off = (await Index.open(log)).manifest
    assert (cut_off.through, cut_off.latest[0]) == (1, 2)
    assert [await found(log, query) for query in ("first", str(10**15), str(10**15 + 44_999), "last")] == [
        [1],
        [2],
        [2],
        [3],
    ]
    assert (await Index.open(log)).manifest.entries == 2 + 24
