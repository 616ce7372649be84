"""A line of a Claude Code session. One reply takes a line for each content block, all with the same `message.id`."""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.log.events import AssistantMessage, UserKind, UserMessage

from .anthropic import from_anthropic
from .blocks import Fields, blocks_of, content_of, optional, required, time_of
from .transcript import Draft

# Claude Code writes these in the user's name.
_ITS_OWN = ("[Request interrupted by user", "<local-command-", "<bash-stdout>", "<task-notification>")


def is_message(line: Fields) -> bool:
    return line.get("type") in ("user", "assistant")


def read_claude_code(line: Fields, draft: Draft, *, has_main_thread: bool) -> None:
    """A file with no main thread is a sub-agent's own, and then its sidechain is the conversation."""
    uuid = optional(line, "uuid", str)
    if uuid in draft.places:
        draft.notes["Lines that repeat an earlier one, skipped"] += 1
        return
    match line:
        case {"isSidechain": True} if has_main_thread:
            draft.notes["Lines of sub-agents, skipped (what each returned is kept)"] += 1
        case {"isCompactSummary": True}:
            draft.summarize(UserMessage(content_of(required(line, "message", dict).get("content"), draft)).text)
        case {"attachment": {"type": "queued_command", "prompt": prompt} as queued}:
            kind = _kind(queued, prompt)
            draft.add([UserMessage(content_of(prompt, draft), kind)], time_of(line))
        case {"attachment": {"type": "file", "filename": name, "content": {"file": {"content": str(text)}}}}:
            draft.add([UserMessage(content_of(f"The user attached {name}:\n{text}", draft), "notice")], time_of(line))
        case {"type": "system", "subtype": "local_command", "content": str(text)}:
            draft.add([UserMessage(content_of(text, draft), "notice")], time_of(line))
        case _ if is_message(line):
            _read_message(line, draft)
        case _:
            draft.notes["Bookkeeping lines, skipped"] += 1
    if uuid:
        draft.places[uuid] = len(draft.messages)


def _kind(fields: Fields, content: object) -> UserKind:
    match blocks_of(content):
        case [str(text) | {"text": str(text)}] if text.startswith(_ITS_OWN):
            return "notice"
    return "notice" if fields.get("isMeta") else "request"


def _read_message(line: Fields, draft: Draft) -> None:
    message = {"role": line["type"], **required(line, "message", dict)}
    messages = from_anthropic(message, draft, _kind(line, message.get("content")))
    # Parallel calls branch too, so only a request that follows an earlier line is a rewind.
    if isinstance(messages[0], UserMessage) and messages[0].kind == "request":
        parent = line.get("parentUuid", "")
        draft.go_back(0 if parent is None else draft.places.get(str(parent), len(draft.messages)), time_of(line))
    elif isinstance(messages[0], AssistantMessage) and line.get("isApiErrorMessage"):
        messages[0] = replace(messages[0], finish="interrupted")
        draft.notes["Replies that were aborted or failed, kept as interrupted"] += 1
    draft.add(messages, time_of(line), optional(message, "id", str))
