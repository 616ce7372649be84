"""The turn runner: asks the model, runs its calls, and goes round until there is an answer."""

from __future__ import annotations

import anyio

from foldline.kernel.hooks import HookContext
from foldline.kernel.ports import Ending, TurnPort, TurnSpec
from foldline.kernel.setup import Setup, in_charge
from foldline.runtime.errors import FoldlineError
from foldline.runtime.turn import Turn

from .call_order import events_for_calls
from .complaints import RepeatedFailures, complaint_about, objections
from .step import Stepper
from .tool_calls import ToolCalls

MAX_RETRIES = 2  # For unusable replies in a row.


async def run_turn(port: TurnPort, spec: TurnSpec) -> Ending:
    """Whatever this raises fails the turn, and cancelling it stops the turn. The actor logs either."""
    setup = await _begin(port, spec)
    if setup is None:
        return Ending(port.turn.status, port.turn.reason)
    if spec.agent.max_seconds is None:
        return await _converse(port, spec, setup)
    with anyio.move_on_after(spec.agent.max_seconds):
        return await _converse(port, spec, setup)
    return Ending("limit_reached", "max_seconds")


async def _begin(port: TurnPort, spec: TurnSpec) -> Setup | None:
    """Have the turn's opening logged. `None` if the turn is a repeat, and so has nothing to do."""
    if spec.agent.handoffs:
        await port.refresh()  # The log says which agent is in charge.
    while True:
        setup = await port.set_up(in_charge(spec.agent, port.view.state))
        messages = spec.messages
        if setup.hooks.on_input:
            context = HookContext(port.session_id, spec.turn_id, setup.agent.name, spec.deps)
            messages = [await setup.hooks.screen(context, message) for message in messages]
        await anyio.lowlevel.checkpoint_if_cancelled()  # A turn that was withdrawn leaves no trace.
        beginning = await port.begin(setup, messages)
        if beginning != "handed_off":
            return setup if beginning == "begun" else None


async def _converse(port: TurnPort, spec: TurnSpec, setup: Setup) -> Ending:
    stepper, repeats, start = Stepper(port, spec, setup), RepeatedFailures(), port.turn
    retries = 0
    while True:
        if port.view.state.calls:
            calls = ToolCalls(port, stepper.setup, stepper.room.budget, stepper.hook_context)
            repeats.note(await calls.run())
            if calls.waiting and await port.pause(calls.waiting):
                return Ending(port.turn.status)
            if port.view.state.calls:
                continue  # An answer came while other calls were running.
            if repeats.is_hopeless:
                return Ending("limit_reached", "repeated_failure")
            if warning := repeats.warning():
                await port.commit(warning)
        if limit := _limit_reached(spec, start, port.turn):
            return Ending("limit_reached", limit)

        reply = await stepper.next_reply()
        complaint = complaint_about(reply, stepper.output)
        if complaint:
            await port.commit(reply, *objections(reply, complaint))
        elif reply.calls or reply.finish == "pause":
            await port.commit(*await events_for_calls(reply, stepper.setup, port))
        elif await port.complete(reply):
            if not spec.parent:  # A sub-agent's session is over, so it needs no fold.
                stepper.room.watch("pre_turn")
            return Ending("completed")
        retries = retries + 1 if complaint else 0
        if retries > MAX_RETRIES:
            raise FoldlineError(f"The model gave {retries} unusable replies in a row. {complaint}")
        stepper.room.watch("mid_turn")


def _limit_reached(spec: TurnSpec, start: Turn[object], turn: Turn[object]) -> str | None:
    """A resumed turn has its limits afresh, so they count from `start`."""
    agent = spec.agent
    if turn.steps - start.steps >= agent.max_steps:
        return "max_steps"
    if agent.max_tokens and turn.usage.total_tokens - start.usage.total_tokens >= agent.max_tokens:
        return "max_tokens"
    return None
