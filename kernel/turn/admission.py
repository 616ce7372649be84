"""Decides what opens a turn, and refuses what could never fit before it is logged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel.errors import ContextBudgetExhausted, InvalidCall
from foldline.kernel.session.messages import Begin, Setup
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.cut import FRAME_TOKENS
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import ToolSpec
from foldline.runtime.log.events import NOTHING_LEARNED, AgentConfigured, Event, TurnStarted, UserMessage
from foldline.runtime.log.normalize import recover, supersede
from foldline.runtime.provider import model_name
from foldline.runtime.sizing.size import Size, size_of, size_of_setup
from foldline.runtime.sizing.tokens import is_loaded
from foldline.runtime.turn import Turn
from foldline.runtime.view.render import show_user
from foldline.runtime.view.view import View

_COUNT_INLINE = 8000  # Bytes that take less time to count than to hand to a thread.


async def count(sizes: Iterable[Size]) -> None:
    """Tokenize, off the event loop if there is much to do."""
    todo = [size for size in sizes if not size.counted]
    if not is_loaded() or sum(size.text_bytes for size in todo) > _COUNT_INLINE:
        await to_thread.run_sync(lambda: [size.text_tokens() for size in todo], abandon_on_cancel=True)


def configuration(setup: Setup) -> AgentConfigured:
    agent, specs = setup.agent, tuple([tool.spec for tool in setup.tools.values()])
    low, soft, high = Budget.of(agent.policy, setup.limits).marks
    name, model, window = agent.provider.name, model_name(agent.provider), setup.limits.context_window
    return AgentConfigured(name, model, agent.full_instructions, specs, window, (low, soft, high))


def exhausted(turn: Turn[Any], problem: str) -> ContextBudgetExhausted:
    outcome = ContextCompactionOutcome("failed", "context_budget_exhausted", problem, turn_id=turn.turn_id)
    failed = replace(turn, status="failed", reason="context_budget_exhausted", context_compaction_outcome=outcome)
    return ContextBudgetExhausted(f"Session {turn.session_id!r} does not fit its model: {problem}.", failed)


async def check_fit(
    turn: Turn[Any],
    view: View,
    budget: Budget,
    setup: tuple[str, tuple[ToolSpec, ...]],
    new: Sequence[UserMessage],
    beside: Iterable[UserMessage],
    limit: int,
) -> None:
    """Raise unless `new` would fit in `limit` once all that can be folded has been."""
    instructions, tools = setup
    tools = view.tools_with_recall(tools) if tools or view.messages else tools
    groups = {
        "the instructions": [size_of_setup(instructions or (view.state.system.text if view.state.system else ""), ())],
        "the tools": [size_of_setup("", tools)] if tools else [],
        "pins, steering and the running request": [size_of(show_user(message)) for message in beside],
        "the new message": [size_of(show_user(message)) for message in new],
    }
    sizes = [size for group in groups.values() for size in group]
    if (weight := sum(size.bytes for size in sizes)) > budget.max_bytes:
        raise exhausted(
            turn, f"the new message needs a request of {weight:,} bytes, and the limit is {budget.max_bytes:,}"
        )
    limit -= FRAME_TOKENS * 2 if view.messages else 0
    if sum(size.bound for size in sizes) > limit:
        await count(sizes)
        if sum(map(Size.tokens, sizes)) > limit:
            shares = ", ".join(
                f"{sum(map(Size.tokens, group)):,} for {name}" for name, group in groups.items() if group
            )
            raise exhausted(turn, f"no fold can make room for these tokens: {shares}. There is room for {limit:,}")


async def opening(view: View, begin: Begin) -> list[Event]:
    """The events that start or resume a turn."""
    job, setup, wanted, state = begin.job, begin.setup, begin.configured, view.state
    logged = state.agent and replace(state.agent, seq=0, at=0, turn_id="")
    configured = [] if logged == wanted else [wanted]
    if not job.messages:
        if logged and _identity(logged) != _identity(wanted) and not job.may_switch:
            raise InvalidCall(
                f"The last turn of session {job.turn.session_id!r} ran with another model, other instructions or "
                "other tools. Pass agent= to say which agent should resume it."
            )
        return [*recover(state, setup.is_repeatable), TurnStarted(), *configured]

    same_model = logged and (logged.provider, logged.context_window) == (wanted.provider, wanted.context_window)
    learned = replace(state.learned, max_bytes=0) if same_model else NOTHING_LEARNED
    budget = Budget.of(setup.agent.policy, setup.limits, learned)
    new = [size_of(message) for message in job.messages]
    fits_as_it_is = view.bound() + sum([size.bound for size in new]) <= budget.usable
    if configured or not fits_as_it_is or sum([size.bytes for size in new]) > budget.max_bytes // 2:
        fixed = wanted.instructions, wanted.tools
        await check_fit(job.turn, view, budget, fixed, job.messages, state.lasting(), budget.ceiling)
    return [*supersede(state), TurnStarted(), *configured, *job.messages]


def _identity(agent: AgentConfigured) -> object:
    return agent.provider, agent.instructions, agent.tools
