"""Hooks: the application's own code around each input, model call and tool call."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from msgspec.structs import replace

from foldline.runtime.log.content import Text, ToolCall, as_content
from foldline.runtime.log.events import AssistantMessage, ToolResult, UserMessage
from foldline.runtime.log.normalize import is_blank
from foldline.runtime.log.recovery import error_result
from foldline.runtime.provider import Request

from .errors import Blocked, InvalidCall
from .tools.context import Deps
from .tools.tool import ToolError, as_result
from .user_code import call_user_code

CallModel = Callable[[], Awaitable[AssistantMessage]]
"""The `call` that `Hooks.around_model` is given. It asks the model, through any hooks further in."""

CallTool = Callable[[], Awaitable[ToolResult]]
"""The `call` that `Hooks.around_tool` is given. It runs the tool, through any hooks further in."""


@dataclass(frozen=True)
class HookContext(Generic[Deps]):
    """What a hook is told of the turn that it runs in.

    Attributes:
        session_id: The session.
        turn_id: The turn. It is empty for a pin or steering outside a turn.
        agent: The name of the agent in charge.
        deps: What the turn was given as `deps`. It is `None` outside a turn.
    """

    session_id: str
    turn_id: str
    agent: str
    deps: Deps = field(repr=False)


class Hooks(Generic[Deps]):
    """Subclass this, override what you need, and pass an instance in `Agent(hooks=[...])`.

    Each method runs before anything is logged. Several hooks nest in the order given, so the first is the outermost.
    An error that a hook raises fails the turn. If the turn is stopped, a hook is cancelled as a tool is.

    Attributes:
        hold_deltas: With `True`, readers get none of a reply's text or thinking until `around_model` has returned.
    """

    hold_deltas: bool = False

    async def on_input(self, context: HookContext[Deps], text: str) -> str:
        """Check or change a request, steering or a pin.

        Args:
            context: The session and the turn.
            text: What the user wrote. A message with several text parts comes one part at a time.

        Returns:
            The text to log and to send.

        Raises:
            Blocked: To refuse it. The caller gets this error, and nothing is logged.
        """
        return text

    async def around_model(
        self, context: HookContext[Deps], request: Request, call: CallModel
    ) -> AssistantMessage | str:
        """Wrap one call to a model, for a step of a turn or for a summary.

        Args:
            context: The session and the turn.
            request: What is about to be sent. It is read-only, and its `purpose` says what it is for.
            call: Sends the request and gives the reply. You may await it more than once, or not at all.

        Returns:
            The reply to log and to act on, or just its text.

        Raises:
            Blocked: To fail the turn, or the summary.
        """
        return await call()

    async def around_tool(self, context: HookContext[Deps], tool_call: ToolCall, call: CallTool) -> object:
        """Wrap one tool call. It runs after any approval.

        For an external tool it runs twice: up to `await call()` before the call is handed out, so that it can refuse
        it, and then whole when the result is submitted.

        Args:
            context: The session and the turn.
            tool_call: The call, with the arguments that it will run with.
            call: Runs the tool and gives its result, which has `is_error` set if the tool failed.

        Returns:
            A `ToolResult`, or anything that a tool may return.

        Raises:
            Blocked: To give the model the reason as an error result. The turn goes on.
        """
        return await call()


class HookChain:
    """Several hooks, nested. A method that no hook overrides costs nothing."""

    def __init__(self, hooks: Sequence[Hooks[Any]]) -> None:
        self.hooks = list({id(hook): hook for hook in hooks}.values())
        self.on_input, self.around_model, self.around_tool = (
            [getattr(hook, name) for hook in self.hooks if _overrides(hook, name)]
            for name in ("on_input", "around_model", "around_tool")
        )
        self.holds_deltas = any(hook.hold_deltas for hook in self.hooks)

    async def screen(self, context: HookContext[Any], message: UserMessage) -> UserMessage:
        """The message with each of its texts passed through `on_input`."""
        if not self.on_input or message.kind == "context":
            return message
        parts = [await self._screen(context, part.text) if isinstance(part, Text) else part for part in message.parts]
        screened = replace(message, parts=as_content(parts))
        if all(map(is_blank, screened.parts)):
            raise InvalidCall("The message is empty after its hooks have run. To refuse a message, raise Blocked.")
        return screened

    async def _screen(self, context: HookContext[Any], text: str) -> str:
        for hook in self.on_input:
            text = await call_user_code(hook, context, text)
            if not isinstance(text, str):
                raise _wrong_result(hook, text, "the text")
        return text

    async def call_model(self, context: HookContext[Any], request: Request, call: CallModel) -> AssistantMessage:
        read_only = replace(request, messages=tuple(request.messages), tools=tuple(request.tools), memo={})

        async def through(hook: Callable[..., Any], inner: CallModel) -> AssistantMessage:
            reply = await call_user_code(hook, context, read_only, inner)
            if not isinstance(reply, AssistantMessage | str):
                raise _wrong_result(hook, reply, "a reply")
            return AssistantMessage((Text(reply),)) if isinstance(reply, str) else reply

        for hook in reversed(self.around_model):
            call = partial(through, hook, call)
        return await call()

    async def call_tool(self, context: HookContext[Any], tool_call: ToolCall, call: CallTool) -> ToolResult:
        async def through(hook: Callable[..., Any], inner: CallTool) -> ToolResult:
            has_run = False

            async def run() -> ToolResult:
                nonlocal has_run
                has_run = True
                return await inner()

            try:
                value = await call_user_code(hook, context, tool_call, run)
            except (Blocked, ToolError) as refusal:
                return error_result(tool_call, str(refusal))
            if value is None and has_run:  # From a tool, None would mean "done", and hide the real result.
                raise _wrong_result(hook, value, "the result")
            return result_for(tool_call, value)

        for hook in reversed(self.around_tool):
            call = partial(through, hook, call)
        return await call()


def result_for(call: ToolCall, value: object) -> ToolResult:
    """The result of `call`, from a `ToolResult` or from anything that a tool may return."""
    if isinstance(value, ToolResult):
        return ToolResult(call.id, as_content(value.parts), call.name, value.is_error)
    return ToolResult(call.id, as_result(value), call.name)


def _overrides(hook: Hooks[Any], name: str) -> bool:
    return getattr(getattr(hook, name), "__func__", None) is not getattr(Hooks, name)


def _wrong_result(hook: object, value: object, expected: str) -> TypeError:
    return TypeError(f"{getattr(hook, '__qualname__', 'A hook')} must return {expected}, not {type(value).__name__}.")
