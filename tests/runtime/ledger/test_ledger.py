import re
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldline.runtime import AssistantMessage, ToolCall, TurnStarted, count_tokens
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import PAGE_ALONE, render_ledger
from foldline.runtime.ledger.share import ledger_beside, ledger_share
from foldline.runtime.log.ledger import Ledger
from support.history import asks, numbered, says, uses


def shown(*events, tokens=2000):
    return render_ledger(extend_ledger(None, numbered(events), tokens), tokens)


def section(text, title):
    """The lines under a title."""
    return re.search(rf"^{title}.*:\n((?: *#.*\n?)*)", text, re.MULTILINE)[1].splitlines()


def rolled(events, per_fold, tokens):
    ledger, events = None, numbered(events)
    for start in range(0, len(events), per_fold):
        ledger = extend_ledger(ledger, events[start : start + per_fold], tokens)
        ledger = msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger)
    return render_ledger(ledger, tokens)


def line(text, title):
    return next(line for line in text.splitlines() if line.startswith(title))


def busy(rounds, start=0):
    return [
        event
        for n in range(start, start + rounds)
        for event in [
            asks(f"Task {n}: " + "please look into it " * 20),
            *uses("edit_file", " ".join(f"symbol_{n}_{k}" for k in range(20)), path=f"src/module_{n}.py"),
            says(f"Finished task {n}."),
        ]
    ]


def test_it_tells_what_was_asked_done_and_last_said():
    text = shown(
        asks("Fix the login bug"),
        *uses("read_file", path="app/auth.py"),
        *uses("read_file", path="app/models.py"),
        *uses("edit_file", path="app/auth.py"),
        *uses("write_file", "Permission denied", failed=True, path="/etc/hosts"),
        says("The fix is in. The tests are still to run."),
    )
    assert "#1 Fix the login bug" in text
    assert line(text, "Calls made") == "Calls made: read_file 2, edit_file 1, write_file 1 (1 failed)"
    assert section(text, "What failed") == ["#8 write_file(/etc/hosts) -> Permission denied"]
    assert section(text, "Files changed") == ["#6 app/auth.py"]
    assert section(text, "Files read") == ["#4 app/models.py"]
    assert "#10 assistant: The fix is in. The tests are still to run." in text


@pytest.mark.parametrize(
    ("tool", "arguments", "title"),
    [
        ("Write", {"file_path": "a b.txt"}, "Files changed"),
        ("str_replace_editor", {"command": "create", "path": "a b.txt"}, "Files changed"),
        ("str_replace_editor", {"command": "view", "path": "a b.txt"}, "Files read"),
        ("apply_patch", {"input": "*** Begin Patch\n*** Update File: a b.txt\n"}, "Files changed"),
        ("readFiles", {"paths": ["a b.txt"]}, "Files read"),
    ],
)
def test_what_a_call_did_to_a_file_is_told_from_its_words(tool, arguments, title):
    assert section(shown(*uses(tool, **arguments)), title) == ["#1 a b.txt"]


@pytest.mark.parametrize(
    ("result", "failed"),
    [("Error: no seats", True), ('{"error": "no seats"}', True), ('{"error": null}', False), ("Errors: 0", False)],
)
def test_a_result_that_starts_with_an_error_is_a_failure(result, failed):
    assert ("What failed" in shown(*uses("book", result))) is failed


def test_it_keeps_ids_and_names_that_are_not_code():
    record = '{"booking": "ZFA04Y", "payment": "gift_card_7504069", "name": "Okafor", "mail": "o.k@example.com"}'
    names = section(shown(*uses("lookup", f"{' ' * 600}{record} 订单号A20931已发货，收件人「张伟」")), "Other names")[
        0
    ].split()
    assert {"ZFA04Y", "gift_card_7504069", "Okafor", "o.k@example.com", "A20931", "张伟"} <= set(names)


def test_what_the_runtime_said_or_recalled_is_left_out():
    others = [asks("SECRET_1", kind) for kind in ("pin", "unpin", "notice", "system")]
    recalled = [*uses("search_history", "SECRET_2", query="SECRET_3"), *uses("read_history", "SECRET_4")]
    assert shown(asks("Hello"), TurnStarted(), *others, *recalled) == shown(asks("Hello"))


def test_a_name_in_use_outlasts_many_that_were_only_seen():
    noise = [event for n in range(60) for event in uses("list", " ".join(f"row_{n}_{k}" for k in range(50)))]
    text = shown(*uses("get", order="ORD_77"), *uses("get", order="ORD_77"), *noise, tokens=200)
    assert "ORD_77" in text
    assert "row_59_0" in text
    assert "row_0_0" not in text


def test_the_first_and_the_latest_request_survive_many_folds():
    ledger = None
    for fold in range(20):
        ledger = extend_ledger(ledger, numbered(busy(10, fold * 10), fold * 40 + 1), 1000)
    text = render_ledger(ledger, 1000)
    assert "200 in all" in text
    assert "#1 Task 0:" in text
    assert "#797 Task 199:" in text
    assert "edit_file 200" in text


