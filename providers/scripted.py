"""A model that says what it is told to, for tests and demos."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

import anyio.lowlevel
from msgspec import structs

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.content import NO_USAGE, Content, Media, Opaque, ReplyPart, Text, Thinking, ToolCall, Usage
from foldline.runtime.log.events import AssistantMessage, Message
from foldline.runtime.provider import Emit, Limits, Request
from foldline.runtime.sizing.tokens import count_tokens
from foldline.runtime.updates import TextDelta, ThinkingDelta

Reply = str | ReplyPart | Sequence[str | ReplyPart] | AssistantMessage | Exception
Script = Iterable[Reply] | Callable[[Request], Reply | Awaitable[Reply]]

_WORD = re.compile(r"\s*\S+|\s+")
_FRAME_TOKENS = 3  # What OpenAI counts around each message.
_MEDIA_TOKENS = 765  # What OpenAI counts for an image of 1,024 by 1,024 pixels.


class ScriptedProvider:
    """A model that needs no server, and says what its script says.

    A request that is too long for the window is refused, as a server would refuse it, and uses up no reply.

    Args:
        script: A list of replies, or a function, sync or async, from the `Request` to a reply. A reply is a string, a
            `ToolCall`, a list of parts, an `AssistantMessage`, or an exception to raise.
        name: The provider's name, and its model's.
        context_window: The tokens that input and output share.
        max_output_tokens: The output cap that `limits` states. Replies are not cut to it.

    Attributes:
        requests: Every request that was made, refused or not.

    Raises:
        TypeError: `script` is a single string.
    """

    vendor = "scripted"

    def __init__(
        self,
        script: Script,
        *,
        name: str = "scripted",
        context_window: int = 128_000,
        max_output_tokens: int | None = None,
    ) -> None:
        if isinstance(script, str):
            raise TypeError(f"The script is a list of replies or a function. For one reply, pass [{script!r}].")
        self.name = self.model = name
        self.requests: list[Request] = []
        self._script = script if callable(script) else iter(script)
        self._limits = Limits(context_window, max_output_tokens)

    async def limits(self) -> Limits:
        """The window and cap that it was given."""
        return self._limits

    async def generate(self, request: Request, emit: Emit) -> AssistantMessage:
        """Stream the next reply word by word, and return it. If cancelled before that, it uses up no reply.

        Raises:
            ProviderError: The request does not fit the window, or the script has run out.
        """
        self.requests.append(structs.replace(request, messages=list(request.messages)))
        await anyio.lowlevel.checkpoint()
        prompt = self._admit(request)
        message = as_message(await self._next_reply(request))
        for part in message.parts:
            if isinstance(part, Text | Thinking):
                for word in _WORD.findall(part.text):
                    emit(TextDelta(word) if isinstance(part, Text) else ThinkingDelta(word))
        parts = [
            structs.replace(part, origin=self.name) if isinstance(part, Thinking) and not part.origin else part
            for part in message.parts
        ]
        usage = Usage(prompt, _message_tokens(message)) if message.usage is NO_USAGE else message.usage
        return structs.replace(message, parts=tuple(parts), usage=usage)

    def _admit(self, request: Request) -> int:
        """The request's size in tokens, if it fits."""
        counted, tokens = request.memo.get(self.name) or (0, _fixed_tokens(request))
        prompt: int = tokens + sum(map(_message_tokens, request.messages[counted:]))
        request.memo[self.name] = len(request.messages), prompt
        window, cap = self._limits.context_window, request.max_output_tokens or 0
        if prompt + cap > window:
            raise ProviderError(
                f"The request takes {prompt} tokens and allows {cap} for the reply, but the window is {window}.",
                "context" if prompt > window else "input_plus_output",
                status=400,
                window=window,
                prompt_tokens=prompt,
            )
        return prompt

    async def _next_reply(self, request: Request) -> Reply:
        if callable(self._script):
            reply = self._script(request)
            return await reply if inspect.isawaitable(reply) else reply
        for reply in self._script:
            return reply
        raise ProviderError(
            f"The script has no reply left for request {len(self.requests)}. Add one, or pass a function. "
            "A fold asks for a reply too, unless the agent has a summarizer of its own."
        )


def as_message(reply: Reply) -> AssistantMessage:
    """A script's reply as a message. One that is an exception is raised."""
    match reply:
        case Exception():
            raise reply
        case AssistantMessage():
            return reply
        case str() | Text() | Thinking() | Opaque() | ToolCall():
            return as_message([reply])
        case [*parts] if all(isinstance(part, str | ReplyPart) for part in parts):
            return AssistantMessage(tuple(Text(part) if isinstance(part, str) else part for part in parts))
    raise TypeError(f"A scripted reply is a str, a ToolCall, a list of parts or an AssistantMessage, not {reply!r}.")


def _fixed_tokens(request: Request) -> int:
    tools = sum(count_tokens(tool.name + tool.description + tool.schema) for tool in request.tools)
    return count_tokens(request.instructions) + tools + (request.native.tokens if request.native else 0)


def _message_tokens(message: Message) -> int:
    return _FRAME_TOKENS + sum(map(_part_tokens, message.parts))


def _part_tokens(part: Content | ReplyPart) -> int:
    match part:
        case Media():
            return _MEDIA_TOKENS
        case ToolCall():
            return count_tokens(part.name) + count_tokens(part.arguments)
        case Opaque():
            return 0
    return count_tokens(part.text)
