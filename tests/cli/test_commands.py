"""The commands that need no model."""

import json
import os
import re
import subprocess
import sys

import anyio
import pytest

from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from support.fake_chat import FakeChat

HOSTILE = "needle \x1b]0;title\x07 \x9b2J over\rwrite \u202eevil\x7f [bold]x[/bold]"
SUMMARY = "\n".join(f"## {name}\nSome." for name in ("Goal", "Progress", "Next Steps", "Critical Context"))
ON_A_SESSION = ["show s", "context s", "compact s", "search s x", "verify s", "fork s t", "delete s", "export s"]
ON_A_SESSION += ["report s -o r.html"]


def test_help_imports_nothing_heavy():
    code = "import sys\nfrom foldline.cli import main\ntry: main(['--help'])\nfinally: print(*sys.modules)"
    words = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "argparse" in words
    assert not words & {"anyio", "msgspec", "rich", "foldline.kernel", "foldline.runtime"}


def test_a_history_is_folded_with_no_model_and_loses_nothing(foldline, imported, orders):
    assert "80 messages (openai-chat)" in imported(orders).out
    before = foldline("context", "s", "--json").json["tokens"]
    folded = foldline("compact", "s", "--json")
    assert "extractive summarizer" in folded.err
    assert folded.json["tokens_after"] < folded.json["tokens_before"] == before
    assert "is on its way. is" not in foldline("context", "s").out
    assert "parcel_3 is on its way" in foldline("context", "s", "--at", 80).out
    assert foldline("search", "s", "parcel_3", "--json").json[0]["seq"] == 15
    assert foldline("verify", "s", "--json").json["checkpoints"] == 1
    assert json.loads(foldline("export", "s", "--format", "openai-chat").out) == orders
    assert "unchanged" in foldline("compact", "s").out


def test_a_model_writes_the_summary_and_a_failed_fold_fails_the_command(foldline, imported, orders):
    imported(orders)
    with FakeChat(["No.", "No.", SUMMARY]) as fake:
        model = ["--model", "fake", "--base-url", fake.url, "--json"]
        assert foldline("compact", "s", *model, code=1).json["reason"] == "malformed_summary"
        assert foldline("compact", "s", *model, "--focus", "refunds").json["kind"] == "compacted"
    assert "refunds" in fake.requests[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_an_export_comes_back_with_the_same_digest(foldline, imported, orders, tmp_path, form):
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAEC"}}
    imported([*orders, {"role": "user", "content": [HOSTILE, picture], "name": "n"}])
    foldline("compact", "s")
    foldline("export", "s", "-o", "out", *form)
    assert (tmp_path / "out").stat().st_mode & 0o077 == 0
    assert foldline("import", "t", "out", "--store", "other.db", "--json").json["format"] == "foldline"
    assert foldline("verify", "t", "--store", "other.db").out == foldline("verify", "s").out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda lines: lines[:4] + lines[5:], "line 5: event 5 should be here"),
        (lambda lines: [lines[0], '{"type": "news", "seq": 2}'], "line 2"),
        (lambda lines: [lines[0].replace("Where", "What"), *lines[1:]], "does not match"),
    ],
)
def test_a_changed_export_is_refused(foldline, imported, orders, tmp_path, change, cause):
    imported(orders)
    foldline("compact", "s")
    (tmp_path / "out").write_text("\n".join(change(foldline("export", "s").out.splitlines())))
    assert cause in foldline("import", "t", "out", code=2).err
    foldline("show", "t", code=3)


def test_an_import_says_what_it_mended_and_is_not_repeated_by_accident(foldline, imported, orders):
    assert "Calls with no result, closed with an error: 1" in imported(orders[:2]).out
    assert "--append" in foldline("import", "s", "given.json", code=2).err
    foldline("import", "s", "given.json", "--append")
    assert [(info["session_id"], info["events"]) for info in foldline("sessions", "--json").json] == [("s", 6)]


def test_an_unreadable_file_names_its_line_and_makes_no_store(foldline, tmp_path):
    (tmp_path / "bad").write_text('{"role": "user", "content": "a"}\n{"role": oops}\n{"role": "user"}\n')
    assert "bad, line 2" in foldline("import", "s", "bad", code=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["bad"]


@pytest.mark.parametrize("command", [*ON_A_SESSION, "sessions"])
def test_a_missing_store_is_not_created(foldline, tmp_path, command):
    assert "no store" in foldline(*command.split(), code=3).err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ON_A_SESSION)
def test_a_missing_session_is_named(foldline, command):
    assert "no session 's'" in foldline(*command.split(), "--store", ":memory:", code=3).err


@pytest.mark.parametrize(
    ("command", "code", "cause"),
    [
        ("show s --limit -1", 2, "whole number"),
        ("context s --at 999", 3, "events 1 to 4"),
        ("fork s s", 2, "exists already"),
        ("fork s t --at 2", 2, "Calls are open"),
        ("compact s --window 9", 2, "needs --model"),
        ("compact s --model nonsense", 2, "VENDOR:MODEL"),
        ("import t nowhere.json", 2, "No such file"),
        ("export s -o foldline.db", 2, "belongs to the store"),
        ("report s -o nowhere/r.html", 2, "no such folder"),
        ("report s -o .", 2, "is a folder"),
        ("sessions --store given.json", 1, "not a Foldline store"),
        ("run hi", 2, "--model"),
        ("run hi --agent nowhere:agent", 2, "No module named"),
        ("run hi --agent os:sep", 2, "not an Agent"),
    ],
)
def test_a_mistake_gets_its_cause_and_harms_nothing(foldline, imported, orders, command, code, cause):
    imported(orders[:4])
    assert cause in foldline(*command.split(), code=code).err
    assert foldline("verify", "s", "--json").json["events"] == 4


