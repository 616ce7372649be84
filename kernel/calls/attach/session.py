"""A session whose model is called by someone else's loop.

It stands where the turn runner would. It holds a port to the same actor, and makes room with the same `Room`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import Any, Self, TypedDict, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.calls.control import fold_by_hand
from foldline.kernel.calls.open_kernel import OpenKernel
from foldline.kernel.errors import InvalidCall, NotFound
from foldline.kernel.history.reader import PAGE
from foldline.kernel.history.seal import turn_label
from foldline.kernel.ports import FoldSpec
from foldline.kernel.session import edits
from foldline.kernel.session.jobs import FoldJob, refuse_self_wait
from foldline.kernel.setup import Folding
from foldline.kernel.tools.recall import recall
from foldline.kernel.turn.admission import reconfiguration
from foldline.kernel.turn.results import result_share
from foldline.kernel.turn.room import MAX_REFUSALS, Room
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.policy import CompactionPolicy
from foldline.runtime.compaction.summarizer import Summarizer
from foldline.runtime.log.checkpoint import ContextCompactionOutcome, Trigger
from foldline.runtime.log.content import ToolCall, ToolSpec, clean
from foldline.runtime.log.events import AgentConfigured, AssistantMessage, Event, Message, Rewound, UserMessage
from foldline.runtime.log.foreign import Json, as_text
from foldline.runtime.log.normalize import mend_history, user_message
from foldline.runtime.log.recovery import supersede
from foldline.runtime.log.rewind import is_taken_back, remaining_ranges
from foldline.runtime.provider import Limits, Request
from foldline.runtime.refusals.exceptions import refusal_from, refusal_in
from foldline.runtime.view.render import RECALL_TOOLS
from foldline.runtime.view.text import RECALL_NAMES
from foldline.runtime.view.view import View

from .formats import FORMATS, FormatName, as_items, spec_of, usage_from
from .intake import events_for, is_system, refuse_split_output
from .port import AttachedPort
from .requests import Convert, converted, has_lost_its_thinking

T = TypeVar("T")

ToolDefinition = Mapping[str, Any] | ToolSpec

_FIRST_PAGE = 8  # Events. Most readers of the newest messages want only one or two.


class FoldOptions(TypedDict, total=False):
    """The keywords of `RuntimeKernel.attach` that say how a session folds. The adapters pass them on."""

    summarizer: Summarizer | None
    policy: CompactionPolicy | None
    max_output_tokens: int | None


class _Prepared(Struct, frozen=True):
    """A request that has gone out, and the last event that it shows."""

    request: Request
    asked_at: int


class AttachedSession:
    """A session for a loop of your own. `RuntimeKernel.attach` gives one.

    `async with` keeps the session in memory for the block. It works without that too, and needs no closing.

    Each method raises what those of the kernel do, and one that writes raises `InvalidCall` while the kernel is running
    a turn in this session. Cancelling one ends the wait. Its write happens whole or not at all, and a fold that it
    waited for goes on.

    Attributes:
        session_id: The session.
        instructions: The system prompt of the request that `prepare` last gave. Anthropic takes it as `system`.
        max_output_tokens: The cap to send with that request, if `attach` was given one. It is lower in a full window.
    """

    def __init__(
        self,
        kernel: OpenKernel,
        session_id: str,
        limits: Limits,
        policy: CompactionPolicy,
        summarizer: Summarizer | None,
        format: FormatName,
    ) -> None:
        _check_arguments(limits, policy, summarizer, format)
        kernel.plugins.close_later(summarizer)
        self.session_id, self.instructions, self.max_output_tokens = session_id, "", limits.max_output_tokens
        self._port, self._limits = AttachedPort(kernel, session_id), limits
        self._folding, self._format = Folding(policy, limits, summarizer), FORMATS[format]
        self._blocks = ExitStack()
        # Until the loop gives these two, they are as the log has them.
        self._own_instructions: str | None = None
        self._own_specs: tuple[ToolSpec, ...] | None = None
        self._own_tools: list[ToolDefinition] = []
        self._offers_recall = True
        self._room: Room | None = None  # For one turn.
        self._prepared: _Prepared | None = None  # Until the loop appends anything.
        self._refusals = 0  # Since the last reply.

    def __repr__(self) -> str:
        return f"<AttachedSession {self.session_id!r}>"

    async def __aenter__(self) -> Self:
        with self._port.connected():
            self.instructions = self._instructions_in(await self._port.refresh())
            self._blocks.enter_context(self._port.connected())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._blocks.close()

    # What the model is told and offered

    def configure(self, *, instructions: str | None = None, tools: Iterable[ToolDefinition] | None = None) -> None:
        """Change the system prompt or the tools, from the next `prepare` on. Giving the same again changes nothing.

        Args:
            instructions: The system prompt.
            tools: Your tools, as your API takes them. The recall tools among them are ignored.

        Raises:
            TypeError: The instructions are not text, or a tool is not a dict or a `ToolSpec`.
        """
        if not isinstance(instructions, str | None):
            raise TypeError(f"instructions must be a str, not {type(instructions).__name__}.")
        if tools is not None:
            own = [(tool, spec) for tool in tools if (spec := spec_of(tool)).name not in RECALL_NAMES]
            self._own_tools, self._own_specs = [tool for tool, _ in own], tuple(spec for _, spec in own)
        if instructions is not None:
            self.instructions = self._own_instructions = clean(instructions)

    @property
    def tools(self) -> list[Json]:
        """The tools to send: your own, and then the recall tools."""
        write = self._format.write_tool
        own = [write(tool) if isinstance(tool, ToolSpec) else dict(tool) for tool in self._own_tools]
        return [*own, *self.recall_tools]

    @property
    def recall_tools(self) -> list[Json]:
        """The definitions of `search_history` and `read_history`. There are none once the server has refused tools."""
        return [self._format.write_tool(tool) for tool in RECALL_TOOLS if self._offers_recall]

    def _instructions_in(self, view: View) -> str:
        return self._own_instructions or view.instructions

    def _configuration(self, view: View) -> AgentConfigured:
        logged, instructions, tools = view.state.agent, self._own_instructions, self._own_specs
        if instructions is None:
            instructions = logged.instructions if logged else ""
        if tools is None:
            tools = logged.tools if logged and not logged.provider else ()  # An agent's tools are not the loop's.
        low, soft, high = Budget.of(self._folding.policy, self._limits).marks
        return AgentConfigured("", "", instructions, tools, self._limits.context_window, (low, soft, high))

    # The loop

    async def append(self, messages: object, *, usage: object = None) -> list[Message]:
        """Log messages as they happen, all or nothing. They are durable when this returns.

        A call stays open, across restarts too, until its result comes. It is closed as "outcome unknown" only if
        another reply is appended, or a request is prepared, without that result.

        Args:
            messages: One message or a list, in the session's format or as events. The SDKs' objects are taken, and so
                is a whole response, whose usage is then logged too. A system message that opens the session is its
                instructions.
            usage: The `usage` of the response that gave the last reply among them. It makes sizes exact.

        Returns:
            The messages as they were logged.

        Raises:
            ValueError: A message is malformed, or there is `usage` but no reply.
            ContextBudgetExhausted: The user's new message could never fit the model.
        """
        given = self._format.read(items := as_items(messages))
        if usage is not None:
            given = _with_usage(given, usage)
        if not given:
            return []
        with self._port.connected():
            first, prepared, may_be_split = given[0], None, False
            if isinstance(first, AssistantMessage):
                if prepared := self._prepared:
                    await self._learn_from(first, prepared)
                elif self._format is FORMATS["responses"]:
                    may_be_split = first is not items[0]  # An event is a whole reply, but items may be part of one.
            logged = await self._port.edit(partial(self._events_for, given, prepared, may_be_split))
            self._take_note(logged)
        return [event for event in logged if isinstance(event, Message)]

    async def _learn_from(self, reply: AssistantMessage, prepared: _Prepared) -> None:
        """A reply can show that the window is too full. The loop already has it, so it is logged even then."""
        reply = replace(reply, asked_at=prepared.asked_at)
        await self._current_room().is_spoiled(reply, prepared.request, self._limits.max_output_tokens)

    async def _events_for(
        self, given: list[Message], prepared: _Prepared | None, may_be_split: bool, view: View
    ) -> Sequence[Event]:
        if may_be_split:
            refuse_split_output(view)
        opening, given = self._take_system_prompt(given, view)
        setup = self._configuration(view)
        if not given:
            return mend_history(opening) or reconfiguration(view.state, setup)
        # Another loop, or a turn, may have replied since the request was prepared.
        asked_at = prepared.asked_at if prepared and view.state.replied <= prepared.asked_at <= view.head else None
        return await events_for(self._port, self._folding.budget(view), setup, opening, given, asked_at)

    def _take_system_prompt(self, given: list[Message], view: View) -> tuple[list[Message], list[Message]]:
        """The system messages that open the log, which the view takes for its instructions, and then the rest."""
        if not is_system(first := given[0]):
            return [], given
        is_new = not (view.messages or view.instructions or view.state.agent)
        if is_new and self._own_instructions in (None, first.text):
            opening = list(takewhile(is_system, given))
            return opening, given[len(opening) :]
        if self._own_instructions is None and not (view.instructions or view.state.replied):
            self.configure(instructions=first.text)  # Something else, such as a pin, was logged first.
        # A loop may well give its system prompt each time that it starts.
        return [], given[1:] if first.text == self._instructions_in(view) else given

    def _take_note(self, logged: Sequence[Event]) -> None:
        self._prepared = None
        if any(isinstance(event, UserMessage) and event.kind == "request" for event in logged):
            self._room, self._refusals = None, 0
            self._port.actor.folds.breaker.turn_began()
        room = self._current_room()
        if any(isinstance(event, AssistantMessage) for event in logged):
            self._refusals = 0
            room.start_over()
        self.instructions = self._instructions_in(self._port.view)
        room.watch(self._trigger())

    def _current_room(self) -> Room:
        self._room = self._room or Room(self._port, self._folding)
        self._room.budget = self._folding.budget(self._port.view)  # Another process may have learned a limit.
        return self._room

    def _trigger(self) -> Trigger:
        view = self._port.view
        last = view.messages[-1] if view.messages else None
        return "mid_turn" if view.state.calls or not isinstance(last, UserMessage | AssistantMessage) else "pre_turn"

    async def prepare(self) -> list[Json]:
        """The next request's messages: valid, and within the window. It waits for a fold only if it has to.

        Returns:
            A new list, in the session's format, that you may change. The system message comes first, except for
            Anthropic, which takes `instructions` apart.

        Raises:
            ContextBudgetExhausted: No fold that the policy allows can make the request fit.
        """
        messages: list[Json] = msgspec.to_builtins(await self.prepare_as(self._format.write))  # A deep copy.
        if self.instructions and self._format.has_system_role:
            messages.insert(0, {"role": "system", "content": self.instructions})
        return messages

    async def prepare_as(self, convert: Convert[T]) -> list[T]:
        """As `prepare`, for a format of your own. The instructions are not among the messages.

        Args:
            convert: Makes a list of your messages from a run of events, which never parts a call from its result. What
                it returns is kept until the next fold, so pass the same function each time. `list` gives the events.

        Returns:
            All that it has made of the view.

        Raises:
            ContextBudgetExhausted: As for `prepare`.
        """
        port = self._port
        with port.connected():
            view = await port.refresh()
            port.refuse_running_turn()
            if await self._before_request(view):
                await port.edit(self._before_request)
            room = self._current_room()
            tokens = await room.make(self._trigger())
            while await has_lost_its_thinking(port):
                await port.commit(user_message("Continue.", "notice"))
            view = port.view
            self.instructions, self._offers_recall = view.instructions, not view.state.learned.refuses_tools
            self.max_output_tokens = room.output_cap(tokens)
            self._prepared = self._as_sent(view)
            return converted(self._prepared.request, convert)

    async def _before_request(self, view: View) -> Sequence[Event]:
        """The loop moves on, so whatever is open is closed. It may also have been given other instructions or tools."""
        return [*supersede(view.state), *reconfiguration(view.state, self._configuration(view))]

    def _as_sent(self, view: View) -> _Prepared:
        """Unlike an agent with no tools of its own, a loop is given the recall tools before its first fold."""
        request = view.request(self.max_output_tokens)
        return _Prepared(replace(request, tools=request.tools or view.tools_with_recall(())), view.head)

    async def recover(self, error: BaseException | int, body: object = "") -> bool:
        """Report that the provider refused the prepared request, and have the session do what that calls for.

        It may fold, learn the real window, drop stale thinking or withhold a file. It does not wait out a rate limit.

        Args:
            error: What your client raised, a `ProviderError`, or an HTTP status. The exceptions of OpenAI, Anthropic,
                Google, AWS, httpx and requests are understood, also as the cause of another.
            body: With a status, the response's text or JSON.

        Returns:
            Whether to `prepare` and send again. If not, the error is yours to raise.

        Raises:
            TypeError: `error` is neither an exception nor a status.
        """
        if not isinstance(error, BaseException | int):
            raise TypeError(f"recover takes an exception, or a status and a body, not {error!r:.80}.")
        refusal = refusal_from(error, body) if isinstance(error, int) else refusal_in(error)
        with self._port.connected():
            view = await self._port.refresh()
            room, sent = self._current_room(), self._prepared or self._as_sent(view)
            self._refusals += 1
            if refusal and self._refusals <= MAX_REFUSALS and await room.recover(refusal, sent.request, sent.asked_at):
                return True
            await room.stop_withholding()
            room.start_over()
            self._refusals = 0
            return False

    async def open_calls(self) -> list[ToolCall]:
        """The latest reply's calls that have no result yet. After a restart, answer these before `prepare`.

        Returns:
            The calls, in the order written.
        """
        with self._port.connected():
            return [each.call for each in (await self._port.refresh()).state.calls.values()]

    async def recall(self, name: str, arguments: str | Mapping[str, Any]) -> str | None:
        """Run a call of `search_history` or `read_history`. Append its result as you would any other.

        Args:
            name: The tool that the model called.
            arguments: As JSON text, or decoded.

        Returns:
            The text for the model, which says so if the arguments were wrong. `None` if it is some other tool.
        """
        if name not in RECALL_NAMES:
            return None
        port = self._port
        with port.connected():
            view = await port.refresh()
            tokens = await result_share(port, self._folding.budget(view), len(view.state.calls) or 1)
            text = arguments if isinstance(arguments, str) else as_text(dict(arguments))
            try:
                return await recall(port.log, ToolCall("", name, text), tokens)
            except ValueError as error:
                return str(error)

    # Beside the loop

    async def pin(self, text: str) -> int:
        """Add a standing rule, which survives every fold word for word.

        Args:
            text: The rule.

        Returns:
            The pin's id, for `unpin`.

        Raises:
            ContextBudgetExhausted: It would leave no room for a request.
        """
        pin = user_message(text, "pin")

        async def if_it_fits(view: View) -> Sequence[Event]:
            budget, setup = self._folding.budget(view), self._configuration(view)
            await edits.check_room_beside(self.session_id, view, budget, setup, pin)
            return [pin]

        with self._port.connected():
            return (await self._port.edit(if_it_fits))[0].seq

    async def unpin(self, pin_id: int) -> None:
        """Withdraw a pin. The model is told that it no longer applies.

        Args:
            pin_id: What `pin` returned.

        Raises:
            NotFound: There is no such pin.
        """
        with self._port.connected():
            await self._port.edit(partial(edits.unpin, self.session_id, pin_id))

    async def compact(self, focus: str | None = None) -> ContextCompactionOutcome:
        """Fold now. Cancellation stops the fold, and leaves the view as it was.

        Args:
            focus: What the summary should give most room to.

        Returns:
            What came of it. A summarizer's failure is an outcome, and is not raised.
        """
        with self._port.connected():
            refuse_self_wait(self._port.actor.core.log, "compact", FoldJob)
            return await fold_by_hand(self._port.actor, FoldSpec(self._folding, "manual", focus=focus and clean(focus)))

    async def rewind(self, seq: int) -> None:
        """Go back to just before a message. It and all that follows leave the view, and stay in the log.

        Args:
            seq: The message's `seq`, from `append` or `history`.

        Raises:
            NotFound: There is no such message, or it has been taken back already.
            InvalidCall: The message is part of a turn that the kernel ran. `RuntimeKernel.rewind` takes that back.
        """
        log = self._port.log

        async def rewinding(view: View) -> Sequence[Event]:
            is_there = 0 < seq <= view.head and not is_taken_back(seq, await log.taken_back(view.head))
            if not (is_there and isinstance(message := await log.event(seq), Message)):
                raise NotFound(f"Session {self.session_id!r} has no message {seq!r}, or it has been taken back.")
            if message.turn_id and await log.locate(turn_label(message.turn_id), view.head):
                raise InvalidCall(f"Message {seq} is part of a turn that the kernel ran. Use kernel.rewind for that.")
            return [Rewound(seq, view.state.usage)]

        with self._port.connected():
            await self._port.edit(rewinding)
        self._prepared = self._room = None

    async def history(self, last: int | None = None) -> list[Message]:
        """The conversation as it was logged, whole and unfolded, less what has been taken back.

        Args:
            last: Give only this many of the newest messages, and read no more than that takes.

        Returns:
            The messages, in order. `to_chat`, `to_responses` and `to_anthropic` give them back as they came.
        """
        log = self._port.log
        head = (await log.head()).count
        found: list[Message] = []  # Newest first.
        size = PAGE if last is None else max(last, _FIRST_PAGE)
        for start, end in reversed(list(remaining_ranges(1, head, await log.taken_back(head)))):
            while end >= start and (last is None or len(found) < last):
                page = await log.read(max(start, end - size + 1), end)
                found += [event for event in reversed(page) if isinstance(event, Message)]
                end -= size
        return [await log.with_media(message) for message in reversed(found[:last])]  # type: ignore[misc]


def _check_arguments(limits: Limits, policy: object, summarizer: object, format: str) -> None:
    for name, value in ("context_window", limits.context_window), ("max_output_tokens", limits.max_output_tokens):
        if not (type(value) is int and value > 0) and (name, value) != ("max_output_tokens", None):
            raise ValueError(f"{name} is a number of tokens above 0, not {value!r:.80}.")
    if format not in FORMATS:
        raise ValueError(f"format is one of {', '.join(map(repr, FORMATS))}, not {format!r:.80}.")
    if not isinstance(policy, CompactionPolicy):
        raise TypeError(f"policy must be a CompactionPolicy, not {type(policy).__name__}.")
    if summarizer is not None and (isinstance(summarizer, type) or not callable(summarizer)):
        raise TypeError(f"summarizer is a function, or such as ModelSummarizer(provider), not {summarizer!r:.80}.")


def _with_usage(messages: list[Message], usage: object) -> list[Message]:
    for place, message in reversed(list(enumerate(messages))):
        if isinstance(message, AssistantMessage):
            return [*messages[:place], replace(message, usage=usage_from(usage)), *messages[place + 1 :]]
    raise ValueError("usage belongs to a reply, and there is none among these messages. Append the two together.")
