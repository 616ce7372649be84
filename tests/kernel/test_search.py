import json
import re

import anyio
import pytest

from foldline.kernel.history.reader import LogReader, seal
from foldline.kernel.history.search import catch_up_index, search
from foldline.kernel.stores.sqlite.store import SQLiteStore
from foldline.kernel.tools.recall import read_page, search_page
from foldline.runtime import TurnStarted, count_tokens
from support.history import asks, numbered, says, uses

pytestmark = pytest.mark.anyio


@pytest.fixture
async def log():
    store = SQLiteStore(":memory:")
    await store.open()
    yield LogReader(store, "s")
    await store.aclose()


async def write(log, *events):
    head = await log.head()
    await log.store.append(log.session_id, head, *seal(numbered(events, head.count + 1), head))


async def found(log, query, limit=5):
    return [hit.seq for hit in await search(log, query, limit)]


FINDABLE = {
    "see /srv/app/billing/invoice_v2.py:40": ["/srv/app/billing/invoice_v2.py", "billing/invoice_v2", "invoice"],
    r"saved to C:\temp\notes\report.docx": [r"C:\temp\notes\report.docx", "temp/notes", "report.docx"],
    "call parseHTTPResponse()": ["parseHTTPResponse", "parsehttpresponse", "HTTPResponse", "parse response"],
    "MAX_RETRY_COUNT = 3": ["MAX_RETRY_COUNT", "retry_count", "maxRetryCount"],
    "job 3f2b8c1e-77aa-4c0d-9e21-0b5d6f7a8c90": ["3f2b8c1e-77aa-4c0d-9e21-0b5d6f7a8c90", "3f2b8c1e"],
    "Réunion à Zürich, Hauptstraße": ["zurich", "Zu\u0308rich", "REUNION", "hauptstrasse"],
    "客户要求退款，订单号AB1234已取消": ["退款", "款", "AB1234", "订单号AB1234", "ＡＢ１２３４", "退款的订单"],
    "東京タワーのチケット": ["タワー", "東京", "ﾁｹｯﾄ"],
    "서울에서 회의": ["서울"],
    "จองโรงแรมที่เชียงใหม่": ["โรงแรม"],
    "मुझे हिन्दी पसंद है": ["हिन्दी"],
    "Перевод отправлен": ["перевод"],
    json.dumps({"city": "北京", "log": "first\nsecondline"}): ["北京", "secondline"],
    "\x1b[31mtest_checkout\x1b[0m failed": ["test_checkout"],
    "two refunds were issued": ["refund", '"were issued"'],
}


async def test_paths_identifiers_and_every_script_can_be_found(log):
    await write(log, *map(says, FINDABLE))
    for seq, (text, queries) in enumerate(FINDABLE.items(), 1):
        for query in queries:
            assert (await found(log, query))[:1] == [seq], (text, query)


async def test_any_query_is_just_text(log):
    await write(log, says("cats AND dogs"), says("cats"), says("NEAR(a b) col:x"))
    assert await found(log, "cats AND") == [1, 2]
    assert await found(log, "NEAR(a b") == [3]
    for query in ["", " ", '"', "*", "^", "(", "\0", "\ud800", "\\ud800", "'; DROP TABLE events; --", "zz " * 50_000]:
        assert await found(log, query) == []


async def test_the_phrase_comes_first_then_all_words_then_the_rarest(log):
    await write(log, says("the blue door"), says("a door, the blue one"), says("blue"), *[says("the door")] * 30)
    assert await found(log, "the blue door", 3) == [1, 2, 3]


async def test_an_old_match_is_found_behind_many_that_only_share_its_words(log):
    await write(log, says("the blue door in src/app/main.py"))
    await write(log, *[says(f"door the blue {n}") for n in range(150)], *[says("src app main py")] * 1100)
    assert await found(log, "the blue door", 1) == [1]
    assert await found(log, "app/main.py", 1) == [1]