def test_show_takes_a_range(foldline, imported, orders):
    imported(orders)

    def shown(*options):
        return [event["seq"] for event in foldline("show", "s", "--json", *options).json]

    assert (shown("--last", 2), shown("--after", 3, "--limit", 2), shown("--after", 80)) == ([79, 80], [4, 5], [])


def test_a_fork_outlives_its_source(foldline, imported, orders):
    imported(orders)
    assert foldline("fork", "s", "t", "--at", 8, "--json").json["events"] == 8
    foldline("delete", "s")
    assert [line.split()[:2] for line in foldline("sessions").out.splitlines()[1:]] == [["t", "8"]]


def test_damage_is_named_and_the_session_can_still_be_deleted(foldline, imported, orders, damage, tmp_path):
    imported(orders)
    damage(b"order-2?", b"order-X?")
    assert foldline("verify", "s", "--json", code=4).json["seq"] == 9
    (tmp_path / "out").write_text("an earlier export")
    foldline("export", "s", "-o", "out", code=4)
    assert (tmp_path / "out").read_text() == "an earlier export"
    foldline("delete", "s")


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize("command", ["show s", "context s", "search s needle", "export s"])
def test_no_control_character_is_printed(foldline, imported, command, form):
    imported([{"role": "user", "content": HOSTILE}])
    out = foldline(*command.split(), *form).out
    assert "[bold]x[/bold]" in out
    assert out.replace("\n", "").isprintable()


def test_json_keeps_the_text_exact(foldline, imported):
    imported([{"role": "user", "content": HOSTILE}])
    assert foldline("show", "s", "--json").json[0]["parts"][0]["text"] == HOSTILE


def test_a_closed_pipe_is_quiet(imported, orders):
    imported(orders * 10)
    command = [sys.executable, "-m", "foldline.cli", "show", "s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_real_transcripts_go_through_every_command(foldline, corpus):
    for path in sorted((corpus / "transcripts").iterdir()):
        name, given = path.stem, read_transcript(path).messages
        foldline("import", name, path)
        assert foldline("compact", name, "--json").json["kind"] == "compacted"
        assert foldline("search", name, "error", "--json").json
        assert foldline("report", name, "-o", "r.html", "--json").json["ok"]
        foldline("export", name, "-o", "out")
        kept = iter(message.text for message in read_transcript("out").messages)
        assert all(message.text in kept for message in given)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("show s >&-", 0),
        ("export s <&- >&- 2>&-", 0),
        ("delete s <&-", 0),
        ("run - --agent mine:agent --session s <&-", 2),
        ("show s >/dev/full", 1),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(imported, orders, tmp_path, command, code):
    if "/dev/full" in command and not os.path.exists("/dev/full"):
        pytest.skip("there is no /dev/full")
    imported(orders[:2])
    imports = "from foldline.kernel import Agent\nfrom foldline.providers import ScriptedProvider\n"
    (tmp_path / "mine.py").write_text(imports + "agent = Agent(ScriptedProvider([]))")
    result = subprocess.run(f"'{sys.executable}' -m foldline.cli {command}", shell=True, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (code, int(code > 0)), result.stderr


def test_sessions_can_be_filtered_and_show_their_status_and_metadata(foldline):
    async def fill():
        async with RuntimeKernel(Agent(ScriptedProvider(["Hi"])), store="foldline.db") as kernel:
            await kernel.process_turn("b", "Hello")
            await kernel.pin("a", "A rule")
            await kernel.pin("c", "A rule")
            await kernel.set_metadata("b", {"user": "u1", "title": "Two\nlines"})
            await kernel.set_metadata("c", {"user": "u1"})

    def listed(*options):
        return "".join(info["session_id"] for info in foldline("sessions", "--json", *options).json)

    anyio.run(fill)
    assert [listed(), listed("--recent"), listed("--recent", "--limit", 2)] == ["abc", "cab", "ca"]
    assert [listed("--where", "user=u1"), listed("--where", "user=u1", "--status", "completed")] == ["bc", "b"]
    assert re.search(r"(?m)^b .* completed .*title='Two lines'", foldline("sessions").out)
    assert "No session matches" in foldline("sessions", "--where", "user=u2").err
    assert "interrupted" in foldline("sessions", "--status", "stuck", code=2).err
    assert "KEY=VALUE" in foldline("sessions", "--where", "user", code=2).err


def test_redact_reads_its_text_from_a_pipe_and_names_the_forks_that_still_hold_it(foldline, imported, orders, tmp_path):
    imported([*orders[:4], {"role": "user", "content": "My key is hunter2-é."}])
    foldline("fork", "s", "copy")
    result = foldline("redact", "s", typed="hunter2-é\r\n")
    assert "copy" in result.out and "hunter2" not in result.out + result.err + foldline("show", "s").out
    assert foldline("redact", "copy", "hunter2-é", "--json").json == {"session_id": "copy", "events": 1, "forks": []}
    assert b"hunter2" not in (tmp_path / "foldline.db").read_bytes()
    assert "nothing was redacted" in foldline("redact", "s", typed="\n", code=2).err
