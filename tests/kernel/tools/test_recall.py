import re

import pytest
from msgspec.structs import replace

from foldline.kernel.tools.recall import read_page, search_page
from foldline.runtime import TurnStarted, count_tokens
from foldline.runtime.log.events import Rewound
from support.history import asks, says, uses
from support.search import log, write

__all__ = ["log"]
pytestmark = pytest.mark.anyio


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


async def test_the_model_is_told_who_spoke_and_when(log):
    await write(log, *(replace(event, at=1_700_000_000_000) for event in [asks("KX_1"), *uses("fetch", "KX_2")]))
    assert "seq=1 offset=0 (user, Tue 2023-11-14 22:13 UTC): KX_1" in await search_page(log, "KX_1", 500)
    assert "(tool fetch, Tue 2023-11-14 22:13 UTC): KX_2" in await search_page(log, "KX_2", 100)
    assert "[#3 tool fetch result, Tue 2023-11-14 22:13 UTC]\nKX_2" in await read_page(log, 1, 0, 500)


async def test_the_model_can_neither_find_nor_read_what_was_rewound(log):
    await write(log, says("kept"), *[asks("withdrawn")] * 100, Rewound(first=2), says("later"))
    assert "Nothing matches" in await search_page(log, "withdrawn", 500)
    assert await read_page(log, 1, 0, 500) == "[#1 assistant]\nkept\n[#103 assistant]\nlater\n[End of history.]"
    with pytest.raises(ValueError, match="Event 50 was taken back"):
        await read_page(log, 50, 0, 500)
