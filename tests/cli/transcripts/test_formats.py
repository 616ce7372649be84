"""What each format's records become."""

import pytest

from foldline.cli.transcripts import Summary, read_transcript
from foldline.runtime import Media, Text, Thinking, ToolCall, ToolResult, Usage, UserMessage
from support.transcripts import noted, outline, read

NOON = {"timestamp": "2025-01-01T12:00:00.250Z"}
AT_NOON = 1_735_732_800_250


def chat_call(id, name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": '{"b": 1, "a": 2}'}}


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {"b": "é", "a": 2}}


def result(id, content="ok"):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def test_a_list_reads_alike_as_json_an_object_or_lines():
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi", "name": "a"}]
    transcript = read(messages)
    assert transcript == read({"model": "m", "messages": messages}) == read(*messages)
    assert (transcript.format, transcript.notes) == ("openai-chat", [])
    assert outline(transcript) == [("system", "Be brief"), ("request", "Hi")]
    assert transcript.messages[1].extra == {"name": "a"}


def test_what_the_import_will_mend_is_counted():
    transcript = read(
        {"role": "assistant", "tool_calls": [chat_call("a", "one"), chat_call("a", "two"), chat_call("b")]},
        *[{"role": "tool", "tool_call_id": "a", "content": "ok"}] * 3,
    )
    assert [message.name for message in transcript.messages[1:]] == ["one", "two", ""]
    assert transcript.messages[0].calls[0].arguments == '{"b": 1, "a": 2}'
    assert [noted(transcript, words) for words in ("reused", "answer no call", "no result")] == [1, 1, 1]


def test_older_and_rarer_openai_forms_are_kept():
    transcript = read(
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"format": "wav"}}]},
        {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
        {"role": "function", "name": "f", "content": {"rows": 3}},
        {"role": "assistant", "tool_calls": [{"id": "c", "custom": {"name": "sql", "input": "SELECT 1"}}]},
        {"role": "assistant", "content": None, "refusal": "No."},
    )
    audio, old, answer, custom, refusal = transcript.messages
    assert "wav" in audio.text
    assert old.calls == [ToolCall("", "f")]
    assert (answer.name, answer.text) == ("f", '{"rows":3}')
    assert custom.calls == [ToolCall("c", "sql", '{"input":"SELECT 1"}')]
    assert refusal.text == "No."


def test_anthropic_blocks_become_parts_results_and_messages():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}}
    damaged = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "<removed>"}}
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "s"}
    messages = [
        {"role": "user", "content": [damaged]},
        {"role": "assistant", "content": [thinking, use("a"), use("b")]},
        {"role": "user", "content": [result("a", [image]), {**result("b"), "is_error": True}, "And also"]},
    ]
    transcript = read({"system": [{"type": "text", "text": "Rules"}], "messages": messages})
    system, user, reply, first, second, more = transcript.messages
    assert transcript.format == "anthropic"
    assert (system.kind, system.text, user.text, more.text) == ("system", "Rules", "[image/png: no data]", "And also")
    assert reply.parts[:2] == (Thinking("Hm"), ToolCall("a", "f", '{"a":2,"b":"é"}'))
    assert isinstance(first.parts[0], Media)
    assert first.parts[0].data == b"png"
    assert second == ToolResult("b", (Text("ok"),), "f", True)


def claude(role, content, id=None, **fields):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 10, "cache_creation_input_tokens": 100, "output_tokens": 5}
    return {"type": role, "message": {"role": role, "content": content, "id": id, "usage": usage}, **NOON, **fields}


def test_claude_code_lines_of_one_reply_are_merged_even_around_results():
    transcript = read(
        {"type": "summary", "summary": "A title"},
        claude("assistant", [{"type": "text", "text": "Looking"}], "m1"),
        claude("assistant", [use("a")], "m1"),
        claude("user", [result("a")]),
        claude("assistant", [use("b")], "m1"),
        claude("user", [result("b")]),
        claude("assistant", [], "m2"),
    )
    reply = transcript.messages[0]
    assert outline(transcript) == [("assistant", "Looking"), ("tool", "ok"), ("tool", "ok"), ("assistant", "")]
    assert [call.id for call in reply.calls] == ["a", "b"]
    assert (reply.at, reply.usage) == (1_735_732_800_250, Usage(111, 5, 10, 100))
    assert (transcript.format, transcript.notes) == ("claude-code", ["Bookkeeping lines, skipped: 1"])


