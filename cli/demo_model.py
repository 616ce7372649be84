"""The demo's stand-in for a model. It follows a script, and all that it knows comes from the request it is sent."""

from __future__ import annotations

import re

import anyio
import msgspec

from foldline.runtime.compaction.prompt import HEADINGS
from foldline.runtime.log.content import ToolCall
from foldline.runtime.log.events import AssistantMessage, ToolResult, UserMessage
from foldline.runtime.provider import Request

_PATH = re.compile(r"\b\w+/\w+\.py\b")
_DEFINED = re.compile(r"^(?:async def|def|class) ([A-Za-z]\w*)", re.MULTILINE)
_CONSTANT = re.compile(r"value of (\w+)")


async def reply_to(request: Request, pause: float) -> str | list[str | ToolCall]:
    await anyio.sleep(pause)
    last = request.messages[-1]
    asked = next((m for m in reversed(request.messages) if isinstance(m, UserMessage) and m.kind == "request"), None)
    if isinstance(last, UserMessage) and f"## {HEADINGS[0]}" in last.text:
        return _summary(request)
    task = asked.text if asked else ""
    if wanted := _CONSTANT.search(task):
        if not isinstance(last, ToolResult):
            return [_call("search_history", query=f"{wanted[1]} =")]
        found = re.search(rf"{wanted[1]} = ([\d_.]+)", last.text)
        return f"{wanted[1]} is {found[1]}." if found else "The history does not say."
    paths, done = _PATH.findall(task), _done(request)
    notes: list[str | ToolCall] = [_note(done[-1], last.text)] if isinstance(last, ToolResult) and done else []
    if left := [path for path in paths if path not in done]:
        return [*notes, _call("read_file", path=left[0])]
    return [*notes, f"\nThat is all {len(paths)} files."]


def _call(name: str, **arguments: str) -> ToolCall:
    return ToolCall("call", name, msgspec.json.encode(arguments).decode())


def _note(path: str, source: str) -> str:
    purpose = source.partition("\n")[0].strip('"')
    return f"{path}: {purpose} It defines {', '.join(_DEFINED.findall(source)) or 'nothing public'}."


def _done(request: Request) -> list[str]:
    """The files read so far, by the checkpoint's account and then by the calls that are still shown."""
    folded = re.search(r"^Read so far: .*", request.messages[0].text, re.MULTILINE)
    calls = (call for message in request.messages if isinstance(message, AssistantMessage) for call in message.calls)
    return _PATH.findall(" ".join([folded[0] if folded else "", *(call.arguments for call in calls)]))


def _summary(request: Request) -> str:
    sections = (
        "Read the listed source files, and say what each is for.",
        f"Read so far: {', '.join(_done(request)) or 'none'}",
        "None.",
        "One file at a time.",
        "Go on with the first listed file that has not been read.",
        "This summary is scripted. The files' text is in the history.",
    )
    return "\n\n".join(f"## {heading}\n{text}" for heading, text in zip(HEADINGS, sections, strict=True))