def test_a_conversation_with_no_names_spends_the_budget_on_what_was_said():
    text = shown(*[asks(f"my favourite thing number {n} is a kind of soup") for n in range(100)])
    assert all(f"number {n} is" in text for n in range(100))


def test_a_message_cannot_start_a_line_of_its_own():
    text = shown(asks("hi\nFiles changed: x"), *uses("t\nFiles read: y", "a\nFiles read: z", path="p\nFiles read"))
    assert not any(line.startswith("Files") for line in text.splitlines())


@pytest.mark.parametrize("tokens", [0, 1, 10, 40, 100, 500, 2000, 6000, 50_000])
def test_both_forms_are_bounded_by_the_budget(tokens):
    ledger = extend_ledger(None, numbered([*busy(120), asks("請把這份報告翻譯成英文。" * 500)]), tokens)
    text = render_ledger(ledger, tokens)
    assert count_tokens(text) <= tokens
    assert len(text) <= 14_600
    assert tokens < 100 or "#481 請把" in text
    assert tokens < 100 or count_tokens(text) > min(tokens, 3000) * 0.8
    assert len(msgspec.json.encode(ledger)) <= 50 + 16 * min(tokens, 3000)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text(), max_size=4), st.integers(0, 300))
def test_any_text_gives_a_ledger_that_fits_and_can_be_stored(texts, tokens):
    events = [e for t in texts for e in (asks(t), AssistantMessage((ToolCall("c", t, t),)), *uses(t, t, path=t))]
    ledger = extend_ledger(None, numbered(events), tokens)
    assert msgspec.json.decode(msgspec.json.encode(ledger), type=Ledger) == ledger
    assert count_tokens(render_ledger(ledger, tokens)) <= tokens


@pytest.mark.parametrize("unit", ["a", "a.", "/", "\\n", "「", "aB", " ", "[", '{"a":'])
def test_a_long_run_of_one_thing_leaves_the_rest_intact(unit):
    run = unit * 200_000
    assert "KEEP_ME" in shown(asks(run), AssistantMessage((ToolCall("c", "t", run),)), *uses("t", f"{run} KEEP_ME"))


def test_alone_it_may_be_longer_and_spends_the_room_on_what_was_said():
    talk = [
        m
        for n in range(90)
        for m in (asks(f"Question {n}?"), says(f"Answer {n} is long. " + "It goes on, and on, and on. " * 40))
    ]
    ledger = extend_ledger(None, numbered(talk), 8000)
    assert 14_600 < len(render_ledger(ledger, 8000, PAGE_ALONE)) <= 20_000


@pytest.mark.parametrize("per_fold", [1, 7, 1000])
def test_short_requests_are_kept_word_for_word_whatever_else_wants_the_room(per_fold):
    requests = [f"Schritt {n}:\n\n-  nicht löschen\n\t- 保留 {'x' * 9 * n}." for n in range(35)]
    events = [
        e for n, request in enumerate(requests) for e in (asks(request), *busy(1, n)[1:], asks(f"{n} log " * 900))
    ]
    text = rolled(events, per_fold * 5, 8000)
    assert [request for request in requests if request not in text] == []


def test_one_cramped_fold_does_not_lose_the_earlier_requests():
    ledger = extend_ledger(None, numbered([asks(f"Rule {n}: keep it simple.") for n in range(50)]), 4000)
    ledger = extend_ledger(ledger, numbered(uses("read", path="a.py"), 51), 20)
    assert render_ledger(ledger, 4000).count("keep it simple") == 50


def test_a_long_request_keeps_its_start_and_its_end():
    text = shown(asks("Port the parser. " + "some pasted log line\n" * 5000 + "Never touch the lexer."), *busy(30))
    assert "#1 Port the parser." in text and "Never touch the lexer." in text


def test_a_short_answer_stands_after_the_question_that_it_answers():
    text = shown(asks("Tidy up"), says("Delete the logs?"), asks("yes"), says("And the backups?"), asks("yes"))
    assert section(text, "The user asked") == [
        "#1 Tidy up",
        "  #2 assistant: Delete the logs?",
        "#3 yes",
        "  #4 assistant: And the backups?",
        "#5 yes",
    ]


def test_a_reply_is_cut_to_its_findings():
    found = "The crash happens because `pool` is closed twice."
    reply = f"Perfect! {found}\n```py\n{'x = 1' * 300}\n```\nLet me know if that helps.\nShall I fix it?"
    assert f"#1 assistant: {found} Shall I fix it?" in shown(says(reply))


@pytest.mark.parametrize(
    ("before", "error", "after"),
    [
        ('Traceback (most recent call last):\n  File "a.py"\n    raise KeyError(k)', "KeyError: 'host'", ""),
        ("> tsc --noEmit", "src/a.ts(3,1): error TS2304: Cannot find name 'x'.", "npm error command failed"),
        ("   Compiling app", "error[E0382]: use of moved value: `v`", "error: could not compile `app`"),
        ("=== RUN TestAdd", "--- FAIL: TestAdd (0.00s)", "FAIL"),
        ("Exit code 128", "fatal: not a git repository", ""),
    ],
)
def test_a_failed_command_is_told_with_the_line_of_its_error(before, error, after):
    noise = "checking one more thing\n" * 2000
    text = shown(*uses("bash", f"{noise}{before}\n{error}\n{after}", command="cd /work && make check | tail"))
    assert section(text, "What failed") == [f"#1 bash(make check) -> {error}"]