def test_only_what_the_user_typed_into_claude_code_is_a_request():
    transcript = read(
        claude("user", "Start", uuid="1"),
        claude("user", "Start", uuid="1"),
        claude("user", "Sub-task", isSidechain=True),
        claude("user", "Caveat", isMeta=True),
        {"type": "system", "subtype": "compact_boundary"},
        claude("user", "So far", isCompactSummary=True),
        claude("user", "[Request interrupted by user]"),
        {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "Also this"}},
    )
    assert [kind for kind, _ in outline(transcript)] == ["request", "notice", "notice", "request"]
    assert transcript.summaries == [Summary(2, 2, "So far", at=AT_NOON)]
    assert (noted(transcript, "sub-agents"), noted(transcript, "repeat")) == (1, 1)


def test_a_sub_agents_own_file_is_read():
    assert outline(read(claude("user", "Sub-task", isSidechain=True))) == [("request", "Sub-task")]


def test_a_claude_code_rewind_is_one_here_too():
    transcript = read(
        claude("assistant", "Ready", uuid="1"),
        claude("user", "Plan A", uuid="2", parentUuid="1"),
        claude("user", "Plan B", uuid="3", parentUuid="1"),
    )
    assert outline(transcript) == [("assistant", "Ready"), ("request", "Plan A"), ("rewound", 2), ("request", "Plan B")]


def pi(role, content, **fields):
    return {"type": "message", "message": {"role": role, "content": content, **fields}, **NOON}


def test_every_pi_message_is_kept():
    call = {"type": "toolCall", "id": "a", "name": "read", "arguments": {"path": "x"}}
    transcript = read(
        {"type": "session"},
        pi("user", [{"type": "image", "mimeType": "image/png", "data": "cG5n"}]),
        pi("assistant", [call], usage={"input": 1, "output": 2, "cacheRead": 10, "cacheWrite": 100}),
        pi("toolResult", "gone", toolCallId="a", isError=True),
        pi("assistant", [], stopReason="aborted"),
        {"type": "compaction", "summary": "So far", "firstKeptEntryIndex": 2},
        pi("bashExecution", None, command="ls", output="a.txt", exitCode=2),
        pi("custom", "From an extension"),
    )
    user, reply, answer, aborted, shell, custom = transcript.messages
    assert (transcript.format, transcript.summaries) == ("pi", [Summary(4, 1, "So far")])
    assert user.parts[0].data == b"png"
    assert (reply.calls, reply.usage) == ([ToolCall("a", "read", '{"path":"x"}')], Usage(111, 2, 10, 100))
    assert (answer.name, answer.is_error, aborted.finish) == ("read", True, "interrupted")
    assert shell.text == "The user ran `ls` (exit code 2):\na.txt"
    assert custom == UserMessage((Text("From an extension"),), "notice", at=1_735_732_800_250)


def test_a_pi_message_in_an_entry_of_unknown_type_is_not_taken_for_bookkeeping():
    transcript = read([pi("user", "a"), {**pi("user", "b"), "type": "Message"}])
    assert [message.text for message in transcript.messages] == ["a", "b"]


def test_every_branch_of_a_pi_tree_is_kept_and_the_abandoned_one_rewound():
    transcript = read(
        {"type": "session", "version": 3, "id": "s"},
        pi("user", "Start") | {"id": "1", "parentId": None},
        pi("assistant", "Plan A") | {"id": "2", "parentId": "1"},
        {"type": "branch_summary", "id": "3", "parentId": "1", "summary": "A failed"},
        pi("assistant", "Plan B") | {"id": "4", "parentId": "3"},
        {"type": "compaction", "id": "5", "parentId": "4", "summary": "So far", "firstKeptEntryId": "4"},
    )
    texts = [text for _, text in outline(transcript)]
    assert texts == ["Start", "Plan A", 2, "A failed", "Plan B"]
    assert transcript.summaries == [Summary(5, 4, "So far")]


def test_swe_agent_pairs_results_with_calls_and_with_actions_written_as_text():
    history = [
        {"role": "user", "content": "An example", "is_demo": True},
        {"role": "user", "content": "Fix it"},
        {"role": "assistant", "content": "Look", "thought": "Look", "action": "f", "tool_calls": [chat_call("a")]},
        {"role": "tool", "content": "seen", "tool_call_ids": ["a"]},
        {"role": "assistant", "content": "```\nls\n```", "action": "ls\n"},
        {"role": "user", "content": "a.txt"},
    ]
    transcript = read({"trajectory": [], "history": [item | {"agent": "main"} for item in history], "info": {}})
    assert transcript.format == "swe-agent"
    assert [kind for kind, _ in outline(transcript)] == ["notice", "request", "assistant", "tool", "assistant", "tool"]
    assert transcript.messages[4].calls[0].arguments == '{"command":"ls"}'
    assert transcript.notes == ["Actions written as text, also recorded as calls: 1"]


