"""`ModelSummarizer` by itself, with no kernel around it."""

import re
from itertools import pairwise

import anyio
import pytest

from foldline.kernel import ModelSummarizer
from foldline.runtime import ModelSettings, Request, Span
from support.history import asks, numbered
from support.model import SUMMARY, Model, shown, words

pytestmark = pytest.mark.trio


async def test_each_piece_ends_with_a_message():
    events = numbered([asks(f"{words(90 + n, n)} end{n}") for n in range(40)])
    await ModelSummarizer(model := Model(window=2000))(Span(events=events, token_budget=300))
    pieces = [re.search(r"(?s)<conversation>\n(.*)</conversation>", shown(each))[1] for each in model.summaries]
    assert len(pieces) > 3
    assert all(re.fullmatch(r"(?s)\[user, event \d+\].* end\d+\s+", piece) for piece in pieces)


async def test_a_request_for_a_summary_says_so_and_drops_the_turns_settings():
    model, turn = Model(), Request([asks("Hi")], settings=ModelSettings(temperature=2), output_schema="{}")
    await ModelSummarizer(model)(Span(events=[], token_budget=300, request=turn, origin=model.name))
    [request] = model.summaries
    assert (request.purpose, request.settings, request.output_schema) == ("summary", None, None)


async def progress_of(reply, tokens):
    """The times at which progress is reported, in the first hour of summarizing `tokens`."""
    times, started = [], anyio.current_time()
    model = Model(summary=reply)
    span = Span(
        events=[],
        token_budget=300,
        request=Request([asks("Hi")]),
        request_tokens=tokens,
        origin=model.name,
        progress=lambda: times.append(anyio.current_time()),
    )
    with anyio.move_on_after(3600):
        await ModelSummarizer(model)(span)
    return [time - started for time in times]


async def test_a_model_that_reads_slowly_is_making_progress(autojump_clock):
    async def after_reading(request):
        await anyio.sleep(400)
        return SUMMARY

    times = await progress_of(after_reading, 12_000)
    assert times.count(400) >= len(SUMMARY.split())
    assert max(later - earlier for earlier, later in pairwise(times)) <= 5


@pytest.mark.parametrize(("tokens", "latest"), [(100, 10), (50_000, 600)])
async def test_a_model_that_stays_silent_is_not(autojump_clock, tokens, latest):
    assert max(await progress_of(lambda request: anyio.sleep_forever(), tokens)) <= latest
