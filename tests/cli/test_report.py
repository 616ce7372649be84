"""The report: its figures, and the page in a browser."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from msgspec.structs import replace

from foldline.cli.report import trace
from foldline.kernel import RuntimeKernel
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    ResultsPruned,
    Text,
    Usage,
    UserMessage,
    estimate_next_request_tokens,
)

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
