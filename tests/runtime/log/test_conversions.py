"""Messages in OpenAI's and Anthropic's formats, into the log and out again."""

import copy

import msgspec
import pytest
from msgspec.structs import replace

from foldline.runtime import AssistantMessage, Event, Text, Thinking, ToolCall, ToolResult, from_chat, to_chat
from foldline.runtime.log.anthropic_messages import from_anthropic, to_anthropic
from foldline.runtime.log.openai_responses import from_responses, to_responses

PNG = "data:image/png;base64,cG5nIGJ5dGVz"
CACHED = {"cache_control": {"type": "ephemeral"}}
SIGNED = {"type": "thinking", "thinking": "Hm", "signature": "c2ln"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5nIGJ5dGVz"}}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]}


def use(id):
    return {"type": "tool_use", "id": id, "name": "f", "input": {"path": "é", "text": "x"}}


def result(id, **more):
    return {"type": "tool_result", "tool_use_id": id, **more}


def chat_call(id, **more):
    return {"id": id, "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}, **more}


def said(*texts, **more):
    content = [{"type": "output_text", "text": text, "annotations": []} for text in texts]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **more}


CHAT = [
    {"role": "developer", "content": [{"type": "text", "text": "Rules", **CACHED}]},
    {"role": "user", "name": "a", "content": [{"type": "image_url", "image_url": {"url": PNG, "detail": "low"}}]},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}]},
    {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "d2F2", "format": "wav"}}]},
    {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [chat_call("a", extra_content={"sig": "s"})]},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "the long result"}]},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "b", "custom": {"name": "sql", "input": "SELECT"}}]},
    {"role": "tool", "tool_call_id": "b", "content": "", "is_error": True},
    {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": None, "reasoning": "Hm"},
    {"role": "assistant", "content": [{"type": "text", "text": "One"}, {"type": "refusal", "refusal": "Two"}]},
]
ANTHROPIC = [
    {"role": "system", "content": [{"type": "text", "text": "Rules", **CACHED}]},
    {"role": "user", "content": "user"},
    {"role": "user", "content": [IMAGE | CACHED, {"type": "image", "source": {"type": "url", "url": "https://a.b"}}]},
    {"role": "assistant", "content": [SIGNED, {"type": "redacted_thinking", "data": "x"}, use("a"), use("b") | CACHED]},
    {
        "role": "user",
        "content": [
            result("a", content=[{"type": "search_result", "title": "the long result"}], is_error=False),
            result("b", content=[IMAGE], is_error=True),
            {"type": "text", "text": "And also"},
        ],
    },
    {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}, use("c"), use("d")], "id": "msg_1"},
    {"role": "user", "content": [result("c")]},
    {"role": "user", "content": [result("d", content="ok")]},
    {"role": "assistant", "content": "Done"},
    {"role": "assistant", "content": [{"type": "text", "text": "Cited", "citations": [{"cited_text": "x"}]}]},
]
RESPONSES = [
    {"role": "developer", "content": "Rules"},
    {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": PNG, "detail": "high"}]},
    {**REASONING, "encrypted_content": "gAAA", "content": None},
    said("Looking", id="msg_1", phase="commentary"),
    {"type": "web_search_call", "id": "ws_1", "action": {"query": "oars"}},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "f", "arguments": "{}", "status": "completed"},
    {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "*** Begin"},
    {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "the long result"}]},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    {"type": "computer_call", "id": "cu_1", "call_id": "c", "action": {"type": "click"}},
    {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "image_url": PNG}},
    {"type": "shell_call", "call_id": "d", "action": {"commands": ["ls"]}},
    {"type": "shell_call_output", "call_id": "d", "output": [{"stdout": "a.txt", "stderr": ""}]},
    said(""),
    said("One", "Two", id="msg_2"),
    {"role": "assistant", "content": "Plain"},
]
FORMATS = [(CHAT, from_chat, to_chat), (ANTHROPIC, from_anthropic, to_anthropic)]
FORMATS += [(RESPONSES, from_responses, to_responses)]
each_format = pytest.mark.parametrize(("given", "read", "write"), FORMATS, ids=["chat", "anthropic", "responses"])


def stored(events):
    return msgspec.json.decode(msgspec.json.encode(events), type=list[Event])


def without_thinking(events):
    return [replace(e, parts=tuple(p for p in e.parts if not hasattr(p, "origin"))) for e in events]


@each_format
def test_a_message_comes_back_as_it_went_in(given, read, write):
    before = copy.deepcopy(given)
    assert write(stored(read(given))) == before == given


@each_format
def test_what_is_written_shares_nothing_with_the_log(given, read, write):
    def empty(value):
        for item in list(value.values() if isinstance(value, dict) else value):
            if isinstance(item, dict | list):
                empty(item)
        value.clear()

    events = read(given)
    empty(write(events))
    assert write(events) == given


@each_format
def test_media_is_not_stored_a_second_time_in_a_shape(given, read, write):
    assert "cG5nIGJ5dGVz" not in str([event.extra for event in read(given)])


