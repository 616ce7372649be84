"""Foldline's log, folds and recall for an agent of pydantic-ai's. It needs `foldline[pydantic-ai]`."""

from __future__ import annotations

import copy
import json
from dataclasses import replace
from typing import Any, NoReturn, Self, Unpack

from pydantic_ai import AgentRunResult, CallToolsNode, FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ModelContextWindowExceededError, RetryModelRequest
from pydantic_ai.messages import ModelMessage, ModelRequest
from pydantic_ai.models import ModelRequestContext

from foldline.kernel import AttachedSession, FoldOptions, InvalidCall, RuntimeKernel
from foldline.runtime import RECALL_TOOLS, ProviderError, ToolSpec

from ._catch_up import catch_up
from ._pydantic_ai_messages import ORIGINALS, as_logged, as_shown, events_of, system_prompts

__all__ = ["FoldlineCapability"]


class FoldlineCapability(AbstractCapability[Any]):
    """Logs a conversation's messages, sends the model the folded view of them, and adds the recall tools.

    A run's `conversation_id` is the session's id. `message_history` is not needed, and is left as it is. Put this
    before any capability that changes the messages in `prepare_model_request`.

    Args:
        kernel: The kernel, which must be open while the agent runs.
        context_window: The model's window.
        **options: `summarizer`, `policy` and `max_output_tokens`, as for `RuntimeKernel.attach`.
    """

    _session: AttachedSession  # Only the copy for a run has one.

    def __init__(self, kernel: RuntimeKernel[Any, Any], *, context_window: int, **options: Unpack[FoldOptions]) -> None:
        self._kernel, self._window, self._options = kernel, context_window, options
        self._toolset = FunctionToolset[Any]([self._recall_tool(spec) for spec in RECALL_TOOLS])

    async def messages(self, conversation_id: str) -> list[ModelMessage]:
        """A whole conversation, from the log.

        Args:
            conversation_id: The conversation.

        Returns:
            The messages as pydantic-ai made them, and a result for any call that a crash left without one.
        """
        return as_logged(await self._attach(conversation_id).history())

    def _attach(self, conversation_id: str | None) -> AttachedSession:
        if not conversation_id:
            raise InvalidCall("FoldlineCapability needs a session. Pass conversation_id= to the run.")
        return self._kernel.attach(conversation_id, context_window=self._window, **self._options)

    def _recall_tool(self, spec: ToolSpec) -> Tool[Any]:
        async def recall(context: RunContext[Any], /, **arguments: Any) -> str | None:
            return await self._attach(context.conversation_id).recall(spec.name, arguments)

        return Tool.from_schema(recall, spec.name, spec.description, json.loads(spec.schema), takes_ctx=True)

    async def _catch_up(self, held: list[ModelMessage]) -> None:
        await catch_up(self._session, ORIGINALS, held, lambda each: events_of(each, is_first=each is held[0]))

    # pydantic-ai calls the rest, and documents their arguments.

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a kernel, so it cannot be written in an agent's spec."""

    def get_toolset(self) -> FunctionToolset[Any]:
        """The recall tools."""
        return self._toolset

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        """A copy that is attached to the run's conversation."""
        own = copy.copy(self)
        own._session = self._attach(ctx.conversation_id)
        return own

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Log what is new, and put the view in place of this request's messages."""
        held, parameters = ctx.messages, request_context.model_request_parameters
        prompts = system_prompts(held[0]) if held else []
        tools = (*parameters.function_tools, *parameters.output_tools)
        self._session.configure(
            instructions="\n\n".join(part.content for part in (*prompts, *(parameters.instruction_parts or ()))),
            tools=[ToolSpec(it.name, it.description or "", json.dumps(it.parameters_json_schema)) for it in tools],
        )
        await self._catch_up(held)
        opening = [ModelRequest(prompts)] if prompts else []
        passing = request_context.messages[len(held) :]  # Added for this request alone, so it is not logged.
        return replace(request_context, messages=[*opening, *await self._session.prepare_as(as_shown), *passing])

    async def on_model_request_error(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, error: Exception
    ) -> NoReturn:
        """Have the request sent again if the session has a remedy for its refusal."""
        is_bare = isinstance(error, ModelContextWindowExceededError) and not getattr(error, "body", None)
        if await self._session.recover(ProviderError(type(error).__name__, "context") if is_bare else error):
            raise RetryModelRequest
        raise error

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        """Log a reply before its tools run."""
        if isinstance(node, CallToolsNode):
            await self._catch_up(ctx.messages)
        return node

    async def after_run(self, ctx: RunContext[Any], *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        """Log what came after the last request."""
        await self._catch_up(result.all_messages())
        return result
