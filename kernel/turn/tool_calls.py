"""Runs a reply's calls. Whatever goes wrong in a tool becomes a result that the model can act on."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.errors import EventRefused
from foldline.kernel.hooks import HookContext
from foldline.kernel.ports import TurnPort
from foldline.kernel.setup import Setup, in_charge
from foldline.kernel.tools.recall import recall
from foldline.kernel.tools.tool import Tool, ToolError
from foldline.kernel.user_code import contained
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.log.chain import MAX_EVENT_BYTES
from foldline.runtime.log.content import Content, Text, ToolCall, clean
from foldline.runtime.log.events import (
    ApprovedCallStarted,
    Event,
    HandedOff,
    QueuedCallStarted,
    ResultRequested,
    ToolResult,
)
from foldline.runtime.log.recovery import NOT_RUN, error_result
from foldline.runtime.log.state import OpenCall
from foldline.runtime.turn import with_arguments
from foldline.runtime.updates import ToolProgress
from foldline.runtime.view.text import RECALL_NAMES

from .call_order import in_groups
from .results import clipped, failure_result, noting_edits, result_share

MAX_PARALLEL_CALLS = 128


class ToolCalls:
    """The open calls of the latest reply."""

    def __init__(self, port: TurnPort, setup: Setup, budget: Budget, hook_context: HookContext[Any]) -> None:
        self._port, self._setup, self._budget, self._hook_context = port, setup, budget, hook_context
        self._count = len(port.turn.calls) or 1
        self._answered: list[tuple[ToolCall, ToolResult]] = []
        self._succeeded: set[str] = set()
        self.waiting: list[str] = []  # The ids of the calls that `run` could not get past.

    @property
    def _open(self) -> dict[str, OpenCall]:
        return self._port.view.state.calls

    async def run(self) -> list[tuple[ToolCall, ToolResult]]:
        """Answer calls until all have results, or one waits for an approval or an external result."""
        calls = [each.call for each in self._open.values()]
        groups = in_groups(calls, self._setup) if len(calls) > 1 else [calls]
        for group, following in zip(groups, [*groups[1:], []], strict=True):
            unanswered = (self._open[call.id] for call in group if call.id in self._open)
            ready = [each for each in unanswered if not each.is_waiting]
            if len(group) == len(ready) == 1:  # A task group would cost more than a quick tool does.
                await self._answer(ready[0], following)
            elif ready:
                await self._answer_side_by_side([each for each in ready if not self._is_external(each)])
                for each in filter(self._is_external, ready):  # The application gets them in the order written.
                    await self._answer(each)
            self.waiting = [call.id for call in group if call.id in self._open]
            if self.waiting:
                break
        return self._answered

    def _is_external(self, unanswered: OpenCall) -> bool:
        tool = self._setup.tools.get(unanswered.call.name)
        return tool is not None and tool.external

    async def _answer_side_by_side(self, calls: Sequence[OpenCall]) -> None:
        async def work(waiting: Iterator[OpenCall]) -> None:
            for each in waiting:
                await self._answer(each)

        shared = iter(calls)
        async with anyio.create_task_group() as group:
            for _ in calls[:MAX_PARALLEL_CALLS]:
                group.start_soon(work, shared)

    async def _answer(self, unanswered: OpenCall, following: Sequence[ToolCall] = ()) -> None:
        await anyio.lowlevel.checkpoint_if_cancelled()
        port, answer = self._port, unanswered.answer
        call, tool = with_arguments(unanswered.call, answer), self._setup.tools.get(unanswered.call.name)
        if answer and not answer.approved:
            return await port.commit(error_result(call, f"The call was denied and not run. {answer.reason}".strip()))
        if tool and tool.external and _has_valid_arguments(tool, call):
            return await self._hand_out(tool, call)
        if answer:
            await port.commit(ApprovedCallStarted(call.id))
        elif unanswered.queued and not unanswered.started:
            await port.commit(QueuedCallStarted(call.id))

        async def run_tool() -> ToolResult:
            return noting_edits(await self._run(call), answer)

        hooks = self._setup.hooks
        result = await (hooks.call_tool(self._hook_context, call, run_tool) if hooks.around_tool else run_tool())
        if tool and tool.keep_latest and not result.is_error:
            result = replace(result, keep=True)
        self._answered.append((call, result))
        is_stopping = anyio.current_effective_deadline() <= anyio.current_time() if following else False
        then = [*self._hand_off(call, result), *(() if is_stopping else self._start_of(following))]
        with anyio.CancelScope(shield=True):  # The tool has run, so its result is kept even if the turn is stopping.
            try:
                await port.commit(await clipped(result, port, self._budget, self._count), *then)
            except EventRefused:
                problem = f"The call ran, but its result is over {MAX_EVENT_BYTES:,} bytes."
                await port.commit(error_result(call, problem), *then)
        return None

    async def _hand_out(self, tool: Tool, call: ToolCall) -> None:
        """Have the application run an external call, unless a hook answers or refuses it first.

        The result may come days later and to another process, so a hook that gets as far as making the call is
        cancelled there. It runs again, to its end, when the result is submitted.
        """
        port, hooks = self._port, self._setup.hooks
        with anyio.CancelScope() as scope:

            async def let_it_go() -> ToolResult:
                scope.cancel()
                while True:
                    await anyio.sleep_forever()

            result = await hooks.call_tool(self._hook_context, call, let_it_go)
        if scope.cancel_called:
            return await port.commit(ResultRequested(call.id, tool.keep_latest, tool.repaired(call.arguments)))
        self._answered.append((call, result))
        result = replace(result, keep=tool.keep_latest and not result.is_error)
        return await port.commit(await clipped(result, port, self._budget, self._count))

    def _hand_off(self, call: ToolCall, result: ToolResult) -> list[Event]:
        """A hook can prevent a hand-off, by not making the call or by turning its result into an error."""
        target = self._setup.agent._transfers.get(call.name)
        return [HandedOff(target.name)] if target and call.id in self._succeeded and not result.is_error else []

    def _start_of(self, group: Sequence[ToolCall]) -> list[Event]:
        """The next calls' starts are logged with this one's result, which saves each of them a write."""
        starting = (self._open[call.id] for call in group[:MAX_PARALLEL_CALLS] if call.id in self._open)
        queued = (each for each in starting if each.queued and not (each.approval or self._is_external(each)))
        return [QueuedCallStarted(each.call.id) for each in queued]

    async def _run(self, call: ToolCall) -> ToolResult:
        names = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        try:
            with tracing.span("execute_tool", call.name, names), contained():
                parts = await self._content_of(call)
        except Exception as error:
            session_id = self._port.session_id
            tracing.log(
                logging.WARNING, "tool_failed", session_id=session_id, tool=call.name, error=type(error).__name__
            )
            self._port.report("tool", error)
            return failure_result(call, error)
        self._succeeded.add(call.id)
        return ToolResult(call.id, parts, call.name)

    async def _content_of(self, call: ToolCall) -> tuple[Content, ...]:
        port, setup = self._port, self._setup

        def report_progress(message: str) -> None:
            port.publish(ToolProgress(call.id, call.name, clean(message)))

        if call.name in setup.agent._transfers and in_charge(setup.agent, port.view.state) is not setup.agent:
            raise ToolError(f"{NOT_RUN} The conversation has already been handed to another agent.")
        if tool := setup.tools.get(call.name):
            return await tool.run(call.arguments, lambda: port.tool_context(call.id, report_progress))
        if call.name in RECALL_NAMES:
            return (Text(await recall(port.log, call, await result_share(port, self._budget, self._count))),)
        offered = ", ".join(spec.name for spec in port.view.tools) or "none"
        raise ToolError(f"There is no tool named {call.name[:100]!r}. The tools are: {offered}.")


def _has_valid_arguments(tool: Tool, call: ToolCall) -> bool:
    """If it has not, running the tool gives the model the error, and never reaches the function."""
    try:
        with contained():
            tool.parse(call.arguments)
    except Exception:
        return False
    return True
