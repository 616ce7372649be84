"""Serves sessions to the Vercel AI SDK's `useChat`, in its UI message stream. It needs no extra package."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any, ClassVar, Literal, assert_never

import msgspec
from msgspec import Struct

from foldline.kernel import RuntimeKernel
from foldline.runtime import Media, Text

from .chat import Access, Authorize, ChatRequest, files, ids
from .chat.app import DEFAULT_MAX_BODY_BYTES, ChatApp, convert
from .chat.asgi import Refusal
from .chat.commands import Answer, Command, Outcome, Result, Say, Verdict, as_parts, check_count
from .chat.reading import Session, TurnReader
from .chat.transcript import (
    Call,
    Called,
    Change,
    Edited,
    Exchange,
    Fold,
    Notice,
    Returned,
    Steering,
    Step,
    Withdrawn,
    Words,
    Written,
    text_of,
)

__all__ = ["Access", "ChatRequest", "VercelAIApp"]

Json = dict[str, Any]

_DONE = b"data: [DONE]\n\n"
_PART_TYPES = {"text": "text", "thinking": "reasoning"}
_FINISH_REASONS = {"stop": "stop", "length": "length", "window": "length", "refusal": "content-filter"}


class VercelAIApp(ChatApp):
    """An ASGI application for `useChat`. Mount it at the client's `api`.

    Args:
        kernel: It must be open while requests are served.
        authorize: Says which session a request acts on, or refuses it. It may be sync or async.
        sdk_version: The major version of the client's `ai` package. Version 6 cannot remove text that the model has
            withdrawn, so there the part is only marked, with `providerMetadata.foldline.withdrawn`.
        show_errors: Send the text of failed calls and turns, which comes from exceptions, in place of a fixed sentence.
        max_body_bytes: A larger request is refused.

    Raises:
        TypeError: `kernel` is not a kernel, or `authorize` is not a function.
        ValueError: `sdk_version` is neither 6 nor 7.
    """

    _stream_headers: ClassVar[Mapping[str, str]] = {"x-vercel-ai-ui-message-stream": "v1"}

    def __init__(
        self,
        kernel: RuntimeKernel[Any, Any],
        *,
        authorize: Authorize,
        sdk_version: Literal[6, 7] = 7,
        show_errors: bool = False,
        max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    ) -> None:
        super().__init__(kernel, authorize=authorize, show_errors=show_errors, max_body_bytes=max_body_bytes)
        if sdk_version not in (6, 7):
            raise ValueError(f"sdk_version is 6 or 7, not {sdk_version!r}.")
        self._sdk_version = sdk_version

    def _parse(self, body: Json) -> tuple[str, Command]:
        request = convert(body, _Request)
        if not (messages := request.messages or ([request.message] if request.message else [])):
            raise Refusal(422, "The body has no message.")
        last = convert(messages[-1], _Message)
        check_count(last.parts, "parts in its last message")
        if last.role == "system":
            raise Refusal(422, "The last message must be a user's or the assistant's. A client sends no system text.")
        return request.id, _say(request, last, messages) if last.role == "user" else _answer(request, last)

    def _messages(self, exchanges: list[Exchange]) -> list[Json]:
        return [message for exchange in exchanges for message in _messages_of(exchange)]

    async def _rejoin(self, session: Session) -> Outcome | None:
        # After a reload, the client runs the external calls that are still open only if it is sent them again.
        is_live = (await session.info()).status in ("running", "awaiting_result")
        return Outcome(turn) if is_live and (turn := await session.last_turn()) else None

    async def _events(self, request: ChatRequest, session: Session, outcome: Outcome) -> AsyncGenerator[bytes, None]:
        assert outcome.turn, "Every command of this protocol has a turn."
        reader = TurnReader(session, await session.events_of(outcome.turn), outcome.seen)
        exchange, writer = reader.exchange, _ChunkWriter(self._sdk_version)
        yield _encode([{"type": "start", "messageId": exchange.reply_id, "messageMetadata": {"status": "running"}}])
        async with aclosing(reader.changes()) as batches:
            async for changes in batches:
                yield _encode(chunk for change in changes for chunk in writer.chunks(change))
        yield _encode(writer.end(exchange)) + _DONE

    def _error_event(self, message: str) -> bytes:
        return _encode([{"type": "error", "errorText": message}]) + _DONE


# Requests. Only the last message is read.


class _Request(Struct, rename="camel"):
    id: str
    messages: list[Any] = msgspec.field(default_factory=list)
    message: Any = None  # The SDK's guide has a client that sends only its last message put it here.
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None
    edited_args: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)  # Ours, by the approval's id.


class _Message(Struct):
    id: str
    role: Literal["user", "assistant", "system"]
    parts: list[Json]


class _TextPart(Struct):
    text: str


class _FilePart(Struct):
    url: str
    filename: str | None = None


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _ToolPart(Struct, rename="camel"):
    tool_call_id: str
    state: str
    provider_executed: bool | None = None
    approval: _Approval | None = None
    output: Any = None
    error_text: str | None = None


def _say(request: _Request, message: _Message, messages: list[Any]) -> Say:
    parts: list[str | Text | Media] = []
    for part in message.parts:
        if part.get("type") == "text":
            parts.append(convert(part, _TextPart).text)
        elif part.get("type") == "file":
            file = convert(part, _FilePart)
            parts.append(files.from_url(file.url, file.filename or ""))
    earlier = (each for each in reversed(messages[:-1]) if isinstance(each, dict) and each.get("role") == "user")
    previous_id = str(next(earlier, {}).get("id", ""))
    if request.trigger == "regenerate-message":
        reply_id = request.message_id if request.message_id and ids.is_made_up(request.message_id) else ""
        return Say(message.id, as_parts(parts), "always", reply_id=reply_id, previous_id=previous_id)
    is_edit = request.message_id == message.id
    return Say(message.id, as_parts(parts), "if_edited" if is_edit else "never", previous_id=previous_id)


def _answer(request: _Request, message: _Message) -> Answer:
    verdicts, results = [], []
    for part in (convert(part, _ToolPart) for part in message.parts if "toolCallId" in part):
        if part.state == "approval-responded":
            if not (approval := part.approval) or approval.approved is None:
                raise Refusal(422, "A part that is approval-responded must have approval.id and approval.approved.")
            arguments = request.edited_args.get(approval.id)
            verdicts.append(Verdict(approval.id, approval.approved, approval.reason or "", arguments))
        elif part.state in ("output-available", "output-error") and not part.provider_executed:
            error = (part.error_text or "The call failed.") if part.state == "output-error" else None
            results.append(Result(part.tool_call_id, part.output, error))
    if not (verdicts or results):
        raise Refusal(422, "The last message is the assistant's, and answers no approval or external call.")
    return Answer(verdicts, results)


# The stream


class _ChunkWriter:
    """Turns changes into chunks. The client refuses a delta for a part that is not open, so this keeps track."""

    def __init__(self, sdk_version: int) -> None:
        self._is_version_7 = sdk_version >= 7
        self._step_id = ""
        self._introduced: set[str] = set()  # The calls that the client first heard of in this response.
        self._open: dict[str, str] = {}  # The type of each part that is being written, by its id.
        self._asides: list[Json] = []  # The data parts in this step, which a reset takes away with the rest.

    def chunks(self, change: Change) -> Iterator[Json]:
        match change:
            case Words(step, kind, delta):
                yield from self._enter(step)
                part_type, part_id = _PART_TYPES[kind], f"{step.id}-{kind}"
                if part_id not in self._open:
                    if self._is_version_7:  # In version 6, a part must stay open to be marked as withdrawn.
                        yield from self._close()
                    self._open[part_id] = part_type
                    yield {"type": f"{part_type}-start", "id": part_id}
                yield {"type": f"{part_type}-delta", "id": part_id, "delta": delta}
            case Withdrawn() if self._is_version_7:
                self._open = {}
                yield {"type": "reset-step"}
                yield from self._asides
            case Withdrawn():
                yield from self._close(providerMetadata={"foldline": {"withdrawn": True}})
            case Written(step):
                yield from self._enter(step)
                yield from self._close()
            case Called(_, call):
                self._introduced.add(call.id)
                yield _input_chunk(call, for_client=False)
            case Edited(_, call):
                yield _input_chunk(call, for_client=False)
            case Returned(call):
                yield from self._verdict(call)
                yield _output_chunk(call)
            case Steering() | Fold():
                self._asides.append(_data_part(change))
                yield self._asides[-1]
            case Notice(name, facts):
                yield {"type": f"data-{name}", "data": facts, "transient": True}
            case _:
                assert_never(change)

    def end(self, exchange: Exchange) -> Iterator[Json]:
        """Approvals and external calls are asked for only now, when the turn is ready to take their answers."""
        yield from self._close()
        for call in exchange.calls if exchange.is_waiting else ():
            if call.awaits_approval:
                yield _approval_chunk(call)
            elif call.awaits_result:
                yield _input_chunk(call, for_client=True)
        if self._step_id:
            yield {"type": "finish-step"}
        yield {"type": "message-metadata", "messageMetadata": _metadata(exchange)}
        if exchange.error:
            yield {"type": "error", "errorText": exchange.error}
        elif exchange.status == "stopped":
            yield {"type": "abort"}
        else:
            finish = _FINISH_REASONS.get(exchange.finish, "other") if exchange.status == "completed" else "other"
            yield {"type": "finish", "finishReason": "tool-calls" if exchange.is_waiting else finish}

    def _verdict(self, call: Call) -> Iterator[Json]:
        """A client that is sent the message from its start has not seen how the approval was answered."""
        if call.verdict and call.id in self._introduced and self._is_version_7:
            yield _approval_chunk(call)
            reason = {"reason": call.verdict.reason} if call.verdict.reason else {}
            verdict = {"approvalId": call.approval_id, "approved": call.verdict.approved, **reason}
            yield {"type": "tool-approval-response", **verdict}

    def _enter(self, step: Step) -> Iterator[Json]:
        if step.id != self._step_id:
            if self._step_id:
                yield {"type": "finish-step"}
            self._step_id, self._asides = step.id, []
            yield {"type": "start-step"}

    def _close(self, **fields: object) -> list[Json]:
        parts, self._open = self._open, {}
        return [{"type": f"{part_type}-end", "id": part_id, **fields} for part_id, part_type in parts.items()]


def _input_chunk(call: Call, *, for_client: bool) -> Json:
    """The client runs any call that is not `providerExecuted`, and then sends its result unasked."""
    chunk = {"type": "tool-input-available", "toolCallId": call.id, "toolName": call.name}
    return {**chunk, "input": _parsed(call.arguments), "providerExecuted": not for_client}


def _approval_chunk(call: Call) -> Json:
    return {"type": "tool-approval-request", "approvalId": call.approval_id, "toolCallId": call.id}


def _output_chunk(call: Call) -> Json:
    if call.is_denied:
        return {"type": "tool-output-denied", "toolCallId": call.id}
    state, fields = _ending(call)
    return {"type": f"tool-{state}", "toolCallId": call.id, "providerExecuted": True, **fields}


def _encode(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks])


# The history


def _messages_of(exchange: Exchange) -> Iterator[Json]:
    if exchange.request:
        yield {"id": exchange.message_id, "role": "user", "parts": [_content_part(part) for part in exchange.request]}
    parts: list[Json] = []
    for item in exchange.items:
        parts += _step_parts(item, exchange) if isinstance(item, Step) else [_data_part(item)]
    if parts or exchange.turn_id:
        # The client refuses a history in which a message has no parts.
        parts = parts or [{"type": "step-start"}]
        yield {"id": exchange.reply_id, "role": "assistant", "metadata": _metadata(exchange), "parts": parts}


def _step_parts(step: Step, exchange: Exchange) -> Iterator[Json]:
    yield {"type": "step-start"}
    if step.thinking:
        yield {"type": "reasoning", "id": f"{step.id}-thinking", "text": "".join(step.thinking), "state": "done"}
    if step.text:
        yield {"type": "text", "text": "".join(step.text), "state": "done"}
    yield from (_tool_part(call, exchange.is_waiting) for call in step.calls if call.is_shown)


def _tool_part(call: Call, is_waiting: bool) -> Json:
    part: Json = {"type": f"tool-{call.name}", "toolCallId": call.id, "state": "input-available"}
    part |= {"input": _parsed(call.arguments), "providerExecuted": not call.awaits_result}
    if call.verdict:
        reason = {"reason": call.verdict.reason} if call.verdict.reason else {}
        part["approval"] = {"id": call.approval_id, "approved": call.verdict.approved, **reason}
    if call.result:
        state, fields = ("output-denied", {}) if call.is_denied else _ending(call)
        return {**part, "state": state, **fields}
    if call.awaits_approval and is_waiting:
        return {**part, "state": "approval-requested", "approval": {"id": call.approval_id}}
    return {**part, "state": "approval-responded"} if call.verdict and not call.is_external else part


# What the stream and the history share


def _ending(call: Call) -> tuple[str, Json]:
    if call.result and call.result.is_error:
        return "output-error", {"errorText": text_of(call.output)}
    if any(isinstance(part, Media) for part in call.output):
        return "output-available", {"output": [_content_part(part) for part in call.output]}
    return "output-available", {"output": _parsed(text_of(call.output))}


def _parsed(text: str) -> object:
    """The log has arguments and results as text. Components want an object or a list as such."""
    try:
        return msgspec.json.decode(text) if text.lstrip().startswith(("{", "[")) else text
    except (msgspec.MsgspecError, RecursionError):
        return text


def _content_part(part: Text | Media) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    url = f"data:{part.media_type};base64,{files.to_base64(part)}"
    return {"type": "file", "mediaType": part.media_type, "url": url, **({"filename": part.name} if part.name else {})}


def _data_part(item: Steering | Fold) -> Json:
    if isinstance(item, Steering):
        return {"type": "data-steering", "id": item.id, "data": {"text": item.text}}
    return {"type": "data-fold", "id": item.id, "data": item.facts}


def _metadata(exchange: Exchange) -> Json:
    return {"status": exchange.status, **({"error": exchange.error} if exchange.error else {})}
