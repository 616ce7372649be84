"""The commands that reach a model: run, chat, demo and bench."""

import os
import pty
import re
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from foldline.runtime import ToolCall
from support.fake_chat import FakeChat
from support.fake_server import Cut, Response, Stream, sse

SUMMARY = "\n".join(f"## {name}\nSome." for name in ("Goal", "Progress", "Next Steps", "Critical Context"))
AGENT = '''
from pathlib import Path
from foldline.kernel import Agent, tool
from foldline.providers import ScriptedProvider

@tool(needs_approval=True)
def touch(path: str) -> str:
    """Make a file."""
    Path(path).touch()
    return "made"

def make():
    return Agent(ScriptedProvider(["Its own model."]), "Be brief.", [touch])
'''
SERVER = '''
from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> int:
    """Add."""
    return a + b

server.run()
'''


def on(fake):
    return ["--model", "fake", "--base-url", fake.url, "--session", "s"]


def touch(path):
    return ToolCall("c", "touch", f'{{"path": "{path}"}}')


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "own_agent.py").write_text(AGENT)
    return ["--agent", "own_agent:make"]


def test_run_prints_only_the_reply_and_continues_its_session(foldline):
    with FakeChat(["First \x1b[2J.", "Second."]) as fake:
        assert foldline("run", "one", *on(fake), "--instructions", "Rule.").out == "First \\x1b[2J.\n"
        turn = foldline("run", "-", *on(fake)[:4], "--continue", "--json", typed="two").json
    assert (turn["session_id"], turn["status"], turn["text"]) == ("s", "completed", "Second.")
    assert fake.requests[0]["messages"][0]["content"] == "Rule."
    assert [message["content"] for message in fake.requests[1]["messages"]][::2] == ["one", "two"]


def test_run_shows_each_fold_even_one_that_follows_the_turn(foldline):
    with FakeChat(lambda body: SUMMARY if "## Goal" in body["messages"][-1]["content"] else "word " * 900) as fake:
        shown = "".join(foldline("run", "go", *on(fake), "--window", 3000).err for _ in range(4))
    assert shown.count("Folded events") == foldline("verify", "s", "--json").json["checkpoints"] > 0


def test_run_marks_the_text_of_a_cut_stream_as_void(foldline):
    with FakeChat([Cut("Half of a long reply"), "Whole."]) as fake:
        result = foldline("run", "go", *on(fake))
    assert result.out.endswith("\nWhole.\n")
    assert "void" in result.err


