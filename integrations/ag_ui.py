"""Serves sessions to AG-UI clients, such as `HttpAgent` and CopilotKit. It needs the `ag-ui` extra."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, assert_never
from uuid import uuid4

from msgspec import Struct

from foldline.runtime import Media, Text

from .chat import Access, ChatRequest, files, ids
from .chat.app import ChatApp, convert
from .chat.asgi import Refusal
from .chat.commands import Answer, Command, Outcome, Rejoin, Result, Say, Verdict, as_parts, check_count
from .chat.reading import Session, TurnReader
from .chat.transcript import (
    Call,
    Called,
    Change,
    Edited,
    Exchange,
    Fold,
    Notice,
    Parts,
    Returned,
    Steering,
    Step,
    Withdrawn,
    Words,
    Written,
    text_of,
)

try:
    from ag_ui import core as ag
    from ag_ui.encoder import EventEncoder
    from pydantic import ValidationError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("AG-UI needs an extra: pip install 'foldline[ag-ui]'", name=error.name) from error

__all__ = ["AGUIApp", "Access", "ChatRequest"]

_FOLD = "foldline.fold"
# Without this, the client keeps a fold that a snapshot leaves out, or drops the application's own activities.
_OWNS_FOLDS = {"@ag-ui/client": {"authoritativeActivityTypes": [_FOLD]}}
_VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}, "editedArgs": {"type": "object"}},
    "required": ["approved"],
}

_encoder = EventEncoder()


class AGUIApp(ChatApp):
    """An ASGI application that speaks AG-UI 1.0. Mount it at the client's `url`.

    Args:
        kernel (RuntimeKernel): It must be open while requests are served.
        authorize (Authorize): Says which session a request acts on, or refuses it. It may be sync or async.
        show_errors (bool): Send the text of failed calls and turns, which comes from exceptions, in place of a fixed
            sentence.
        max_body_bytes (int): A larger request is refused.

    Raises:
        TypeError: `kernel` is not a kernel, or `authorize` is not a function.
    """

    def _parse(self, body: dict[str, Any]) -> tuple[str, Command]:
        outline = convert(body, _Outline)
        newest = _newest(outline.messages)
        check_count([*newest, *(outline.resume or ())], "new messages and answers")
        for message in newest:
            check_count(content if isinstance(content := message.get("content"), list) else (), "parts in a message")
        run_id = ids.checked(outline.run_id, "run id")
        try:
            run = ag.RunAgentInput.model_validate(
                {"threadId": outline.thread_id, "runId": run_id, "messages": newest, "resume": outline.resume}
            )
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            where = ".".join(str(key) for key in problem["loc"] if isinstance(key, str))
            raise Refusal(422, f"The body is not valid: {problem['msg']:.200} - at {where:.100}") from None
        return run.thread_id, _command(run, outline.messages)

    def _messages(self, exchanges: list[Exchange]) -> list[dict[str, Any]]:
        return [message.model_dump(mode="json", by_alias=True) for message in _messages_of(exchanges)]

    async def _rejoin(self, session: Session) -> Outcome:
        turn = await session.last_turn()
        is_over = turn is None or turn.status == "completed"
        return Outcome(None if is_over else turn, seen=None)

    async def _events(self, request: ChatRequest, session: Session, outcome: Outcome) -> AsyncGenerator[bytes, None]:
        run: dict[str, Any] = {"thread_id": request.chat_id, "run_id": request.body.get("runId") or str(uuid4())}
        yield _encode([ag.RunStartedEvent(**run, protocol_version=ag.PROTOCOL_VERSION)])
        if not outcome.turn:
            finished = ag.RunFinishedEvent(**run, outcome=ag.RunFinishedSuccessOutcome())
            yield _encode([_snapshot(await session.history()), finished])
            return
        reader = TurnReader(session, await session.events_of(outcome.turn), outcome.seen)
        writer = _EventWriter()
        earlier: list[Exchange] | None = None

        async def snapshot() -> ag.BaseEvent:
            nonlocal earlier
            earlier = await session.history(before=reader.first_seq) if earlier is None else earlier
            return _snapshot([*earlier, reader.exchange], writer.void_thinking)

        if not outcome.is_new:  # The client may have more than the log does, or less.
            yield _encode([await snapshot()])
        async with aclosing(reader.changes()) as batches:
            async for changes in batches:
                events: list[ag.BaseEvent] = []
                for change in changes:
                    events += writer.events(change)
                    if isinstance(change, Withdrawn | Edited):  # No other event can change what has been sent.
                        events.append(await snapshot())
                yield _encode(events)
        yield _encode([*writer.close(), _ending(reader.exchange, run)])

    def _error_event(self, message: str) -> bytes:
        return _encode([ag.RunErrorEvent(message=message)])


# Requests


class _Outline(Struct, rename="camel"):
    """The keys that are read. A client's `tools`, `context` and `state` would be a way to instruct the model."""

    thread_id: str
    run_id: str
    messages: list[dict[str, Any]]
    resume: list[Any] | None = None


