import subprocess
import sys

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foldline.runtime import AssistantMessage, ToolCall, TurnStarted, count_tokens
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import render_ledger
from foldline.runtime.log.ledger import Ledger
from support.history import asks, numbered, says, uses


def shown(*events, tokens=2000):
    return render_ledger(extend_ledger(None, numbered(events), tokens), tokens)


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
    assert "#8 FAILED write_file(path=/etc/hosts) -> Permission denied" in text
    assert line(text, "Files changed").endswith(": app/auth.py")
    assert line(text, "Files read") == "Files read: app/models.py"
    assert "#10 The fix is in. The tests are still to run." in text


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
    assert line(shown(*uses(tool, **arguments)), "Files").startswith(title)


@pytest.mark.parametrize(
    ("result", "failed"),
    [("Error: no seats", True), ('{"error": "no seats"}', True), ('{"error": null}', False), ("Errors: 0", False)],
)
def test_a_result_that_starts_with_an_error_is_a_failure(result, failed):
    assert ("FAILED" in shown(*uses("book", result))) is failed


def test_it_keeps_ids_and_names_that_are_not_code():
    record = '{"booking": "ZFA04Y", "payment": "gift_card_7504069", "name": "Okafor", "mail": "o.k@example.com"}'
    names = line(shown(*uses("lookup", record + " 订单号A20931已发货，收件人「张伟」")), "Names").split()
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
    assert len(text) <= 12_000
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


def test_it_does_not_depend_on_the_hash_seed():
    script = (
        "from foldline.runtime import from_chat; from foldline.runtime.ledger import extract;"
        "text = ' '.join(f'dir_{n}/file_{n}.py a.bC{n}' for n in range(300));"
        "print(extract.extend_ledger(None, from_chat([{'role': 'user', 'content': text}]), 300))"
    )
    runs = [subprocess.check_output(["env", f"PYTHONHASHSEED={n}", sys.executable, "-c", script]) for n in (1, 2)]
    assert runs[0] == runs[1]
