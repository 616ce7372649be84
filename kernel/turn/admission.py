"""Decides which events open a turn, and refuses what could never fit before it is logged."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from foldline.kernel.counting import count
from foldline.kernel.errors import InvalidCall, exhausted
from foldline.kernel.ports import TurnSpec
from foldline.kernel.setup import Setup
from foldline.kernel.tools.schema import codec_for
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.cut import FRAME_TOKENS
from foldline.runtime.log.events import NOTHING_LEARNED, AgentConfigured, Event, TurnStarted, UserMessage
from foldline.runtime.log.normalize import user_message
from foldline.runtime.log.recovery import recover, supersede
from foldline.runtime.log.state import State
from foldline.runtime.sizing.size import Total, size_of, size_of_setup
from foldline.runtime.view.render import show_user
from foldline.runtime.view.view import View

_NOT_LOGGED = ("deps", "output_type", "settings")
_SMALLEST_CHECKPOINT = FRAME_TOKENS * 2


async def opening_events(
    session_id: str, view: View, spec: TurnSpec, setup: Setup, messages: Sequence[UserMessage]
) -> list[Event]:
    """The events that start a turn. Raises `ContextBudgetExhausted` if no fold could make room for `messages`."""
    state, wanted = view.state, setup.configuration()
    configured = reconfiguration(state, wanted)
    logged = state.agent
    same_model = logged and (logged.provider, logged.context_window) == (wanted.provider, wanted.context_window)
    budget = Budget.of(setup.agent.policy, setup.limits, state.learned if same_model else NOTHING_LEARNED)
    new = Total(map(size_of, messages))
    plainly_fits = view.bound() + new.bound <= budget.usable and new.bytes <= budget.bytes_ceiling // 2
    if configured or not plainly_fits:
        await check_fit(session_id, view, budget, wanted, messages, view.lasting_size(), budget.ceiling)
    return [*supersede(state), TurnStarted(_given(spec)), *configured, *messages]


def resuming_events(session_id: str, state: State, spec: TurnSpec, setup: Setup) -> list[Event]:
    """The events that resume the last turn. Raises `InvalidCall` if it would go on as something that it was not."""
    wanted, logged = setup.configuration(), state.agent
    if missing := [name for name in (state.started.given if state.started else ()) if name not in spec.passed]:
        keywords = " and ".join(f"{name}=" for name in missing)
        raise InvalidCall(
            f"The last turn of session {session_id!r} began with {keywords}, which no log can hold. "
            f"Pass {keywords} again to resume it, as None if it should go on without."
        )
    just_handed_off = logged and state.handed_off and state.handed_off.seq > logged.seq
    if logged and _identity(logged) != _identity(wanted) and not (just_handed_off or "agent" in spec.passed):
        raise InvalidCall(
            f"The last turn of session {session_id!r} ran with another model, other instructions or "
            "other tools. Pass agent= to say which agent should resume it."
        )
    events = [*recover(state, setup.is_repeatable), TurnStarted(_given(spec)), *reconfiguration(state, wanted)]
    if spec.output_type:
        instruction = codec_for(spec.output_type).instruction()
        if not any(message.text == instruction for message in state.asked):
            events.append(user_message(instruction, "context"))
    return events


def reconfiguration(state: State, wanted: AgentConfigured) -> list[Event]:
    """`wanted`, unless the log says so already."""
    return [] if state.agent and replace(state.agent, seq=0, at=0, turn_id="") == wanted else [wanted]


def _given(spec: TurnSpec) -> tuple[str, ...]:
    return tuple([name for name in _NOT_LOGGED if getattr(spec, name) is not None])


def _identity(agent: AgentConfigured) -> object:
    return agent.chain or agent.provider, agent.instructions, agent.tools


async def check_fit(
    session_id: str,
    view: View,
    budget: Budget,
    agent: AgentConfigured,
    messages: Sequence[UserMessage],
    beside: Total,
    limit: int,
) -> None:
    """Raise unless `messages` would fit in `limit`, `beside` those that survive, once all the rest is folded."""
    instructions = agent.instructions or (view.state.system[0].text if view.state.system else "")
    tools = view.tools_with_recall(agent.tools) if agent.tools or view.messages else ()
    if (instructions, tools) == (view.instructions, view.tools):
        setup = view.setup_size  # It may have been counted already.
    else:
        setup = size_of_setup(instructions, tools)
    new = Total(size_of(show_user(message)) for message in messages)
    parts = Total([setup]), beside, new
    if (size := sum(part.bytes for part in parts)) > budget.bytes_ceiling:
        raise exhausted(
            session_id, f"the new message needs a request of {size:,} bytes, and the limit is {budget.bytes_ceiling:,}"
        )
    limit -= _SMALLEST_CHECKPOINT if view.messages else 0
    if sum(part.bound for part in parts) <= limit:
        return
    await count(each for part in parts for each in part.uncounted())
    if sum(part.tokens() for part in parts) > limit:
        shares = {
            "the instructions": size_of_setup(instructions, ()).tokens(),
            "the tools": size_of_setup("", tools).tokens() if tools else 0,
            "pins, steering and the running request": beside.tokens(),
            "the new message": new.tokens(),
        }
        listed = ", ".join(f"{tokens:,} for {name}" for name, tokens in shares.items() if tokens)
        raise exhausted(session_id, f"no fold can make room for these tokens: {listed}. There is room for {limit:,}")
