"""Codex CLI, Gemini CLI, opencode and ATIF, and the rule that no text goes missing in any format."""

import copy
import json

import msgspec
import pytest

from foldline.cli.transcripts import Summary, TranscriptError, read_transcript
from foldline.runtime import Event, Thinking, ToolCall, Usage
from support.transcripts import noted, outline, read


def item(**payload):
    return {"type": "response_item", "payload": payload}


def event(type, **payload):
    return {"type": "event_msg", "payload": {"type": type, **payload}}


def says(role, text):
    return item(type="message", role=role, content=[{"type": "input_text", "text": text}])


CODEX = [
    {"type": "session_meta", "payload": {"cwd": "/my boat", "base_instructions": {"text": "Rules"}}},
    says("user", "<environment_context>cwd</environment_context>"),
    says("user", "Count"),
    event("user_message", message="Count"),
    event("agent_reasoning", text="Hm"),
    item(type="reasoning", summary=[{"type": "summary_text", "text": "Hm"}], encrypted_content="gAAA"),
    item(type="function_call", name="count", arguments="{}", call_id="a"),
    item(type="custom_tool_call", name="patch", input="***", call_id="b"),
    item(type="function_call_output", call_id="a", output=[{"type": "input_text", "text": "six"}]),
    item(type="custom_tool_call_output", call_id="b", output="Done"),
    event("token_count", info={"last_token_usage": {"input_tokens": 90, "cached_input_tokens": 8, "output_tokens": 5}}),
    {"type": "compacted", "payload": {"message": "So far", "replacement_history": [says("user", "Count")["payload"]]}},
    event("agent_message", message="Only shown"),
    says("user", "Sink it"),
    says("assistant", "No"),
    event("thread_rolled_back", num_turns=1),
]


def test_a_codex_rollout():
    transcript = read(*CODEX)
    assert [kind for kind, _ in outline(transcript)[:4]] == ["system", "notice", "request", "assistant"]
    assert outline(transcript)[4:] == [
        ("tool", "six"),
        ("tool", "Done"),
        ("assistant", "Only shown"),
        ("request", "Sink it"),
        ("assistant", "No"),
        ("rewound", 8),
    ]
    reply = transcript.messages[3]
    assert reply.parts == (Thinking("Hm"), ToolCall("a", "count"), ToolCall("b", "patch", '{"input":"***"}'))
    assert (transcript.format, reply.usage) == ("codex", Usage(90, 5, 8))
    assert transcript.summaries == [Summary(6, 6, "So far", 95)]
    assert (noted(transcript, "repeat"), noted(transcript, "other keys")) == (2, 0)


def test_responses_items_are_read_alone_or_in_a_request():
    items = [line["payload"] for line in CODEX if line["type"] == "response_item"]
    bare = read({"id": "an early rollout's header"}, {"record_type": "state"}, *items)
    request = read({"instructions": "Rules", "input": items})
    assert (bare.format, outline(request)) == ("openai-responses", [("system", "Rules"), *outline(bare)])


def gemini(id, type, content, **fields):
    return {"id": id, "type": type, "content": content, **fields}


def answer(id, **response):
    return {"functionResponse": {"id": id, "name": "f", "response": response}}


BOTH = [answer("a", output="six"), answer("b", error="No such oar")]
USES = [{"id": id, "name": "f", "args": {"n": 1}, "result": BOTH, "status": "success"} for id in "ab"]
THOUGHTS = [{"subject": "Plan", "description": "count them"}]
GEMINI = [
    {"sessionId": "s", "projectHash": "p"},
    gemini("1", "user", [{"text": "Count"}]),
    gemini("2", "gemini", "Looking"),
    gemini(
        "2", "gemini", "Looking", toolCalls=USES, thoughts=THOUGHTS, tokens={"input": 90, "output": 5, "thoughts": 2}
    ),
    gemini("3", "user", BOTH),
    gemini("4", "user", "Sink it"),
    {"$rewindTo": "4"},
    {"$set": {"messages": [gemini("5", "user", "<state_snapshot>So far"), gemini("2", "gemini", "Looking")]}},
    gemini("6", "gemini", "Got it. Thanks for the additional context!"),
    gemini("7", "info", "Update available"),
]


