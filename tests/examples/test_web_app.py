import re
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from support.chat import CHROMIUM_FLAGS, serving
from support.model import Model

HOSTILE = '</p><img src=x onerror="window.hit=1"><script>window.hit=1</script>'


@pytest.fixture
def create_app(monkeypatch):
    monkeypatch.delenv("FOLDLINE_MODEL", raising=False)
    return runpy.run_path(Path(__file__).parents[2] / "examples" / "web_app.py")["create_app"]


def test_many_users_chat_at_once_and_each_sees_only_their_own(create_app):
    def visit(number):
        headers = {"cookie": f"user=u{number}"}
        message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": f"I am {number}"}]}
        for _ in range(2):
            assert (
                client.post("/api/chat/", json={"id": "c", "messages": [message]}, headers=headers).status_code == 200
            )
        messages = client.get("/api/chat/c/messages", headers=headers).json()
        chats = client.get("/api/chats", headers=headers).json()
        return [message["parts"][-1]["text"] for message in messages], [chat["title"] for chat in chats]

    app = create_app(Model(lambda request: f"Hello. {request.messages[-1].text}"), ":memory:")
    with TestClient(app) as client, ThreadPoolExecutor(8) as threads:
        seen = list(threads.map(visit, range(20)))
        assert seen == [([f"I am {n}", f"Hello. I am {n}"], [f"I am {n}"]) for n in range(20)]
        for path in ("/api/chats", "/api/chat/c/messages", "/api/chats/c/gauge"):
            assert client.get(path).status_code == 401
        assert client.get("/api/chats/c/gauge", headers={"cookie": "user=other"}).status_code == 404


@pytest.fixture
def page(create_app, tmp_path):
    """The example's page, which must log nothing and fetch nothing from elsewhere."""
    from playwright.sync_api import sync_playwright

    noise = []
    with serving(create_app(store=str(tmp_path / "db"))) as url, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS).new_page()
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", noise.append)
        page.on("request", lambda request: request.url.startswith(url) or noise.append(request.url))
        page.goto(url)
        yield page
    assert not noise


@pytest.mark.slow
def test_chromium_drives_the_page(page):
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    reply = page.locator("article.assistant").last

    def press(name):
        page.get_by_role("button", name=name, exact=True).last.click()

    def say(text):
        page.get_by_label("Message").fill(text)
        page.keyboard.press("Enter")

    def sign_in(name):
        page.get_by_label("Name").fill(name)
        press("Sign in")

    def finished():
        expect(reply.get_by_role("button", name="Regenerate")).to_be_visible()

    sign_in("one")
    say(HOSTILE)
    finished()
    expect(page.locator("article.user .text")).to_have_text(HOSTILE)
    expect(page.locator("nav a")).to_have_text([HOSTILE[:60]])
    assert page.evaluate("window.hit") is None and not page.locator("img").count()

    # Streaming, a reload in the middle of it, steering, Stop and regenerating
    press("New chat")
    press("Tell me a story")
    expect(reply).to_contain_text("On day 1")
    page.reload()
    expect(reply).to_contain_text("On day 1")
    say("Shorter, please")
    expect(reply.locator(".steering")).to_have_text("Shorter, please")
    press("Stop")
    finished()
    expect(reply).to_contain_text("Stopped.")
    assert "On day 8" not in reply.inner_text()
    press("Regenerate")
    expect(reply).to_contain_text("On day 8")
    finished()
    expect(page.locator("article")).to_have_count(2)

    # Approvals, which outlast a reload
    for choice, outcome in ("Approve", "from one to team@example.com"), ("Deny", "I have sent nothing"):
        say("Email the team")
        expect(reply).to_contain_text("Needs your approval")
        page.reload()
        press(choice)
        expect(reply).to_contain_text(outcome)
        finished()

    # The gauge
    gauge = page.locator("#gauge-text")
    expect(gauge).to_contain_text("0 folds")
    for _ in range(8):
        if "0 folds" in gauge.inner_text():
            say("Another story")
            expect(reply).to_contain_text("On day 8")
            finished()
    expect(gauge).to_contain_text(re.compile("[1-9] fold"))
    expect(page.locator(".fold").first).to_contain_text("The full history is kept.")

    # An edit, and another user who opens the same address
    page.once("dialog", lambda dialog: dialog.accept("Hello"))
    page.get_by_role("button", name="Edit").first.click()
    expect(page.locator("article .text")).to_contain_text(["Hello", "I am only a script"])
    expect(page.locator("article")).to_have_count(2)
    expect(page.locator("nav a")).to_have_count(2)
    address = page.url
    press("Switch user")
    sign_in("two")
    expect(page.locator("#user")).to_have_text("two")
    with page.expect_response(f"**/{address.partition('#')[2]}/messages") as history:
        page.goto(address)
    assert history.value.json() == [] and not page.locator("nav a").count()
