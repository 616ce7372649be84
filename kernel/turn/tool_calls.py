"""Runs a reply's calls side by side. Whatever goes wrong in one becomes a result that the model can act on."""

from __future__ import annotations

import logging

import anyio
from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.errors import describe
from foldline.kernel.history.reader import EventRefused
from foldline.kernel.session.messages import Commit, Job, Setup
from foldline.kernel.tools.context import ToolContext
from foldline.kernel.tools.recall import recall
from foldline.kernel.tools.tool import ToolError
from foldline.kernel.user_code import contained
from foldline.runtime.log.chain import MAX_EVENT_BYTES
from foldline.runtime.log.content import Content, Text, ToolCall
from foldline.runtime.log.events import ApprovedCallStarted, Event, ToolResult
from foldline.runtime.log.normalize import error_result
from foldline.runtime.log.state import OpenCall
from foldline.runtime.sizing.size import Size
from foldline.runtime.sizing.tokens import count_bytes, count_tokens, fitting_length
from foldline.runtime.view.render import clipped
from foldline.runtime.view.text import RECALL_TOOLS

from .admission import count

MAX_PARALLEL_CALLS = 128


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
        if call.name in RECALL_TOOLS:
            return (Text(await recall(session.log, call, await self._share())),)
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