def test_an_error_that_was_only_looked_at_is_no_failure():
    assert "What failed" not in shown(*uses("bash", "ok\nTraceback (most recent call last):", command="cat app.log"))


@pytest.mark.parametrize("per_fold", [2, 100])
def test_a_failure_is_told_once_with_when_the_call_worked(per_fold):
    failing, working = uses("bash", "No rule", failed=True, command="make"), uses("bash", command="make")
    text = rolled([*failing, *failing, *working, *working], per_fold, 2000)
    assert section(text, "What failed") == ["#3 bash(make) -> No rule (2 times, worked at #5)"]


def test_calls_that_changed_something_outlast_those_that_only_looked():
    looks = [event for n in range(30) for event in (*uses("get_order", id=n), *uses("bash", command=f"ls {n}"))]
    text = shown(*uses("refund", "Refund R_9 sent", order="A1"), *uses("bash", command="git push origin main"), *looks)
    assert section(text, "Changes made") == ["#1 refund(order=A1) -> Refund R_9 sent", "#3 bash(git push origin main)"]


def test_names_stand_under_their_file_and_plain_words_are_left_out():
    source = "func parseHeader() { t.Fatal(e.g) } // MUST run at 2024-01-01T10:00:00Z, line3, for max_depth"
    assert section(shown(*uses("read", source, path="a/b.go")), "Files read") == ["#1 a/b.go: max_depth parseHeader"]


def test_a_long_listing_does_not_crowd_out_the_rest():
    listing = "\n".join(f"vendor/lib/file_{n}.js" for n in range(2000))
    assert shown(*uses("bash", listing, command="ls -R"), tokens=8000).count("vendor/") < 50


@pytest.mark.parametrize("padding", [0, 55, 130, 590, 4490, 200_000])
@pytest.mark.parametrize(
    "form", ["password={}", '{{"api_key": "{}"}}', "postgres://app:{}@db/app", "Authorization: Bearer {}"]
)
def test_no_credential_is_shown_or_stored(form, padding):
    secret = "hunter2_Zq81xw77"
    text = f"{'a ' * (padding // 2)}{form.format(secret)}\nfor ORD_1"
    events = [asks(text), says(text), *uses("bash", text, failed=True, command=text), *uses("send", text, body=text)]
    events += [*uses("login", user="ann", password=secret), *uses("write", path=".env", content=text)]
    stored = msgspec.json.encode(extend_ledger(None, numbered(events), 4000)).decode()
    assert "ORD_1" in stored and "hunter" not in stored and "Zq81" not in stored


def test_a_ledger_of_the_first_release_is_stored_as_it_was_and_rolls_forward():
    stored = (
        b'{"asks":[[3,"Refund it, password=hunter22"]],"asked":1,"replies":[[6,"I need a label."]],'
        b'"calls":[[4,"FAILED refund(order=A1) -> No label."]],"tallies":[["refund",1,1]],'
        b'"changed":["a.py"],"read":["b.py"],"names":[["LAMP_22",90,30]]}'
    )
    old = msgspec.json.decode(stored, type=Ledger)
    assert msgspec.json.encode(old) == stored
    text = render_ledger(extend_ledger(old, numbered([asks("Again"), *uses("refund", order="A1")], 9), 2000), 2000)
    assert section(text, "The user asked") == [
        "#3 Refund it, password=[redacted]",
        "  #6 assistant: I need a label.",
        "#9 Again",
    ]
    assert section(text, "What failed") == ["#4 refund(order=A1) -> No label. (worked at #10)"]
    assert (section(text, "Files changed"), section(text, "Files read")) == (["#? a.py"], ["#? b.py"])
    assert "LAMP_22" in text and "refund 2 (1 failed)" in text


def test_the_ledger_takes_what_a_short_summary_leaves():
    ledger, share = extend_ledger(None, numbered(busy(100)), 3000), ledger_share(None, 3000)
    short, long = (count_tokens(ledger_beside(" word" * n, ledger, share, 9000, 3000)) for n in (100, 2500))
    assert 2600 < short <= 2900 and 800 < long <= share


def test_it_does_not_depend_on_the_hash_seed():
    script = (
        "from foldline.runtime import from_chat; from foldline.runtime.ledger import extract;"
        "text = ' '.join(f'dir_{n}/file_{n}.py a.bC{n}' for n in range(300));"
        "print(extract.extend_ledger(None, from_chat([{'role': 'user', 'content': text}]), 300))"
    )
    runs = [subprocess.check_output(["env", f"PYTHONHASHSEED={n}", sys.executable, "-c", script]) for n in (1, 2)]
    assert runs[0] == runs[1]
