"""Foldline's log, folds and recall for an agent from LangChain's `create_agent`. It needs `foldline[langchain]`."""

from __future__ import annotations

import json
import uuid
from collections.abc import Awaitable, Callable, Sequence
from itertools import takewhile
from typing import Any, Unpack

from langchain.agents.middleware import AgentMiddleware, AgentState, ModelRequest, ModelResponse
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AnyMessage, BaseMessage, SystemMessage
from langchain_core.tools import BaseTool, StructuredTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.runtime import Runtime

from foldline.kernel import AttachedSession, FoldOptions, InvalidCall, RuntimeKernel
from foldline.runtime import RECALL_TOOLS, ProviderError, ToolSpec

from ._catch_up import catch_up
from ._langchain_messages import ORIGINALS, as_logged, as_shown, event_of

__all__ = ["FoldlineMiddleware"]


class FoldlineMiddleware(AgentMiddleware[Any, Any]):
    """Logs a thread's messages, sends the model the folded view of them, and adds the recall tools.

    The `thread_id` in a run's config is the session's id. A checkpointer is not needed, and its state is left as it is.
    Put this before any middleware that changes a request's messages. The agent must be run with `ainvoke` or `astream`.

    Args:
        kernel: The kernel, which must be open while the agent runs.
        context_window: The model's window.
        **options: `summarizer`, `policy` and `max_output_tokens`, as for `RuntimeKernel.attach`.
    """

    def __init__(self, kernel: RuntimeKernel[Any, Any], *, context_window: int, **options: Unpack[FoldOptions]) -> None:
        self._kernel, self._window, self._options = kernel, context_window, options
        self.tools = [self._recall_tool(spec) for spec in RECALL_TOOLS]

    async def messages(self, thread_id: str) -> list[AnyMessage]:
        """A thread's whole conversation, from the log.

        Args:
            thread_id: The thread.

        Returns:
            The messages as LangChain made them, and a result for any call that a crash left without one.
        """
        return as_logged(await self._attach(thread_id).history())

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        """Log what is new, ask the model with the view until it is not refused, and log the reply before any tool runs.

        Args:
            request: LangChain's request.
            handler: Sends one.

        Returns:
            The model's response.

        Raises:
            InvalidCall: The run's config has no `thread_id`.
            ContextBudgetExhausted: The request cannot be made to fit.
        """
        held = request.state["messages"]
        prompts = _system_prompts(held)
        # What earlier middleware has added for this request alone is sent, but not logged.
        passing = request.messages[len(held) :] if request.messages[: len(held)] == held else []
        async with self._attach(_thread_id()) as session:
            instructions = [message.text for message in (request.system_message, *prompts) if message]
            session.configure(instructions="\n\n".join(instructions), tools=map(_definition, request.tools))
            await _catch_up(session, held)
            while True:
                messages = [*prompts, *await session.prepare_as(as_shown), *passing]
                try:
                    response = await handler(request.override(messages=messages))
                except Exception as error:
                    if not await session.recover(_as_refusal(error)):
                        raise
                else:
                    await session.append([event_of(_with_id(message)) for message in response.result])
                    return response

    async def aafter_agent(self, state: AgentState[Any], runtime: Runtime[Any]) -> None:
        """Log what came after the last request, such as the result of a tool that ends the run.

        Args:
            state: The run's final state.
            runtime: Not used.
        """
        await _catch_up(self._attach(_thread_id()), state["messages"])

    def _attach(self, thread_id: str) -> AttachedSession:
        return self._kernel.attach(thread_id, context_window=self._window, **self._options)

    def _recall_tool(self, spec: ToolSpec) -> BaseTool:
        async def recall(**arguments: Any) -> str | None:
            return await self._attach(_thread_id()).recall(spec.name, arguments)

        schema = json.loads(spec.schema)
        return StructuredTool(name=spec.name, description=spec.description, args_schema=schema, coroutine=recall)


def _system_prompts(held: Sequence[AnyMessage]) -> list[AnyMessage]:
    """The system messages at the head of the list."""
    return list(takewhile(lambda message: isinstance(message, SystemMessage), held))


async def _catch_up(session: AttachedSession, held: Sequence[AnyMessage]) -> None:
    prompts = {id(message) for message in _system_prompts(held)}
    await catch_up(session, ORIGINALS, held, lambda message: [event_of(message, is_prompt=id(message) in prompts)])


def _thread_id() -> str:
    if (thread_id := get_config().get("configurable", {}).get("thread_id")) is None:
        raise InvalidCall('FoldlineMiddleware needs a session. Pass config={"configurable": {"thread_id": ...}}.')
    return str(thread_id)


def _with_id(message: BaseMessage) -> BaseMessage:
    """LangGraph would give it one after it has been logged, and it would then look like another message."""
    message.id = message.id or str(uuid.uuid4())
    return message


def _definition(tool: BaseTool | dict[str, Any]) -> dict[str, Any]:
    return tool if isinstance(tool, dict) else convert_to_openai_tool(tool)


def _as_refusal(error: Exception) -> Exception:
    """LangChain's class for an overflow is believed if there is no response to read."""
    is_bare = isinstance(error, ContextOverflowError) and not (error.__cause__ or hasattr(error, "status_code"))
    return ProviderError(type(error).__name__, "context") if is_bare else error
