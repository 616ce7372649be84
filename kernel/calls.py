"""Runs a reply's calls side by side. Whatever goes wrong in one becomes a result that the model can act on."""

from __future__ import annotations

import logging

import anyio
from anyio import to_thread
from msgspec import Struct
from msgspec.structs import replace

from ..runtime.chain import MAX_EVENT_BYTES
from ..runtime.content import Content, Text, ToolCall
from ..runtime.display import clipped
from ..runtime.events import ApprovedCallStarted, Event, ToolResult
from ..runtime.intake import error_result
from ..runtime.size import Size
from ..runtime.state import OpenCall
from ..runtime.tokens import count_bytes, count_tokens, fitting_length
from . import tracing
from .admission import count
from .context import ToolContext
from .errors import contained, describe
from .log import EventRefused
from .schema import codec_for
from .search import read_page, search_page
from .tools import ToolError
from .work import Commit, Job, Setup

MAX_PARALLEL_CALLS = 128
_PAGE_TOKENS = 1500


class _Search(Struct):
    query: str


class _Read(Struct):
    seq: int
    offset: int = 0


async def run_calls(job: Job, setup: Setup) -> None:
    """Answer every open call that is not waiting for approval."""
    ready = [call for call in job.session.view.state.calls.values() if not call.pending]
    batch = _Batch(job, setup, len(job.turn.calls) or 1)
    if len(ready) == 1:
        return await batch.answer(ready[0])
    waiting = iter(ready)

    async def work() -> None:
        for call in waiting:
            await batch.answer(call)

    async with anyio.create_task_group() as group:
        for _ in ready[:MAX_PARALLEL_CALLS]:
            group.start_soon(work)
    return None


class _Batch:
    def __init__(self, job: Job, setup: Setup, size: int) -> None:
        self.job, self.setup, self.size = job, setup, size
        self.session = job.session

    async def answer(self, unanswered: OpenCall) -> None:
        call, verdict = unanswered.call, unanswered.answer
        if verdict and not verdict.approved:
            return await self._commit(error_result(call, f"The call was denied and not run. {verdict.reason}".strip()))
        if verdict:
            await self._commit(ApprovedCallStarted(call.id))
        names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        try:
            with tracing.span("execute_tool", call.name, names), contained():
                result = ToolResult(call.id, await self._run(call), call.name)
        except Exception as error:
            tracing.log(
                logging.WARNING, "tool_failed", session_id=self.session.id, tool=call.name, error=type(error).__name__
            )
            result = error_result(call, str(error) if isinstance(error, ToolError) else describe(error))
        with anyio.CancelScope(shield=True):  # The tool has run, so its result is kept even if the turn is stopping.
            try:
                await self._commit(await self._clip(result))
            except EventRefused:
                await self._commit(
                    error_result(call, f"The call ran, but its result is over {MAX_EVENT_BYTES:,} bytes.")
                )
        return None

    async def _run(self, call: ToolCall) -> tuple[Content, ...]:
        job, session = self.job, self.session
        if tool := self.setup.tools.get(call.name):
            ids = session.id, job.turn.turn_id, call.id
            return await tool.run(
                call.arguments, lambda: ToolContext(session.pool.kernel, *ids, job.deps, self._commit)
            )
        if call.name == "search_history":
            query = codec_for(_Search).decode(call.arguments).query
            return (Text(await search_page(session.log, query, min(await self._share(), _PAGE_TOKENS))),)
        if call.name == "read_history":
            place = codec_for(_Read).decode(call.arguments)
            return (
                Text(await read_page(session.log, place.seq, place.offset, min(await self._share(), _PAGE_TOKENS))),
            )
        names = ", ".join(spec.name for spec in session.view.tools) or "none"
        raise ToolError(f"There is no tool named {call.name[:100]!r}. The tools are: {names}.")

    async def _share(self) -> int:
        floor = self.session.view.floor()
        await count(floor)
        return self.setup.budget(self.session.view).result_share(sum(map(Size.tokens, floor)), self.size)

    async def _clip(self, result: ToolResult) -> ToolResult:
        text, view = result.text, self.session.view
        # The whole view is at least the floor, so this share is never too large, and it needs no tokenizer.
        if count_bytes(text) <= self.setup.budget(view).result_share(view.bound(), self.size):
            return result
        return replace(result, clip=await to_thread.run_sync(_clip_length, text, await self._share()))

    async def _commit(self, event: Event) -> None:
        await self.session.ask(Commit(self.job, (event,)))


def _clip_length(text: str, tokens: int) -> int:
    """How many characters of `text` to show, or 0 for all of them."""
    length = fitting_length(text, tokens)
    if length == len(text):
        return 0
    while length > 1 and (used := count_tokens(clipped(text, length, 0))) > tokens:
        length = length * tokens * 19 // (used * 20)
    return max(length, 1)