class _VerdictPayload(Struct, rename="camel"):
    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


def _newest(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages after the assistant's last. The log has the rest."""
    places = range(len(messages), 0, -1)
    return messages[next((place for place in places if messages[place - 1].get("role") == "assistant"), 0) :]


def _command(run: ag.RunAgentInput, history: list[dict[str, Any]]) -> Command:
    own = [each for each in run.messages if isinstance(each, ag.UserMessage | ag.ToolMessage)]
    said = own[-1] if own and isinstance(own[-1], ag.UserMessage) and not ids.is_made_up(own[-1].id) else None
    entries = run.resume or []
    # A client must cancel its open interrupts to send a new message. That message closes them anyway.
    if said and all(entry.status == "cancelled" for entry in entries):
        users = (str(each.get("id")) for each in reversed(history) if each.get("role") == "user")
        previous_id = next((each for each in users if each != said.id and not ids.is_made_up(each)), "")
        return Say(said.id, _parts(said.content), "always", attempt=run.run_id, previous_id=previous_id)
    results = [_result(each) for each in own if isinstance(each, ag.ToolMessage) and not ids.is_made_up(each.id)]
    if entries or results:
        return Answer([_verdict(entry) for entry in entries], results, said.id if said else "")
    return Rejoin()


def _verdict(entry: ag.ResumeEntry) -> Verdict:
    if entry.status == "cancelled":
        return Verdict(entry.interrupt_id, False)
    try:
        payload = convert(entry.payload, _VerdictPayload)
    except Refusal:
        wanted = '{"approved": true or false}, and may have a "reason" and an object "editedArgs"'
        raise Refusal(422, f"The payload that resolves an approval is {wanted}.") from None
    return Verdict(entry.interrupt_id, payload.approved, payload.reason or "", payload.edited_args)


def _result(message: ag.ToolMessage) -> Result:
    value = message.content if isinstance(message.content, str) else list(_parts(message.content))
    return Result(message.tool_call_id, value, message.error or None)


def _parts(content: str | Sequence[ag.ContentPart]) -> Parts:
    items: list[str | Text | Media] = []
    for part in [ag.TextPart(text=content)] if isinstance(content, str) else content:
        if isinstance(part, ag.TextPart):
            items.append(part.text)
        elif isinstance(part.source, ag.DataSource):
            items.append(files.from_base64(part.source.mime_type, part.source.value))
        else:
            items.append(files.from_url(part.source.value))
    return as_parts(items)


# The stream


class _EventWriter:
    """Turns changes into events. The client refuses content for a message that is not open, so this keeps track."""

    def __init__(self) -> None:
        self._open_id = ""
        self._endings: list[ag.BaseEvent] = []
        self.void_thinking = ""  # The id of a reasoning message that has just been withdrawn.

    def events(self, change: Change) -> Iterator[ag.BaseEvent]:
        self.void_thinking = ""
        match change:
            case Words(step, "text", delta):
                if self._open_id != step.id:
                    yield from self.close()
                    self._open_id, self._endings = step.id, [ag.TextMessageEndEvent(message_id=step.id)]
                    yield ag.TextMessageStartEvent(message_id=step.id, role="assistant")
                yield ag.TextMessageContentEvent(message_id=step.id, delta=delta)
            case Words(step, _, delta):
                if self._open_id != (thinking_id := _thinking_id(step)):
                    yield from self.close()
                    self._open_id = thinking_id
                    ends = ag.ReasoningMessageEndEvent, ag.ReasoningEndEvent
                    self._endings = [end(message_id=thinking_id) for end in ends]
                    yield ag.ReasoningStartEvent(message_id=thinking_id)
                    yield ag.ReasoningMessageStartEvent(message_id=thinking_id, role="reasoning")
                yield ag.ReasoningMessageContentEvent(message_id=thinking_id, delta=delta)
            case Withdrawn(step):
                self.void_thinking = _thinking_id(step) if step.thinking else ""
                yield from self.close()
            case Written():
                yield from self.close()
            case Called(step, call):
                yield ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.name, parent_message_id=step.id)
                yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
                yield ag.ToolCallEndEvent(tool_call_id=call.id)
            case Edited():
                pass
            case Returned(call):
                result = _tool_message(call)
                yield ag.ToolCallResultEvent(
                    message_id=result.id, tool_call_id=call.id, content=result.content, metadata=result.metadata
                )
            case Steering(message_id, text):
                yield ag.TextMessageStartEvent(message_id=message_id, role="user")
                yield ag.TextMessageContentEvent(message_id=message_id, delta=text)
                yield ag.TextMessageEndEvent(message_id=message_id)
            case Fold(message_id, facts):
                yield ag.ActivitySnapshotEvent(message_id=message_id, activity_type=_FOLD, content=facts)
            case Notice(name, facts):
                yield ag.CustomEvent(name=f"foldline.{name}", value=facts)
            case _:
                assert_never(change)

    def close(self) -> list[ag.BaseEvent]:
        """End the message that is being written."""
        endings, self._open_id, self._endings = self._endings, "", []
        return endings