def test_the_key_is_sent_and_a_refusal_is_a_failed_turn(foldline, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-secret-123456")
    with FakeChat([Response(401, {"error": {"message": "Bad key sk-secret-123456"}})]) as fake:
        result = foldline("run", "go", *on(fake), "--api-key-env", "MY_KEY", "--json", code=1)
    assert fake.headers[0]["authorization"] == "Bearer sk-secret-123456"
    assert result.json["status"] == "failed"
    assert "secret" not in result.out + result.err


def test_an_agent_brings_its_own_model(foldline, agent):
    assert foldline("run", "go", *agent).out == "Its own model.\n"


def test_an_approval_that_run_cannot_ask_for_waits_for_chat(foldline, agent, tmp_path):
    with FakeChat([touch("a"), "Made."]) as fake:
        assert "awaiting_approval (touch)" in foldline("run", "go", *on(fake), *agent, code=6).err
        assert not (tmp_path / "a").exists()
        assert foldline("chat", *on(fake), *agent, typed="/resume\ny\n").out == "Made.\n"
    assert (tmp_path / "a").exists()


def test_the_command_that_run_suggests_can_be_pasted_into_a_shell(foldline, agent):
    with FakeChat([touch("a")]) as fake:
        said = foldline("run", "go", *on(fake), *agent, "--session", "my $(session)", code=6).err
    assert "foldline chat -s 'my $(session)'" in " ".join(said.split())


def test_chat_denies_by_default_passes_on_a_reason_and_remembers_always(foldline, agent, tmp_path):
    with FakeChat([*map(touch, "abcd"), "Done."]) as fake:
        foldline("chat", *on(fake), *agent, typed="go\n\nwrong folder\na\n")
    assert [name for name in "abcd" if (tmp_path / name).exists()] == ["c", "d"]
    assert "wrong folder" in fake.requests[2]["messages"][-1]["content"]


def test_an_mcp_tool_asks_first(foldline, tmp_path):
    pytest.importorskip("mcp")
    (tmp_path / "sums.py").write_text(SERVER)
    arguments = ["--mcp", f"'{sys.executable}' sums.py"]
    with FakeChat([ToolCall("c", "add", '{"a": 40, "b": 2}')]) as fake:
        command = [sys.executable, "-m", "foldline.cli", "chat", *on(fake), *arguments]
        result = subprocess.run(command, input="go\ny\n", capture_output=True, text=True)
    assert "add needs your approval" in result.stderr
    assert fake.requests[1]["messages"][-1]["content"] == "42"


def test_chat_has_commands_and_outlives_a_mistake(foldline, imported, orders):
    imported(orders)
    typed = "/pin No refunds.\n/nonsense\n/compact late parcels\n/context\n/search parcel_3\n/unpin 81\n/pin\n//x\n"
    with FakeChat([SUMMARY, "Bye."]) as fake:
        result = foldline("chat", *on(fake), typed=typed, code=1)
    assert "no command /nonsense" in result.err
    assert "late parcels" in fake.requests[0]["messages"][-1]["content"]
    assert re.search(r"(?s)compacted.*<checkpoint>.*No refunds.*#15 tool.*Nothing is pinned.*Bye", result.out)
    assert fake.requests[1]["messages"][-1]["content"].endswith("/x")


@contextmanager
def terminal(*arguments):
    """Yields the process, a way to type, and a way to read up to some text."""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "COLUMNS": "100", "LINES": "30"}
    command = [sys.executable, "-m", "foldline.cli", *arguments]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)

    def read_until(text):
        seen = b""
        while text.encode() not in seen:
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 1)
        return seen.decode()

    try:
        yield process, lambda text: os.write(ours, text.encode()), read_until
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_on_a_terminal_markdown_is_drawn_and_ctrl_c_keeps_the_session(foldline):
    prompt = "\x1b[?2004h"  # The line editor turns bracketed paste on as it starts to read.
    text = "**Bold** <b>tag</b> [red]x[/red] \x1b]0;t\x07 &#x202e; [a](http://b)\n\nSecond\n\nThird"
    hang = threading.Event()
    stalled = Stream([sse({"choices": [{"index": 0, "delta": {"content": text}}]}), hang])
    with FakeChat([stalled, "Again."]) as fake, terminal("chat", *on(fake)) as (process, type_, read_until):
        read_until(prompt)
        type_("one\r")
        drawn = read_until("Third")
        process.send_signal(signal.SIGINT)
        read_until("Stopped.")
        hang.set()
        read_until(prompt)
        type_("two\r")
        read_until("Again.")
        read_until(prompt)
        type_("\x04")
        read_until("The session is kept")
        assert process.wait() == 0
    assert "\x1b[1mBold\x1b[0m <b>tag</b> [red]x[/red] \\x1b]0;t\\x07 \\u202e " in drawn
    assert "\x1b]" not in drawn
    assert [message["content"] for message in fake.requests[1]["messages"]] == ["one", text, "two"]


PNG = b"\x89PNG and so on"
BUILDER = """
import anyio
from foldline.kernel import Agent, ToolContext
from foldline.providers import ScriptedProvider

async def build(context: ToolContext) -> str:
    "Build, until there is a file named go."
    await context.progress("3 of 9 built")
    while not await anyio.Path("go").exists():
        await anyio.sleep(0.01)
    return "built"

agent = Agent(ScriptedProvider([]), tools=[build])
"""


def test_on_a_terminal_progress_is_shown_and_a_typed_line_steers_the_turn(foldline, tmp_path):
    (tmp_path / "builder.py").write_text(BUILDER)
    with (
        FakeChat([ToolCall("c", "build"), "Done."]) as fake,
        terminal("chat", *on(fake), "--agent", "builder:agent") as (_, type_, read_until),
    ):
        read_until("\x1b[?2004h")
        type_("go\r")
        read_until("running build: 3 of 9 built")
        type_("in bluX\x7fe")
        read_until("in blue")
        type_("\r")
        read_until("> in blue")
        type_("/pin Be brief\r")
        read_until("when the turn ends")
        type_("half a thought")
        read_until("half a thought")
        (tmp_path / "go").touch()
        read_until("Pinned as")
        read_until("half a thought")
    assert fake.requests[1]["messages"][-1]["content"] == "in blue"


