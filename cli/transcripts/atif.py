"""A trajectory in the Agent Trajectory Interchange Format (ATIF), version 1.

Each of its `steps` is a system's or a user's message, or a reply together with what its calls returned.
"""

from __future__ import annotations

from foldline.runtime.log.content import Content, ReplyPart, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, ToolResult, UserMessage
from foldline.runtime.log.foreign import as_id, as_text, counts, refuse_misplaced_text

from .blocks import call_of, content_of, reply_of
from .draft import REPEATED, Draft
from .fields import Fields, objects, optional, required
from .source import Record

_STEP_KEYS = ("message", "reasoning_content", "tool_calls", "observation", "model_name", "extra")
_IN_LAST_RESULT = (Text("(The output of this call is in the result of the last call of the same reply.)"),)


def is_trajectory(record: Fields) -> bool:
    """Whether the record is an ATIF trajectory."""
    return "steps" in record and ("agent" in record or str(record.get("schema_version")).startswith("ATIF"))


def read_atif(records: list[Record], draft: Draft) -> None:
    """Read each trajectory. A step that was copied across a compaction is read only if its original is not here."""
    seen: set[int] = set()
    for record in records:
        _read_header(record, draft)
        for step in draft.each(record.child("steps").children()):
            said = hash(as_text([step.get(key) for key in ("source", "message", "tool_calls", "observation")]))
            if step.get("is_copied_context") and said in seen:
                draft.notes.count(REPEATED)
            else:
                _read_step(step, draft)
            seen.add(said)


def _read_header(record: Record, draft: Draft) -> None:
    has_steps = isinstance(record.value, dict) and isinstance(record.value.get("steps"), list)
    header = draft.open(record._replace(value={**record.value, "steps": []}) if has_steps else record)
    required(header, "steps", list)
    draft.report_unread(header, ("steps", "agent", "subagent_trajectories"))
    subagents = optional(header, "subagent_trajectories", list)
    draft.notes.count("Trajectories of sub-agents, skipped (what each returned is kept)", len(subagents))
    if continued := header.get("continued_trajectory_ref"):
        draft.notes.point("Files in which it continues, to be imported with --append", as_text(continued), record)


def _read_step(step: Fields, draft: Draft) -> None:
    source = required(step, "source", str)
    if source not in ("system", "user", "agent"):
        raise ValueError(f"the source {source!r} is unknown")
    refuse_misplaced_text(step, _STEP_KEYS, "message")
    draft.report_unread(step, _STEP_KEYS[:-1] if source == "agent" else ("message", "observation"))
    observation = optional(step, "observation", dict)
    draft.report_unread(observation, ("results",))
    outputs = [(as_id(it.get("source_call_id")), _output(it, draft)) for it in objects(observation, "results")]
    calls: list[ToolCall] = []
    match step:
        case {"source": "system", "extra": {"context_management": {"type": "compaction"}}}:
            parts = (*content_of(step.get("message"), draft), *(part for _, output in outputs for part in output))
            draft.summarize(UserMessage(parts).text.strip(), tokens_before=draft.context_tokens)
            return
        case {"source": "agent"}:
            calls = [call_of(call, draft) for call in objects(step, "tool_calls")]
            draft.add(_reply(step, calls, draft))
        case {"message": message} if message:
            draft.add(UserMessage(content_of(message, draft), "system" if source == "system" else "request"))
    _add_outputs(outputs, calls, draft)


def _reply(step: Fields, calls: list[ToolCall], draft: Draft) -> AssistantMessage:
    thought = optional(step, "reasoning_content", str)
    parts: list[ReplyPart] = [Thinking(thought)] if thought else []
    parts += [*reply_of(step.get("message") or None, draft), *calls]
    usage = Usage(*counts(step.get("metrics"), "prompt_tokens", "completion_tokens", "cached_tokens"))
    return AssistantMessage(tuple(parts), usage)


def _output(result: Fields, draft: Draft) -> tuple[Content, ...]:
    draft.report_unread(result, ("content", "subagent_trajectory_ref"))
    subagents = [Text(f"[sub-agent: {as_text(ref)}]") for ref in optional(result, "subagent_trajectory_ref", list)]
    return (*content_of(result.get("content"), draft), *subagents)


def _add_outputs(outputs: list[tuple[str, tuple[Content, ...]]], calls: list[ToolCall], draft: Draft) -> None:
    """An output need not name its call. A terminal agent, for one, sees a single screen after all of its commands."""
    draft.add(*(ToolResult(call_id, parts) for call_id, parts in outputs if call_id))
    answered = {call_id for call_id, _ in outputs if call_id}
    waiting = [call for call in calls if call.id not in answered]
    unnamed = [parts for call_id, parts in outputs if not call_id]
    if not (waiting and unnamed):
        draft.add(*(UserMessage(parts, "notice") for parts in unnamed if parts))
        return
    draft.notes.count("Results that name no call, paired by position", len(unnamed))
    if len(unnamed) != len(waiting):
        unnamed = [*[_IN_LAST_RESULT] * (len(waiting) - 1), tuple(part for parts in unnamed for part in parts)]
    draft.add(*(ToolResult(call.id, parts) for call, parts in zip(waiting, unnamed, strict=True)))