@pytest.mark.parametrize(
    ("name", "format", "messages", "calls"),
    [
        ("pi-coding.jsonl", "pi", 990, 454),
        ("claude-code-design.jsonl", "claude-code", 185, 98),
        ("swe-agent-pandas.json", "swe-agent", 76, 37),
        ("openai-chat-airline.json", "openai-chat", 1335, 282),
    ],
)
def test_real_transcripts_are_read_whole(corpus, name, format, messages, calls):
    transcript = read_transcript(corpus / "transcripts" / name)
    assert (transcript.format, len(transcript.messages)) == (format, messages)
    assert sum(len(getattr(message, "calls", ())) for message in transcript.messages) == calls
    assert not noted(transcript, "answer no call")


def said(role, text, uuid, parent, **more):
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": {"role": role, "content": text}, **more}


def test_claude_code_keeps_an_opening_summary_attachments_and_a_rewind_to_the_start():
    attached = {"type": "file", "filename": "a.py", "content": {"file": {"content": "A = 1"}}}
    transcript = read(
        said("user", "We chose tea.", "1", None, isCompactSummary=True),
        said("user", "Read @a.py", "2", "1"),
        {"type": "attachment", "uuid": "3", "attachment": attached},
        said("assistant", "API Error: 529", "4", "3", isApiErrorMessage=True),
        said("user", "Afresh", "5", None),
    )
    assert [kind for kind, _ in outline(transcript)] == [
        "notice",
        "request",
        "notice",
        "assistant",
        "rewound",
        "request",
    ]
    assert "tea" in transcript.messages[0].text and "A = 1" in transcript.messages[2].text
    assert transcript.messages[3].finish == "interrupted"


def test_what_a_pi_user_kept_from_the_model_stays_out():
    private = {"role": "bashExecution", "command": "cat .env", "output": "hunter2", "excludeFromContext": True}
    transcript = read(*({"type": "message", "message": m} for m in ({"role": "user", "content": "Hi"}, private)))
    assert outline(transcript) == [("request", "Hi")] and noted(transcript, "kept from the model") == 1


def test_a_damaged_chat_image_is_marked_and_bare_base64_is_a_pdf():
    parts = [{"image_url": {"url": "data:image/png;base64,iVBOR..."}}, {"file": {"file_data": "JVBERi0xLjQK"}}]
    mark, pdf = read({"role": "user", "content": parts}).messages[0].parts
    assert "no data" in mark.text and (pdf.media_type, pdf.data) == ("application/pdf", b"%PDF-1.4\n")


def test_summaries_stand_among_the_events_and_numbers_allow_for_them():
    def entry(id, parent, **fields):
        return {**(fields or pi("user", id)), "id": id, "parentId": parent}

    transcript = read(
        entry("a", None),
        entry("s1", "a", type="compaction", summary="One"),
        entry("b", "s1"),
        entry("c", "b"),
        entry("s2", "c", type="compaction", summary="Two", firstKeptEntryId="c", tokensBefore=90),
        entry("d", "b"),
        entry("e", "s2"),
    )
    _, one, _, _, two, back, _, forth, _ = transcript.events
    assert (one.text, one.kept_from, one.program) == ("One", 0, "pi")
    assert (two.text, two.kept_from, two.tokens_before) == ("Two", 4, 90)
    assert (back.first, forth.first) == (4, 6)


def test_droid_cursor_and_qwen_code_are_read_with_the_blocks_that_they_borrow():
    call, answer = (
        {"functionCall": {"id": "a", "name": "f"}},
        {"functionResponse": {"id": "a", "response": {"output": "ok"}}},
    )
    turn = [("user", "Hi"), ("assistant", [use("a")]), ("user", [result("a")])]
    parts = [("user", "user", {"text": "Hi"}), ("assistant", "model", call), ("tool_result", "user", answer)]
    for format, lines in {
        "droid": [{"type": "session_start"}, *(pi(*message) for message in turn)],
        "cursor": [{"role": role, "message": {"content": content}} for role, content in turn],
        "qwen-code": [{"type": kind, "message": {"role": role, "parts": [part]}} for kind, role, part in parts],
        "gemini": [{"contents": [{"role": role, "parts": [part]} for _, role, part in parts]}],
    }.items():
        transcript = read(*lines)
        assert (transcript.format, outline(transcript)) == (
            format,
            [("request", "Hi"), ("assistant", ""), ("tool", "ok")],
        )
        assert transcript.messages[2].name == "f"


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool-result", "toolCallId": "a", "output": {"type": "text", "value": "ok"}},
        {"toolResult": {"toolUseId": "a", "content": [{"text": "ok"}]}},
        {"type": "tool_result", "toolUseID": "a", "Output": "ok"},
        {"type": "an_unknown_kind", "tool_call_id": "a", "result": "ok"},
    ],
)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_result_in_any_dress_answers_its_call(role, block):
    transcript = read({"role": "assistant", "content": [use("a")]}, {"role": role, "content": [block]})
    assert (transcript.messages[1], transcript.notes) == (ToolResult("a", (Text("ok"),), "f"), [])


