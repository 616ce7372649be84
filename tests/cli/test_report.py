"""The report: its figures, and the page in a browser."""

import io
import json
import re
import shlex
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from msgspec.structs import replace

from foldline.cli.report import Subject, trace, write_report
from foldline.kernel import Audit, RuntimeKernel
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    ResultsPruned,
    Text,
    Usage,
    UserMessage,
    estimate_next_request_tokens,
)
from foldline.runtime.log.events import ThinkingDropped

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)
HOSTILE = '</script></pre><img src=x onerror="window.hit=1"><script>window.hit=1</script><!--{{ 7*7 }}'


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or pytest.skip("there is no chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=FLAGS.split())


@pytest.fixture
def foldline(foldline):
    """Playwright keeps an event loop running in this thread, so commands run in another."""
    with ThreadPoolExecutor(1) as pool:
        yield lambda *arguments, **options: pool.submit(foldline, *arguments, **options).result()


@pytest.fixture
def report(browser, foldline, tmp_path):
    """Opens a session's report, which must log nothing and fetch nothing but itself."""
    url, noise = (tmp_path / "r.html").as_uri(), []
    page = browser.new_page()
    page.on("console", lambda message: noise.append(message.text))
    page.on("pageerror", noise.append)
    page.on("request", lambda request: request.url == url or noise.append(request.url))

    def open_(session="s", code=0):
        foldline("report", session, "-o", "r.html", code=code)
        page.goto(url)
        return page

    yield open_
    page.close()
    assert noise == []


def test_one_pass_agrees_with_rebuilding_each_context(foldline):
    foldline("demo", "--store", "foldline.db")

    async def compare():
        async with RuntimeKernel(store="foldline.db") as kernel:
            log = await kernel.read_events("demo")
            bare = [replace(e, usage=Usage()) if isinstance(e, AssistantMessage) else e for e in log]
            history = trace(bare)
            for step in history.steps:
                seen = await kernel.read_context("demo", step.asked_at)
                assert step.tokens == estimate_next_request_tokens(
                    seen.messages, instructions=seen.instructions, tools=seen.tools, use_usage=False
                )
                assert (step.window, step.marks, step.estimated) == (seen.context_window, seen.marks, True)
            return log, history

    with ThreadPoolExecutor(1) as pool:
        log, history = pool.submit(anyio.run, compare).result()
    replies = [event for event in log if isinstance(event, AssistantMessage)]
    assert [step.tokens for step in trace(log).steps] == [reply.usage.input_tokens for reply in replies]
    folds = [shrink for shrink in history.shrinks if isinstance(shrink.event, CheckpointRecorded)]
    covered = [seq for fold in folds for seq in fold.replaced]
    assert covered == list(range(1, folds[-1].event.checkpoint.coverage.boundary + 1))
    pruned = [seq for shrink in history.shrinks if isinstance(shrink.event, ResultsPruned) for seq in shrink.replaced]
    assert {log[seq - 1].type for seq in pruned} == {"tool_result"}


def test_a_reply_with_no_usage_is_sized_from_the_one_before():
    def said(seq, kind, text, **more):
        return kind((Text(text),), seq=seq, **more)

    log = [said(1, UserMessage, "word " * 5000), said(2, AssistantMessage, "a", usage=Usage(100))]
    log += [said(3, UserMessage, "b"), said(4, AssistantMessage, "c")]
    assert 100 < trace(log).steps[1].tokens < 130


def test_the_page_works_by_keyboard(foldline, report):
    foldline("demo", "--store", "foldline.db")
    page = report("demo")
    assert "Verified" in page.inner_text("#audit")
    fold = page.locator(".shrink[open]")
    fold.locator(".event").first.wait_for()
    for text in ("during a turn", "## Goal", "Ledger", "kept word for word", "result of read_file"):
        assert text in fold.inner_text()
    page.focus("#chart")
    for key in ("Home", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#readout").startswith("Step 2:")
    assert "read_file" in page.inner_text(".event:focus")
    page.keyboard.press("/")
    page.keyboard.type("what is the VALUE")
    page.select_option("#kind", "user")
    assert page.inner_text("#found").startswith("1 of")
    assert page.inner_text("#events mark") == "what is the value"
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.press("#theme", "Enter")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_hostile_markup_is_text(foldline, imported, orders, report):
    call = {"id": "x", "function": {"name": HOSTILE, "arguments": HOSTILE}}
    imported([*orders, {"role": "user", "content": HOSTILE}, {"role": "assistant", "tool_calls": [call]}])
    foldline("compact", "s")
    foldline("fork", "s", HOSTILE)
    page = report(HOSTILE)
    page.fill("#search", HOSTILE)
    assert page.inner_text("h1") == page.inner_text("#events mark") == HOSTILE
    assert HOSTILE in page.inner_text("pre.pane")
    assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [None, 0, 2]


def test_every_event_can_be_reached_from_a_page_of_them(imported, orders, report):
    imported(orders)
    page = report()
    assert page.locator("#events .event").count() == 50
    page.click("#events .more")
    assert page.locator("#events .event").count() == 80
    assert "about" in page.inner_text("#readout")


def test_a_damaged_log_is_reported_up_to_the_damage(imported, orders, damage, report):
    imported(orders)
    damage(b"order-0?", b"order-X?")
    assert "damaged at event 1" in report(code=4).inner_text("#audit")
    damage(b"order-X?", b"order-0?")
    damage(b"order-2?", b"order-X?")
    assert report(code=4).inner_text("#found") == "8 of 8 events"


def test_a_damaged_log_gives_its_real_size_and_claims_nothing_of_later_folds(
    foldline, imported, orders, damage, report
):
    imported(orders)
    foldline("compact", "s")
    damage(b"order-2?", b"order-X?")
    page = report(code=4)
    assert re.search(r"8\d events, of which 8 can be shown", page.inner_text("header"))
    assert "no fold before the damage" in page.inner_text("#folds")
    assert "Nothing has been folded" not in page.inner_text("body")


def reading(*paths):
    """A call and a result for each path. The last one fails."""
    for path in paths:
        call = {"id": "c", "function": {"name": "read", "arguments": json.dumps({"files": [{"path": path}]})}}
        yield {"role": "assistant", "tool_calls": [call]}
        yield {"role": "tool", "tool_call_id": "c", "content": "text", "is_error": path == paths[-1]}


def test_a_result_shows_and_is_found_by_the_arguments_of_its_call(imported, report):
    paths = "chain.py", "résumé.md", r"C:\src\main.py"
    imported(list(reading(*paths)))
    page = report()
    page.select_option("#kind", "result")
    assert page.inner_text("#found") == "3 of 6 events"
    for path in paths:
        page.fill("#search", path)
        assert (page.inner_text("#found"), page.inner_text("#events .call mark")) == ("1 of 6 events", path)
    page.select_option("#kind", "assistant")
    assert page.inner_text("#found") == "1 of 6 events"


def in_sight(locator):
    """Whether the element's top is on the screen, and not scrolled out of its pane."""
    return locator.evaluate("""(it) => {
        const { left, top } = it.getBoundingClientRect();
        return it.contains(document.elementFromPoint(left + 8, top + 8));
    }""")


def test_folded_leads_to_the_event_in_its_fold(foldline, imported, orders, report):
    imported(orders)
    foldline("compact", "s")
    page = report()
    page.fill("#search", "parcel_17")
    page.click("#events a.tag")
    assert "parcel_17" in page.inner_text(".replaced .event:focus")
    assert in_sight(page.locator(".event:focus"))


def test_a_request_that_was_carried_through_folds_leads_to_the_one_that_let_it_go(foldline, report):
    foldline("demo", "--store", "foldline.db")
    foldline("compact", "demo")
    log = foldline("show", "demo", "--json").json
    request = next(event["seq"] for event in log if "Read these files" in str(event.get("parts")))
    folds = [(event["seq"], event["checkpoint"].get("carried", ())) for event in log if "checkpoint" in event]
    assert request in folds[0][1]
    page = report("demo")
    page.click(f'#events [data-seq="{request}"] a.tag')
    let_go = next(seq for seq, carried in folds if request not in carried)
    assert "Read these files" in page.inner_text(f"#shrink-{let_go} .event:focus")


@pytest.mark.parametrize("link", ["a:first-child", "a.tag"])
def test_back_returns_to_the_search_the_filter_and_the_place(foldline, imported, orders, report, link):
    imported(orders * 3)
    foldline("compact", "s")
    page = report()
    page.fill("#search", "parcel")
    page.select_option("#kind", "result")
    page.click("#events .more")
    hit = page.locator('#events [data-seq="219"]')
    hit.scroll_into_view_if_needed()
    before = hit.bounding_box()["y"]
    hit.locator(link).click()
    page.go_back()
    page.wait_for_selector('#events [data-seq="219"]:focus')
    assert (page.input_value("#search"), page.input_value("#kind")) == ("parcel", "result")
    assert (page.locator("#events .event").count(), hit.bounding_box()["y"]) == (60, pytest.approx(before, abs=2))


def test_show_less_keeps_the_place(imported, orders, report):
    imported([*orders[:20], {"role": "user", "content": "a line\n" * 500}, *orders])
    button = report().locator('[data-seq="21"] button')
    button.click()
    button.scroll_into_view_if_needed()
    before = button.bounding_box()["y"]
    button.click()
    assert button.bounding_box()["y"] == pytest.approx(before, abs=2)


def test_a_picked_steps_command_stays_put_and_runs_anywhere(foldline, report, tmp_path, monkeypatch):
    foldline("demo", "--store", "foldline.db")
    foldline("fork", "demo", "--", "-my demo")
    foldline("report", "-o", "dashed.html", "--", "-my demo")
    page = report("demo")
    page.click("#chart", position={"x": 300, "y": 200})
    command, readout = page.inner_text("#command"), page.inner_text("#readout")
    page.hover("#chart", position={"x": 900, "y": 250})
    assert (page.inner_text("#command"), page.inner_text("#readout")) == (command, readout)
    assert page.text_content("#chart .hint").startswith("Step") and page.text_content("#chart .hint") != readout
    assert page.locator("#marks dt").all_inner_texts() == ["window", "high", "soft", "low"]
    (tmp_path / "dashed.html").replace(tmp_path / "r.html")
    page.reload()
    monkeypatch.chdir(tmp_path.parent)
    for words in map(shlex.split, (command, page.inner_text("#command"))):
        assert f"After event {words[words.index('--at') + 1]}:" in foldline(*words[1:]).err


def pi(id, parent, role, text, tokens=0):
    message = {"role": role, "content": text, "usage": {"input": tokens}}
    return {"type": "message", "id": id, "parentId": parent, "message": message}


def test_another_programs_summary_stands_beside_what_it_replaced(foldline, imported, report):
    summary = {"type": "compaction", "id": "s", "parentId": "d", "summary": "Oars counted", "firstKeptEntryId": "c"}
    imported(
        [
            *(pi("a", None, "user", "Count the oars"), pi("b", "a", "assistant", "Six", 500)),
            *(pi("c", "b", "user", "And boats?"), pi("d", "c", "assistant", "Two", 900)),
            *(summary, pi("e", "s", "user", "Thanks"), pi("f", "e", "assistant", "Welcome", 200)),
        ]
    )
    assert "Oars counted" not in foldline("context", "s").out
    page = report()
    assert page.inner_text(".line.imported") == "pi compacted events 1-2: 900 → 200 tokens"
    page.wait_for_selector(".replaced .event")
    assert page.locator(".replaced .body").all_inner_texts() == ["Count the oars", "Six"]
    assert (page.inner_text("pre.pane"), page.locator("#chart .sign.imported").count()) == ("Oars counted", 1)
    assert "Nothing has been folded" not in page.inner_text("body")


def test_rewound_events_are_shown_as_taken_back(foldline, imported, report):
    imported(
        [
            *(pi("a", None, "user", "Start"), pi("b", "a", "assistant", "Ready")),
            *(pi("c", "b", "user", "Plan A " * 500), pi("d", "c", "assistant", "It failed")),
            *(pi("e", "b", "user", "Plan B"), pi("f", "e", "assistant", "It worked")),
        ]
    )
    assert "Plan A" not in foldline("context", "s").out
    page = report()
    assert page.locator("#events .taken-back a.tag").all_inner_texts() == ["taken back"] * 2
    page.press("#chart", "End")
    assert re.fullmatch(r"Step 3: about \d\d tokens", page.inner_text("#readout"))
    page.click('#events [data-seq="4"] a.tag')
    assert "It failed" in page.inner_text(".replaced .event:focus")


def test_an_event_of_an_unknown_type_is_shown_plainly():
    class Handed(ThinkingDropped, frozen=True, tag="handed_over"):
        to: dict

    event, page = Handed({"agent": "billing", "why": ["é"]}, seq=1, at=1), io.BytesIO()
    write_report(page, Subject("s", "s.db", 1, Audit("s", 1, 0, "")), [event])
    assert '"handed over",1,["to: {agent: billing, why: [é]}"]' in page.getvalue().decode()


@pytest.mark.slow
def test_memory_does_not_grow_with_the_log(foldline, imported):
    def peak(rounds):
        reply = {"role": "assistant", "content": "word " * 200, "stop_reason": "end_turn", "usage": {"input_tokens": 9}}
        imported([{"role": "user", "content": "word " * 1000}, reply] * rounds)
        tracemalloc.start()
        try:
            foldline("report", "s", "-o", "r.html")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            foldline("delete", "s")

    assert peak(3000) < peak(1000) + 2_000_000  # The log has grown by 12 MB.