async def test_a_hit_is_the_passage_around_the_match(log):
    text = "Größe ﬁller " * 5000 + "the Code is 7731 " + "filler " * 5000
    await write(log, *uses("fetch", text))
    for query in ("Code is 7731", "code IS 7731", "7731 code"):
        (hit,) = await search(log, query)
        assert (hit.seq, hit.role) == (2, "tool")
        assert "the Code is 7731" in hit.text
        assert len(hit.text) < 400
        assert text[hit.offset :].startswith(hit.text)


async def test_arguments_are_searched_as_the_tool_received_them(log):
    await write(log, *uses("write", rows=[{"body": 'one\nsay "héllo"'}]))
    (hit,) = await search(log, 'say "héllo"')
    assert 'one\nsay "héllo"' in hit.text


async def test_earlier_recalls_are_not_found_again(log):
    await write(log, asks("the code is KX_9"), *uses("search_history", "KX_9", query="KX_9"))
    await write(log, *uses("read_history", "the code is KX_9"))
    assert await found(log, "KX_9") == [1]


async def test_what_the_user_said_comes_first_and_repeats_last(log):
    await write(log, asks("use KX_9"), says("KX_9 was refused"), *[says("KX_9 pending")] * 10)
    assert await found(log, "KX_9", 3) == [1, 12, 2]


async def test_catching_up_twice_at_once_indexes_each_event_once(log):
    await write(log, *[says(f"item_{n}") for n in range(1200)])
    async with anyio.create_task_group() as group:
        group.start_soon(catch_up_index, log)
        group.start_soon(catch_up_index, log)
    assert await log.store.indexed("s") == 1200
    assert await log.store.find("s", ["item_1100"], 5) == [1101]
    await write(log, says("item_1100 again"))
    assert await found(log, "item_1100") == [1201, 1101]


async def test_a_search_reads_no_more_of_a_longer_log(log):
    read, rows = log.store.read, []

    async def counting(*arguments):
        rows.extend(page := await read(*arguments))
        return page

    log.store.read = counting
    costs = []
    for size in (400, 1600):
        await write(log, *[says(f"common words {n}") for n in range(size)])
        await catch_up_index(log)
        rows.clear()
        await search(log, "words common")
        await search(log, "common absent")
        costs.append(len(rows))
    assert 0 < costs[1] <= costs[0]


@pytest.mark.parametrize("tokens", [100, 1500])
async def test_a_page_of_hits_fits_and_shows_the_match(log, tokens):
    await write(log, *[says(f"{'鬱蒼たる森' * 60} KX_9 番{n} {'鬱蒼たる森' * 60}") for n in range(20)])
    page = await search_page(log, "KX_9", tokens)
    assert count_tokens(page) <= tokens
    assert page.count("KX_9") == page.count("seq=") > 0
    assert "read_history" in page
    assert "Nothing matches" in await search_page(log, "absent", tokens)


@pytest.mark.parametrize("tokens", [100, 1500])
async def test_following_the_pages_gives_back_every_character(log, tokens):
    long = "".join(f"{n}番目の行 🙂;" for n in range(600))
    await write(log, TurnStarted(), asks("first"), *uses("t" * 300, long), *[TurnStarted()] * 50, says("last"))
    place, text = (1, 0), ""
    while place:
        page = await read_page(log, *map(int, place), tokens)
        assert count_tokens(page) <= tokens
        body, _, footer = page.rpartition("\n")
        text += re.sub(r"\n?\[#\d+ [^\n]*\]\n", "", body)
        place = re.findall(r"\d+", footer)
    assert text == f"first[call {'t' * 300}]{long}last"
    assert footer == "[End of history.]"


async def test_a_place_that_does_not_exist_is_refused_with_the_range(log):
    await write(log, says("hello"))
    for seq in (0, 2):
        with pytest.raises(ValueError, match="events 1 to 1"):
            await read_page(log, seq, 0, 100)
    for offset in (-1, 6):
        with pytest.raises(ValueError, match="from 0 to 5"):
            await read_page(log, 1, offset, 100)
