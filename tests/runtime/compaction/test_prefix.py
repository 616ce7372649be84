import json

from foldline.runtime import AssistantMessage, Text, ToolCall, ToolResult, UserMessage, select_safe_compaction_prefix
from support.history import asks, says, uses


def event_of(spec):
    marks = {"partial": spec.get("partial", False), "extra": {"pinned": spec.get("pinned", False)}}
    match spec["kind"]:
        case "user":
            return UserMessage((Text("u"),), **marks)
        case "assistant":
            return AssistantMessage((Text("a"),), **marks)
        case "tool_call":
            return AssistantMessage((ToolCall(spec["call_id"], "t"),), **marks)
    return ToolResult(spec["call_id"], (Text("r"),), **marks)


def test_every_reference_case_agrees(corpus):
    cases = [json.loads(line) for line in (corpus / "safe-prefix.jsonl").read_text().splitlines()]
    answers = {
        case["name"]: select_safe_compaction_prefix(
            [event_of(spec) for spec in case["events"]],
            reserve_tail_events=case["reserve_tail"],
            is_pinned=lambda event: event.extra["pinned"],
        )
        for case in cases
    }
    assert len(cases) == 290
    assert answers == {case["name"]: case["expected"] for case in cases}


def test_a_batch_and_its_results_are_one_unit():
    batch = AssistantMessage((ToolCall("a", "t"), ToolCall("b", "t")))
    events = [asks("go"), batch, ToolResult("a", (Text("1"),)), ToolResult("b", (Text("2"),))]
    assert [select_safe_compaction_prefix(events, reserve_tail_events=n) for n in range(5)] == [4, 1, 1, 1, None]


def test_an_open_call_is_not_folded_because_its_id_was_answered_before():
    assert select_safe_compaction_prefix([asks("go"), *uses("t"), uses("t")[0]]) == 3


def test_each_event_is_looked_at_once_even_behind_an_open_call():
    events = [asks("go"), uses("t")[0], *[says("more")] * 50_000]
    looks = []
    assert select_safe_compaction_prefix(events, is_pinned=looks.append) == 1
    assert len(looks) == len(events)