def queue(operation, content=None, **fields):
    return {"type": "queue-operation", "operation": operation, "content": content, **fields}


WAIT = "Leave the ladder"
ATTACHED = {"type": "attachment", "attachment": {"type": "queued_command", "prompt": WAIT}}


@pytest.mark.parametrize(
    ("lines", "requests"),
    [
        ([queue("enqueue", WAIT), queue("remove")], [WAIT]),
        ([queue("enqueue", [{"type": "text", "text": WAIT}]), queue("remove", WAIT)], [WAIT]),
        ([queue("enqueue", WAIT)], [WAIT]),
        ([queue("remove", WAIT)], [WAIT]),
        ([queue("enqueue", WAIT), queue("remove"), claude("assistant", "Hm"), ATTACHED], [WAIT]),
        ([queue("enqueue", WAIT), ATTACHED, queue("remove", WAIT)], [WAIT]),
        ([queue("enqueue", WAIT), queue("dequeue"), claude("user", WAIT)], [WAIT]),
        ([queue("enqueue", "a"), queue("enqueue", "b"), queue("dequeue"), claude("user", "a\nb")], ["a\nb"]),
        ([queue("enqueue", "y"), queue("enqueue", "y"), queue("remove"), queue("remove")], ["y", "y"]),
        ([queue("enqueue", "y"), queue("remove"), claude("assistant", "Hm"), claude("user", "y")], ["y", "y"]),
        ([queue("enqueue", "<task-notification>Done"), queue("remove")], []),
    ],
)
def test_what_a_claude_code_user_typed_during_a_turn_is_imported_once(lines, requests):
    transcript = read(claude("assistant", "Working"), *lines, claude("assistant", "Done"))
    assert [text for kind, text in outline(transcript) if kind == "request"] == requests


def test_a_queued_text_that_was_taken_back_is_reported():
    transcript = read(claude("user", "Start"), queue("enqueue", WAIT), queue("popAll", WAIT))
    assert (outline(transcript), noted(transcript, "took back")) == ([("request", "Start")], 1)


def test_branches_that_leave_no_request_behind_are_no_rewinds():
    transcript = read(
        said("user", "Start", "1", None, sessionId="s"),
        said("assistant", [use("a"), use("b")], "2", "1", sessionId="s"),
        said("user", [result("a")], "3", "2", sessionId="s"),
        said("user", [result("b")], "4", "2", sessionId="s"),
        queue("enqueue", WAIT),
        said("user", "Go on", "5", "3", sessionId="s"),
        said("user", "Another session", "6", None, sessionId="t"),
    )
    assert "rewound" not in dict(outline(transcript))


def test_a_claude_code_branch_may_begin_with_a_line_that_is_no_request():
    transcript = read(
        said("assistant", "Ready", "1", None),
        said("user", "Plan A", "2", "1"),
        {"type": "system", "subtype": "turn_duration", "uuid": "3", "parentUuid": "1"},
        said("user", "Plan B", "4", "3"),
    )
    assert outline(transcript)[2:] == [("rewound", 2), ("request", "Plan B")]


def test_a_claude_code_compaction_has_its_size_and_what_it_kept():
    facts = {"preTokens": 9000, "preservedSegment": {"headUuid": "2"}}
    transcript = read(
        said("user", "Start", "1", None),
        said("assistant", "Done", "2", "1"),
        {"type": "system", "subtype": "compact_boundary", "uuid": "3", "parentUuid": None, "compactMetadata": facts},
        said("user", "So far", "4", "3", isCompactSummary=True),
        said("user", "Go on", "5", "4"),
    )
    assert (transcript.summaries, len(transcript.messages)) == ([Summary(2, 1, "So far", 9000)], 3)


def test_each_pi_session_in_a_file_counts_its_own_entries():
    session = [{"type": "session"}, pi("user", "a"), pi("user", "b")]
    session.append({"type": "compaction", "summary": "So far", "firstKeptEntryIndex": 2})
    assert [summary.covers for summary in read(*session, *session).summaries] == [1, 3]