def _ending(exchange: Exchange, run: dict[str, Any]) -> ag.BaseEvent:
    if exchange.error:
        return ag.RunErrorEvent(message=exchange.error, code=exchange.status)
    metadata = {"foldline": {"status": exchange.status}}
    if exchange.status in ("stopped", "limit_reached"):
        return ag.RunFinishedEvent(**run, outcome=ag.RunFinishedCancelledOutcome(), metadata=metadata)
    if interrupts := [_interrupt(call) for call in exchange.calls if call.awaits_approval]:
        return ag.RunFinishedEvent(
            **run, outcome=ag.RunFinishedInterruptOutcome(interrupts=interrupts), metadata=metadata
        )
    pending = [call.id for call in exchange.calls if call.awaits_result]
    outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)
    return ag.RunFinishedEvent(**run, outcome=outcome, metadata=metadata)


def _interrupt(call: Call) -> ag.Interrupt:
    return ag.Interrupt(
        id=call.approval_id,
        reason="tool_call",
        message=f"Allow {call.name}?",
        tool_call_id=call.id,
        response_schema=_VERDICT_SCHEMA,
    )


def _encode(events: Iterable[ag.BaseEvent]) -> bytes:
    return "".join(map(_encoder.encode, events)).encode()


# The history


def _snapshot(exchanges: Sequence[Exchange], void_thinking: str = "") -> ag.BaseEvent:
    messages = list(_messages_of(exchanges))
    if void_thinking and not any(isinstance(message, ag.ReasoningMessage) for message in messages):
        # The client keeps all its reasoning if a snapshot has none, so this one can only be emptied.
        messages.append(ag.ReasoningMessage(id=void_thinking, content=""))
    return ag.MessagesSnapshotEvent(messages=messages, metadata=_OWNS_FOLDS)


def _messages_of(exchanges: Sequence[Exchange]) -> Iterator[ag.Message]:
    for exchange in exchanges:
        if exchange.request:
            yield ag.UserMessage(id=exchange.message_id, content=_content(exchange.request))
        for item in exchange.items:
            if isinstance(item, Step):
                yield from _step_messages(item)
            elif isinstance(item, Steering):
                yield ag.UserMessage(id=item.id, content=item.text)
            else:
                yield ag.ActivityMessage(id=item.id, activity_type=_FOLD, content=item.facts)


def _step_messages(step: Step) -> Iterator[ag.Message]:
    if step.thinking:
        yield ag.ReasoningMessage(id=_thinking_id(step), content="".join(step.thinking))
    calls = [
        ag.ToolCall(id=call.id, function=ag.FunctionCall(name=call.name, arguments=call.arguments))
        for call in step.calls
        if call.is_shown
    ]
    if step.text or calls:
        yield ag.AssistantMessage(id=step.id, content="".join(step.text) or None, tool_calls=calls or None)
    yield from (_tool_message(call) for call in step.calls if call.result)


def _tool_message(call: Call) -> ag.ToolMessage:
    """A result's event has no field for an error, so that is also said in the metadata, which the event does have."""
    has_failed = call.result is not None and call.result.is_error
    return ag.ToolMessage(
        id=f"{call.id}-result",
        tool_call_id=call.id,
        content=_content(call.output),
        error=text_of(call.output) if has_failed else None,
        metadata={"foldline": {"outcome": "denied" if call.is_denied else "failed"}} if has_failed else None,
    )


def _content(parts: Parts) -> str | list[ag.ContentPart]:
    if all(isinstance(part, Text) for part in parts):
        return text_of(parts)
    return [ag.TextPart(text=part.text) if isinstance(part, Text) else _media_part(part) for part in parts]


def _media_part(media: Media) -> ag.ContentPart:
    source = ag.DataSource(value=files.to_base64(media), mime_type=media.media_type)
    return ag.ImagePart(source=source) if media.media_type.startswith("image/") else ag.DocumentPart(source=source)


def _thinking_id(step: Step) -> str:
    return f"{step.id}-thinking"
