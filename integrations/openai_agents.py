"""Foldline's log, folds and recall for the OpenAI Agents SDK. It needs `foldline[openai-agents]`.

Two of the SDK's extension points work together. Its `Session` is told of each item, and a wrapped `Model` is the only
place where a request can be both replaced and sent again after a refusal.
"""

from __future__ import annotations

import copy
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, TypeVar, Unpack, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    Model,
    ModelProvider,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    MultiProvider,
    SessionSettings,
    Tool,
    TResponseInputItem,
    UserError,
)
from agents import Usage as AgentsUsage
from agents.items import TResponseStreamEvent
from msgspec.structs import replace

from foldline.kernel import AttachedSession, FoldOptions, RuntimeKernel
from foldline.runtime import (
    RECALL_TOOLS,
    AssistantMessage,
    Message,
    ToolResult,
    ToolSpec,
    Usage,
    UserMessage,
    from_responses,
    to_responses,
)

__all__ = ["FoldlineSession"]

Context = TypeVar("Context")

_NEWEST = 16  # Messages among which the last of a request's input is, if the session has been told of it.


class FoldlineSession:
    """A `Session` of the SDK's whose items are a Foldline log. Run the agent that `wrap` gives, with `session=` this.

    Args:
        kernel: The kernel, which must be open.
        session_id: The session.
        context_window: The model's window.
        session_settings: The SDK's. Its `limit` bounds what a run reads of the log, and not what a wrapped agent sees.
        **options: `summarizer`, `policy` and `max_output_tokens`, as for `RuntimeKernel.attach`.

    Attributes:
        attached: The session itself, for pins and folds by hand.
    """

    def __init__(
        self,
        kernel: RuntimeKernel[Any, Any],
        session_id: str,
        *,
        context_window: int,
        session_settings: SessionSettings | None = None,
        **options: Unpack[FoldOptions],
    ) -> None:
        self.session_id, self.session_settings, self._kernel = session_id, session_settings, kernel
        # The instructions are always the agent's, so a system message among the items is never taken for them.
        self.attached: AttachedSession = kernel.attach(
            session_id, context_window=context_window, format="responses", instructions="", **options
        )
        self._usage: Usage | None = None  # Of a reply that the SDK has yet to save.

    def wrap(self, agent: Agent[Context], model_provider: ModelProvider | None = None) -> Agent[Context]:
        """A copy of `agent` whose model is sent the folded view, and that has the recall tools.

        The agents that it hands off to are wrapped too, unless the hand-off filters or nests their input.

        Args:
            agent: It is not changed.
            model_provider: Looks up a model that is given by name. The one in a `RunConfig` is not asked.

        Returns:
            The copy.
        """
        provider = model_provider or MultiProvider()
        copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # Hand-offs may go in a circle.

        def wrapped(agent: Agent[Any]) -> Agent[Any]:
            if id(agent) not in copies:
                model = agent.model if isinstance(agent.model, Model) else provider.get_model(agent.model)
                if isinstance(model, _FoldedModel):
                    model = model.wrapped
                own = [tool for tool in agent.tools if all(tool.name != spec.name for spec in RECALL_TOOLS)]
                tools = [*own, *map(self._recall_tool, RECALL_TOOLS)]
                clone = agent.clone(model=_FoldedModel(model, self), tools=tools, model_settings=agent.model_settings)
                copies[id(agent)] = agent, clone
                clone.handoffs = [wrapped(to) if isinstance(to, Agent) else redirected(to) for to in agent.handoffs]
            return copies[id(agent)][1]

        def redirected(handoff: Handoff[Any, Any]) -> Handoff[Any, Any]:
            async def invoke(context: Any, arguments: str) -> Agent[Any]:
                return wrapped(await handoff.on_invoke_handoff(context, arguments))

            if handoff.input_filter or handoff.nest_handoff_history:
                return handoff  # The view would show the next agent what the filter is there to hide.
            clone = copy.copy(handoff)
            clone.on_invoke_handoff = invoke
            return clone

        return wrapped(agent)

    def _recall_tool(self, spec: ToolSpec) -> FunctionTool:
        async def recall(context: object, arguments: str) -> str | None:
            return await self.attached.recall(spec.name, arguments)

        return FunctionTool(spec.name, spec.description, json.loads(spec.schema), recall, strict_json_schema=False)

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The conversation, whole and unfolded.

        Args:
            limit: Give only this many of the newest items.

        Returns:
            The items as the SDK saved them, and a result for any call that a crash left without one.
        """
        if limit is None and self.session_settings:
            limit = self.session_settings.limit
        items = to_responses(await self._conversation(limit))
        return cast(list[TResponseInputItem], items if limit is None else items[max(len(items) - limit, 0) :])

    async def _conversation(self, at_least: int | None) -> list[Message]:
        """The newest messages, without pins and notices of Foldline's own."""
        count = at_least
        while True:
            history = await self.attached.history(last=count)
            said = [each for each in history if not isinstance(each, UserMessage) or each.kind in ("request", "system")]
            if count is None or at_least is None or len(said) >= at_least or len(history) < count:
                return said
            count *= 2

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Log items, all or nothing. To take in another session, pass all that its `get_items` gives.

        Args:
            items: Responses items.

        Raises:
            ValueError: An item is malformed.
            ContextBudgetExhausted: The user's new message could never fit the model.
        """
        logged_calls = {call.id for call in await self.attached.open_calls()}

        def is_logged(message: Message) -> bool:
            """The SDK saves a reply only once its tools have run, but a wrapped model has logged it before that."""
            calls = message.calls if isinstance(message, AssistantMessage) else ()
            return bool(calls) and all(call.id in logged_calls for call in calls)

        messages = [message for message in from_responses(items) if not is_logged(message)]
        usage, self._usage = self._usage, None
        if usage and messages and isinstance(messages[0], AssistantMessage):
            messages[0] = replace(messages[0], usage=usage)
        await self.attached.append(messages)

    async def pop_item(self) -> TResponseInputItem | None:
        """Take back the newest item. It leaves the conversation, and stays in the log.

        Returns:
            The item, or `None` if there is none.
        """
        if not (newest := await self._conversation(1)):
            return None
        items = to_responses(newest[-1:])  # A reply may be several.
        await self.attached.rewind(newest[-1].seq)
        await self.attached.append(items[:-1])
        return cast(TResponseInputItem, items[-1]) if items else await self.pop_item()

    async def clear_session(self) -> None:
        """Delete the session, with its whole log."""
        await self._kernel.delete_session(self.session_id)

    async def _note_reply(self, output: Sequence[Any], spent: Any) -> None:
        """A reply with calls is logged at once. An answer waits for the SDK, since a guardrail may block it."""
        usage = Usage(spent.input_tokens, spent.output_tokens, _cached(spent)) if spent else Usage()
        match from_responses(output):
            case [AssistantMessage() as reply] if reply.calls:
                await self.attached.append(reply, usage=usage)
            case _:
                self._usage = usage

    async def _unsaved(self, input: str | list[TResponseInputItem]) -> list[Any]:
        """The items at the end of a request that the session was not told of, since a filter added them."""
        items: list[Any] = [{"role": "user", "content": input}] if isinstance(input, str) else input
        saved = {_gist(message) for message in await self._conversation(_NEWEST)}
        for count in range(len(items), 0, -1):
            if _gist(from_responses([items[count - 1]])[0]) in saved:
                return items[count:]
        raise UserError("This agent was wrapped by a FoldlineSession. Pass that session to the run as session=.")


def _cached(spent: Any) -> int:
    return getattr(spent.input_tokens_details, "cached_tokens", 0) or 0


def _gist(message: Message) -> object:
    return message.type, message.call_id if isinstance(message, ToolResult) else message.text


class _FoldedModel(Model):
    """Sends the view in place of the input, and sends it again for as long as a refusal has a remedy."""

    def __init__(self, wrapped: Model, session: FoldlineSession) -> None:
        self.wrapped, self._session, self._attached = wrapped, session, session.attached

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: Any,
        handoffs: list[Handoff[Any, Any]],
        *rest: Any,
        **options: Any,
    ) -> ModelResponse:
        unsaved = await self._begin(system_instructions, input, tools, handoffs)
        while True:
            view = await self._view(unsaved)
            try:
                response = await self.wrapped.get_response(
                    system_instructions, view, model_settings, tools, output_schema, handoffs, *rest, **options
                )
            except Exception as error:
                if not await self._attached.recover(error):
                    raise
            else:
                await self._session._note_reply(response.to_input_items(), response.usage)
                return response

    async def stream_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: Any,
        handoffs: list[Handoff[Any, Any]],
        *rest: Any,
        **options: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        unsaved = await self._begin(system_instructions, input, tools, handoffs)
        while True:
            view, has_output = await self._view(unsaved), False
            events = self.wrapped.stream_response(
                system_instructions, view, model_settings, tools, output_schema, handoffs, *rest, **options
            )
            try:
                async for event in events:
                    has_output |= event.type.startswith("response.output")
                    if event.type == "response.completed":
                        spent = event.response.usage
                        whole = ModelResponse(event.response.output, AgentsUsage(), None)
                        await self._session._note_reply(whole.to_input_items(), spent)
                    yield event
                return
            except Exception as error:
                if has_output or not await self._attached.recover(error):  # What was streamed cannot be taken back.
                    raise
            finally:
                if isinstance(events, AsyncGenerator):
                    await events.aclose()

    async def _begin(
        self, instructions: str | None, input: Any, tools: list[Tool], handoffs: list[Handoff[Any, Any]]
    ) -> list[Any]:
        specs = [
            *(_spec(it.name, getattr(it, "description", ""), getattr(it, "params_json_schema", {})) for it in tools),
            *(_spec(it.tool_name, it.tool_description, it.input_json_schema) for it in handoffs),
        ]
        self._attached.configure(instructions=instructions or "", tools=specs)
        return await self._session._unsaved(input)

    async def _view(self, unsaved: list[Any]) -> list[Any]:
        items = await self._attached.prepare()
        return [*(items[1:] if self._attached.instructions else items), *unsaved]  # The SDK sends the instructions.

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.wrapped.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self.wrapped.get_retry_advice(request)

    async def close(self) -> None:
        await self.wrapped.close()


def _spec(name: str, description: str | None, schema: object) -> ToolSpec:
    return ToolSpec(name, description or "", json.dumps(schema))