def test_a_gemini_cli_session():
    transcript = read(*GEMINI)
    assert outline(transcript) == [
        ("request", "Count"),
        ("assistant", "Looking"),
        ("tool", "six"),
        ("tool", "No such oar"),
        ("request", "Sink it"),
        ("rewound", 5),
    ]
    _, reply, first, second, *_ = transcript.messages
    assert (reply.parts[0], reply.usage) == (Thinking("Plan: count them"), Usage(90, 7, reasoning_tokens=2))
    assert (transcript.format, first.is_error, second.is_error) == ("gemini-cli", False, True)
    assert transcript.summaries == [Summary(6, 6, "<state_snapshot>So far")]
    assert noted(transcript, '"info" at line 10') == 1
    assert read({**GEMINI[0], "messages": GEMINI[1:6]}).messages == transcript.messages[:-1]


def opencode(id, role, *parts, **info):
    return {"info": {"id": id, "role": role, "time": {"created": 1_767_225_601_000}, **info}, "parts": list(parts)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def tool(id, **state):
    return {"type": "tool", "callID": id, "tool": "f", "state": {"input": {"n": 1}, **state}}


START = {"type": "step-start"}
FINISH = {"type": "step-finish", "tokens": {"input": 1, "output": 2, "cache": {"read": 10, "write": 100}}}
CALLS = tool("a", status="completed", output="six"), tool("b", status="error", error="No such oar")
OPENCODE = {
    "info": {"id": "s", "revert": {"messageID": "6"}},
    "messages": [
        opencode(
            "1", "user", text("Count"), {"type": "file", "mime": "image/png", "url": "data:image/png;base64,cG5n"}
        ),
        opencode("2", "assistant", START, *CALLS, FINISH, START, text("Six")),
        opencode("3", "user", {"type": "compaction", "tail_start_id": "2"}),
        opencode("4", "assistant", START, text("So far"), summary=True),
        opencode("5", "user", text("Continue", synthetic=True)),
        opencode("6", "user", text("Sink it")),
    ],
}


def test_an_opencode_export():
    transcript = read(OPENCODE)
    assert outline(transcript) == [
        ("request", "Count"),
        ("assistant", ""),
        ("tool", "six"),
        ("tool", "No such oar"),
        ("assistant", "Six"),
        ("notice", "Continue"),
        ("request", "Sink it"),
        ("rewound", 7),
    ]
    user, reply, _, failed, *_ = transcript.messages
    assert (user.parts[1].data, reply.usage, failed.is_error) == (b"png", Usage(111, 2, 10, 100), True)
    assert (transcript.format, transcript.summaries) == ("opencode", [Summary(5, 1, "So far", at=1_767_225_601_000)])


def step(source, message, *results, **fields):
    return {"source": source, "message": message, "observation": {"results": list(results)}, **fields}


def calls(*ids):
    return [{"tool_call_id": id, "function_name": "f", "arguments": {"n": 1}} for id in ids]


ATIF = {
    "schema_version": "ATIF-v1.7",
    "agent": {"name": "a"},
    "steps": [
        step("system", "Rules"),
        step("user", [text("Count")]),
        step("agent", "", {"source_call_id": "a", "content": "six"}, tool_calls=calls("a"), reasoning_content="Hm"),
        step("agent", "Typing", {"content": "one screen"}, tool_calls=calls("b", "c"), metrics={"prompt_tokens": 90}),
        step("system", "", {"content": "So far"}, extra={"context_management": {"type": "compaction"}}),
        step("user", [text("Count")], is_copied_context=True),
        step("agent", "ls", {"content": "a.txt"}),
    ],
}


def test_an_atif_trajectory():
    transcript = read(ATIF)
    said = outline(transcript)
    assert "in the result of the last call" in said.pop(5)[1]
    assert [words for _, words in said] == ["Rules", "Count", "", "six", "Typing", "one screen", "ls", "a.txt"]
    assert (transcript.format, said[-1][0], noted(transcript, "no result")) == ("atif", "notice", 0)
    assert transcript.messages[2].parts == (Thinking("Hm"), ToolCall("a", "f", '{"n":1}'))
    assert transcript.summaries == [Summary(7, 7, "So far", 90)]


USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
TURN = [
    {"role": "user", "content": [text("Count")]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "six"}]},
]
CHAT = [
    {"role": "user", "content": "Count"},
    {"role": "assistant", "content": "Looking", "tool_calls": [{"id": "a", "function": {"name": "f"}}]},
    {"role": "tool", "tool_call_id": "a", "content": "six"},
]
SAMPLES = {
    "chat": CHAT,
    "anthropic": [{"system": "Rules", "messages": TURN}],
    "claude-code": [{"type": message["role"], "message": message} for message in TURN],
    "pi": [{"type": "message", "message": message} for message in TURN],
    "cursor": [{"role": message["role"], "message": {"content": message["content"]}} for message in TURN],
    "swe-agent": [{"history": [{**message, "agent": "main", "message_type": "x"} for message in CHAT]}],
    "codex": CODEX,
    "gemini-cli": [*GEMINI[:2], GEMINI[3] | {"toolCalls": [USES[0] | {"result": BOTH[:1]}]}],
    "opencode": [OPENCODE],
    "atif": [ATIF],
}
SAYING = ("content", "text", "message", "output", "error", "thinking", "description", "reasoning_content", "system")