@each_format
def test_what_the_view_changes_is_not_undone_by_a_shape(given, read, write):
    def pruned(event):
        if isinstance(event, ToolResult):
            return replace(event, parts=(Text("[gone]"),), call_id=f"new_{event.call_id}")
        renamed = [replace(p, id=f"new_{p.id}") if isinstance(p, ToolCall) else p for p in event.parts]
        return replace(event, parts=tuple(renamed))

    written = write(map(pruned, read(given)))
    assert "the long result" not in str(written) and str(written).count("new_a") == 2
    assert {event.text for event in read(written) if isinstance(event, ToolResult)} == {"[gone]"}


@each_format
@pytest.mark.parametrize(("read_other", "write_other"), [format[1:] for format in FORMATS])
def test_any_format_can_be_written_as_any_other(given, read, write, read_other, write_other):
    def meaning(events):
        return [(e.type, e.text, [call.id for call in getattr(e, "calls", ())]) for e in events[:-2]]

    events = read(given)
    written = write_other(events)
    assert meaning(read_other(written))[:6] == meaning(events)[:6]
    assert "$shapes" not in str(written) and "\ufffc" not in str(written)
    assert ("Hm" in str(written)) == (write is write_other)


def test_a_message_in_its_usual_shape_needs_no_extra():
    usual = [{"role": "user", "content": "Hi"}]
    events = [
        *from_chat([*usual, {"role": "assistant", "content": None, "tool_calls": [chat_call("a")]}]),
        *from_anthropic([*usual, {"role": "assistant", "content": [SIGNED, use("a")]}]),
        *from_anthropic([{"role": "user", "content": [result("a", content="ok")]}]),
        *from_responses([*usual, {"type": "function_call_output", "call_id": "a", "output": "ok"}]),
    ]
    assert [event.extra for event in events] == [None] * 7


def test_thinking_has_its_origin_and_takes_the_ids_that_depend_on_it_when_it_goes():
    assert from_anthropic(ANTHROPIC)[3].parts[0].origin == "anthropic"
    events = from_responses(RESPONSES)
    assert (events[2].parts[0].text, events[2].parts[0].origin) == ("Hm", "openai-responses")
    written = str(to_responses(without_thinking(events)))
    assert [id for id in ("rs_1", "msg_1", "fc_1", "cu_1", "commentary") if id in written] == ["cu_1", "commentary"]


def test_a_result_that_the_kernel_wrote_is_of_its_calls_kind():
    reply = from_responses([RESPONSES[6], RESPONSES[9]])
    items = to_responses([*reply, ToolResult("b", (Text("Not run"),)), ToolResult("c", (Text("Not run"),))])
    kinds = ["custom_tool_call", "function_call", "custom_tool_call_output", "function_call_output"]
    assert [item["type"] for item in items] == kinds


def test_the_objects_of_the_sdks_are_taken():
    from anthropic.types import ThinkingBlock

    given = [{"role": "assistant", "content": [ThinkingBlock(**SIGNED)]}]
    assert to_anthropic(from_anthropic(given)) == [{"role": "assistant", "content": [SIGNED]}]


def test_older_and_rarer_chat_forms_are_read():
    old, answer, refusal, spoken, lone = from_chat(
        [
            {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
            {"role": "function", "name": "f", "content": "3"},
            {"role": "assistant", "content": None, "refusal": "No.", "reasoning": "Hm"},
            {"role": "assistant", "content": None, "audio": {"id": "a", "transcript": "Hello"}},
            {"role": "user", "content": {"type": "text", "text": "A lone block"}},
        ]
    )
    assert (old, answer.call_id, answer.text) == (AssistantMessage((ToolCall("", "f"),)), "", "3")
    assert refusal.parts == (Thinking("Hm", "openai-chat"), Text("No."))
    assert (spoken.text, lone.text) == ("Hello", "A lone block")


@pytest.mark.parametrize("read", [from_chat, from_anthropic, from_responses])
@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "user", "parts": [{"text": "Hi"}]}, 'under "parts"'),
        ({"role": "user", "content": "", "Content": "Hi"}, 'under "Content"'),
        ({"role": "assistant", "message": {"content": [{"type": "text", "text": "Hi"}]}}, 'under "message"'),
        ({"role": "assistant", "content": None, "utterance": "Hi there"}, 'under "utterance"'),
        ({"role": "user", "q": "Hi"}, '"content" is missing'),
        ({"role": "user", "content": "six oars", "tool_call_id": "a"}, "result"),
        ({"role": "user", "content": [use("a")]}, "tool_use"),
        ({"role": "user", "content": 7}, "must be text"),
        ({"role": "model", "content": "Hi"}, "'model' is unknown"),
        ({"content": "Hi"}, "no 'role'"),
        ("Hi", "is not"),
    ],
)
def test_what_would_be_misread_is_refused(read, message, cause):
    with pytest.raises(ValueError, match=f" 2 .*{cause}"):
        read([{"role": "user", "content": "Fine"}, message])


@pytest.mark.parametrize("part", [result("a", content="ok"), {"type": "reasoning", "text": "Hm"}])
def test_another_apis_part_is_not_taken_for_chat_text(part):
    with pytest.raises(ValueError, match="not supported"):
        from_chat([{"role": "user", "content": [part]}])