def test_on_a_terminal_redact_asks_for_its_text_and_does_not_show_it(imported):
    imported([{"role": "user", "content": "My key is hunter2."}])
    with terminal("redact", "s") as (_, type_, read_until):
        read_until("for good:")
        type_("hunter2\r")
        assert "hunter2" not in read_until("Redacted from 1 event")


def test_into_a_pipe_progress_is_a_notice(foldline, tmp_path):
    (tmp_path / "builder.py").write_text(BUILDER)
    (tmp_path / "go").touch()
    with FakeChat([ToolCall("c", "build"), "Done."]) as fake:
        result = foldline("run", "go", *on(fake), "--agent", "builder:agent")
    assert ("build: 3 of 9 built" in result.err, result.out) == (True, "Done.\n")


def test_an_image_is_sent_with_the_next_message_alone(foldline, tmp_path):
    (tmp_path / "my cat.jpg").write_bytes(PNG)
    (tmp_path / "notes.png").write_text("Not an image")
    typed = "/attach my\\ cat.jpg\n/attach notes.png\n/attach gone.png\nWhat is it?\nThanks\n"
    with FakeChat(["A cat.", "Welcome.", "Still a cat."]) as fake:
        result = foldline("chat", *on(fake), typed=typed, code=1)
        foldline("run", "And this?", "--attach", "my cat.jpg", *on(fake))
    first, second, third = (message["content"] for message in fake.requests[2]["messages"][::2])
    assert (first[0]["text"], second, first[1]) == ("What is it?", "Thanks", third[1])
    assert first[1]["image_url"]["url"].startswith("data:image/png;base64,")
    assert "not a PNG" in result.err and "no such file" in result.err


def test_an_odd_name_of_an_attachment_does_not_end_the_chat(foldline, tmp_path):
    (tmp_path / "~draft.png").write_bytes(PNG)
    typed = f"/attach ~gone.png\n/attach {'x' * 300}\n/attach ~draft.png\nWhat is it?\n"
    with FakeChat(["A cat."]) as fake:
        result = foldline("chat", *on(fake), typed=typed, code=1)
    assert result.err.count("no such file") == 2
    assert fake.requests[0]["messages"][-1]["content"][1]["type"] == "image_url"


def test_the_demo_folds_recalls_and_verifies_and_leaves_nothing_behind(foldline, tmp_path):
    out = foldline("demo").out
    assert "scripted" in out
    assert out.count("Folded events") >= 2
    assert (out.count("✓"), out.count("✗")) == (4, 0)
    assert not list(tmp_path.iterdir())


def test_the_demos_figures_are_those_of_its_log(foldline):
    out = foldline("demo", "--store", "foldline.db", "--window", 5000).out
    log = foldline("show", "demo", "--json").json
    largest = max(event["usage"]["input_tokens"] for event in log if event["type"] == "assistant_message")
    audit = foldline("verify", "demo", "--json").json
    assert f"had {largest:,} of 5,000" in out
    assert out.count("Folded events") == audit["checkpoints"]
    assert audit["digest"][:16] in out


def test_a_real_model_is_given_the_demos_task_and_is_not_flattered(foldline):
    def model(body):
        last = body["messages"][-1]["content"]
        if "## Goal" in last:
            return SUMMARY
        path = re.match(r"Now read (\S+),", last)
        return ToolCall("c", "read_file", f'{{"path": "{path[1]}"}}') if path else "No idea."

    with FakeChat(model) as fake:
        out = foldline("demo", *on(fake)[:4]).out
    assert "Model: fake. Window: 6,000" in out
    assert "✗ Event" in out


def test_bench_splits_each_turn_and_removes_its_session(foldline):
    def model(body):
        return "Found." if body["messages"][-1]["role"] == "tool" else ToolCall("c", "lookup", '{"key": "k"}')

    with FakeChat(model) as fake:
        options = [*on(fake)[:4], "--turns", 2, "--history", 6, "--store", "foldline.db"]
        turns = foldline("bench", *options, "--json").json["turns"]
        assert "2 turns, 4 model calls, 2 tool calls" in foldline("bench", *options).out
    assert len(fake.requests[0]["messages"]) == 8
    assert len(turns) == 2
    assert all(turn[part] > 0 for turn in turns for part in ("model", "tools", "store", "runtime", "first_text"))
    assert foldline("sessions", "--json").json == []