def places(value, route=()):
    """The route to each text that was said."""
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(inner, dict | list):
            yield from places(inner, (*route, key))
        elif key in SAYING and isinstance(inner, str):
            yield *route, key


def follow(value, route):
    return follow(value[route[0]], route[1:]) if route else value


@pytest.mark.parametrize("format", SAMPLES)
@pytest.mark.parametrize("moved_to", [None, "utterance"])
def test_any_text_under_any_key_is_imported_reported_or_refused(format, moved_to):
    usual_notes = read(*SAMPLES[format]).notes
    for *route, key in places(SAMPLES[format]):
        if moved_to and "replacement_history" in route:
            continue  # A copy of a message that the file holds elsewhere.
        lines = json.loads(json.dumps(SAMPLES[format]))
        del follow(lines, route)[key]
        follow(lines, route)[moved_to or key] = "the brass lantern"
        try:
            transcript = read(*lines)
        except TranscriptError:
            assert moved_to
            continue
        shown = [getattr(event, "parts", None) or getattr(event, "text", "") for event in transcript.events]
        reported = any(" at line " in note for note in set(transcript.notes) - set(usual_notes))
        assert b"brass lantern" in msgspec.json.encode(shown) or reported, (route, key)


@pytest.mark.parametrize("format", SAMPLES)
def test_a_value_of_the_wrong_type_anywhere_is_read_or_refused(format):
    def routes(value, route=()):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield *route, key
            yield from routes(inner, (*route, key)) if isinstance(inner, dict | list) else ()

    outcomes = set()
    for *route, key in routes(SAMPLES[format]):
        for wrong in (None, 7, "x", [[]], {"a": []}):
            lines = copy.deepcopy(SAMPLES[format])
            follow(lines, route)[key] = wrong
            try:
                outcomes.add(bool(msgspec.json.decode(msgspec.json.encode(read(*lines).events), type=list[Event])))
            except TranscriptError:
                outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("name", "format", "messages"),
    [
        ("atif.json", "atif", 5),
        ("codex.jsonl", "codex", 9),
        ("cursor.jsonl", "cursor", 2),
        ("droid.jsonl", "droid", 5),
        ("gemini-cli.json", "gemini-cli", 3),
        ("opencode.json", "opencode", 4),
    ],
)
def test_other_programs_samples_are_read_whole(corpus, name, format, messages):
    transcript = read_transcript(corpus / "other-agents" / name)
    assert (transcript.format, len(transcript.messages)) == (format, messages)
    assert not noted(transcript, "answer no call") + noted(transcript, "other keys")
