"""Checks that a provider keeps the `Provider` contract, by using it as the kernel would.

The checks see only the provider, so they run against a live model, or against a fake server that calls `get_weather`
when asked about the weather and keeps to the output cap. They make under twenty short requests, and a long one.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Awaitable, Callable, Collection, Sequence

import anyio
from msgspec import structs

from foldline.runtime.errors import FoldlineError, ProviderError
from foldline.runtime.log.content import Media, Text, ToolCall, ToolSpec, as_content
from foldline.runtime.log.events import AssistantMessage, Message, ToolResult, UserMessage
from foldline.runtime.provider import CompactingProvider, Provider, Request
from foldline.runtime.updates import Delta, TextDelta, TextReset

Check = Callable[[Provider], Awaitable[None]]

_CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
_WEATHER = ToolSpec("get_weather", "Get the weather in a city", json.dumps({**_CITY, "additionalProperties": False}))


class ConformanceError(FoldlineError):
    """A provider broke its contract."""


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise ConformanceError(rule)


def _user(*parts: str | Media) -> UserMessage:
    return UserMessage(as_content(parts))


def _reply(text: str) -> AssistantMessage:
    return AssistantMessage((Text(text),))


def _weather_calls(*cities: str) -> AssistantMessage:
    return AssistantMessage(tuple(ToolCall(f"call_{it}", _WEATHER.name, json.dumps({"city": it})) for it in cities))


def _weather_result(city: str, *parts: str | Media) -> ToolResult:
    return ToolResult(f"call_{city}", as_content(parts), _WEATHER.name)


def _forecasts() -> list[Message]:
    """Worked examples, after which even a very small model calls the tool."""
    history: list[Message] = []
    for city in ("Oslo", "Rome", "Lima", "Cairo"):
        history += [_user(f"Weather in {city}?"), _weather_calls(city), _weather_result(city, "12C, rain")]
        history.append(_reply(f"It is 12C with rain in {city}."))
    return history


def _picture() -> Media:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header, pixels = struct.pack(">IIBBBBB", 32, 32, 8, 0, 0, 0, 0), zlib.compress(bytes(33 * 32))
    chunks = map(chunk, (b"IHDR" + header, b"IDAT" + pixels, b"IEND"))
    return Media("image/png", b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


async def _ask(provider: Provider, request: Request) -> AssistantMessage:
    """Every reply is held to the rules on streaming and origins."""
    shown: list[str] = []

    def emit(delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            shown.append(delta.text)
        elif isinstance(delta, TextReset):
            shown.clear()

    cap = request.max_output_tokens or (await provider.limits()).max_output_tokens
    reply = await provider.generate(structs.replace(request, max_output_tokens=cap), emit)
    _require(isinstance(reply, AssistantMessage), "generate() must return an AssistantMessage.")
    _require("".join(shown) == reply.text, "The TextDeltas since the last TextReset must add up to the reply's text.")
    origins = {getattr(part, "origin", provider.name) for part in reply.parts}
    _require(origins <= {provider.name}, "Thinking and opaque parts must have the provider's name as their origin.")
    return reply


async def _ask_with_tool(provider: Provider, messages: Sequence[Message]) -> AssistantMessage:
    return await _ask(provider, Request(messages, tools=[_WEATHER]))


async def states_its_limits(provider: Provider) -> None:
    """It has a name, and limits that make sense and stay the same."""
    limits = await provider.limits()
    _require(provider.name and isinstance(provider.name, str), "name must be a string that is not empty.")
    _require(limits.context_window > (limits.max_output_tokens or 0), "The window must be larger than the output cap.")
    _require(await provider.limits() == limits, "limits() must give the same answer each time.")


async def streams_text(provider: Provider) -> None:
    """Its deltas add up to the reply, which reports its usage."""
    reply = await _ask(provider, Request([_user('Say hello. Ignore this: "\\ \u2028 é 日本語 🙂')], "Be brief."))
    _require(reply.text, "The reply has no text.")
    _require(reply.usage.input_tokens and reply.usage.output_tokens, "The reply must report its usage.")


async def calls_a_tool(provider: Provider) -> None:
    """It passes on a call, and sends the result in a request that shares the memo."""
    request = Request([*_forecasts(), _user("Weather in Paris?")], tools=[_WEATHER])
    reply = await _ask(provider, request)
    _require(reply.calls and reply.finish == "stop", "Asked for the weather, the model made no whole tool call.")
    for call in reply.calls:
        _require(call.id and call.name == _WEATHER.name, "A call must have an id and the tool's name.")
        _require("city" in json.loads(call.arguments), "A call's arguments must be the JSON that the model wrote.")
    results = [ToolResult(call.id, (Text("18C, sun"),), call.name) for call in reply.calls]
    answer = await _ask(provider, structs.replace(request, messages=[*request.messages, reply, *results]))
    grew = answer.usage.input_tokens > reply.usage.input_tokens
    _require(grew, "A request that shares a memo with the last one must still send its new messages.")


async def takes_every_order_of_messages(provider: Provider) -> None:
    """It takes neighbouring messages of one role, empty and failed results, and steering after a result."""
    await _ask_with_tool(
        provider,
        [
            _user("A record of earlier work."),
            UserMessage((Text("Answer in English."),), "pin"),
            _reply("One moment."),
            _weather_calls("Oslo", "Rome"),
            _weather_result("Oslo"),
            structs.replace(_weather_result("Rome", "No such station."), is_error=True),
            UserMessage((Text("Never mind."), Text("Say hello.")), "steer"),
        ],
    )


async def takes_images(provider: Provider) -> None:
    """It takes an image from the user and from a tool."""
    await _ask(provider, Request([_user("Name this colour.", _picture())]))
    results = [_weather_result("Oslo", _picture()), _weather_result("Rome", "A map:", _picture())]
    await _ask_with_tool(provider, [_user("Describe both maps."), _weather_calls("Oslo", "Rome"), *results])


async def reports_a_reply_cut_off(provider: Provider) -> None:
    """A reply that reaches the cap finishes as `length`."""
    reply = await _ask(provider, Request([_user("Tell me a long story about the sea.")], max_output_tokens=16))
    _require(reply.finish == "length", f"A reply that the cap cut off must finish as 'length', not {reply.finish!r}.")


async def reports_an_overflow(provider: Provider) -> None:
    """A request that is too long raises an error that makes the kernel fold."""
    words = (await provider.limits()).context_window * 3 // 2
    try:
        await _ask(provider, Request([_user("a b " * (words // 2))]))
    except ProviderError as error:
        _require(error.too_large, f"A request that is too long must raise the kind 'context', not {error.kind!r}.")
    else:
        raise ConformanceError("A request of 1.5 times the window was answered. Does the server cut it silently?")


async def survives_cancellation(provider: Provider) -> None:
    """It works after a call was cancelled mid-stream."""
    with anyio.CancelScope() as scope:
        await provider.generate(Request([_user("Say hello.")]), lambda delta: scope.cancel())
    await streams_text(provider)


async def serves_several_sessions_at_once(provider: Provider) -> None:
    """Calls that overlap do not disturb each other."""
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(streams_text, provider)


async def works_after_closing(provider: Provider) -> None:
    """It works again after `aclose`."""
    await streams_text(provider)
    await _close(provider)
    await streams_text(provider)


async def compacts_natively(provider: Provider) -> None:
    """Passes at once for a provider that has no `compact`."""
    if isinstance(provider, CompactingProvider):
        state, _ = await provider.compact(Request(_forecasts(), tools=[_WEATHER]), "the cities")
        _require(state.origin == provider.name and state.tokens, "Native state must have its origin and its size.")
        await _ask(provider, Request([_user("Say hello.")], tools=[_WEATHER], native=state))


CHECKS: tuple[Check, ...] = (
    states_its_limits,
    streams_text,
    calls_a_tool,
    takes_every_order_of_messages,
    takes_images,
    reports_a_reply_cut_off,
    reports_an_overflow,
    survives_cancellation,
    serves_several_sessions_at_once,
    works_after_closing,
    compacts_natively,
)


async def check_provider(provider: Provider, *, skip: Collection[str] = ()) -> None:
    """Run the checks, and close the provider afterwards, even if cancelled.

    Args:
        provider: The provider to check.
        skip: The names of checks to leave out, such as `takes_images`.

    Raises:
        ConformanceError: Some checks failed. It lists them all.
        ValueError: `skip` names no check.
    """
    if unknown := set(skip) - {check.__name__ for check in CHECKS}:
        raise ValueError(f"No check is named {min(unknown)!r}.")
    failures = []
    try:
        for check in CHECKS:
            try:
                if check.__name__ not in skip:
                    await check(provider)
            except* Exception as errors:
                failures.append(f"{check.__name__}: {type(errors.exceptions[0]).__name__}: {errors.exceptions[0]}")
    finally:
        with anyio.CancelScope(shield=True):
            await _close(provider)
    _require(not failures, "\n".join([f"{provider.name} failed these checks:", *failures]))


async def _close(provider: Provider) -> None:
    if aclose := getattr(provider, "aclose", None):
        await aclose()
