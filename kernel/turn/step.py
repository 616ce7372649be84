"""Gets one reply from the model: sends the view, and sends it again for as long as a refusal has a remedy."""

from __future__ import annotations

import hashlib
import logging

import anyio
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.hooks import HookContext
from foldline.kernel.model_call import HookedCall
from foldline.kernel.ports import TurnPort, TurnSpec
from foldline.kernel.setup import MAX_PROVIDER_SWITCHES, Setup, in_charge
from foldline.kernel.tools.schema import codec_for
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.content import NO_USAGE, Opaque, Usage
from foldline.runtime.log.events import AssistantMessage, UsageRecorded
from foldline.runtime.log.normalize import tidy_reply, user_message
from foldline.runtime.provider import Request, model_name
from foldline.runtime.updates import Delta, TextDelta, TextReset

from .admission import reconfiguration
from .room import MAX_REFUSALS, Room

_LOOK_EVERY = 256  # Characters of a streaming reply, at least, between two looks by the monitor.


class Stepper:
    """Takes a turn's steps with the agent and the provider that are in charge at each."""

    def __init__(self, port: TurnPort, spec: TurnSpec, setup: Setup) -> None:
        self._port, self._spec = port, spec
        self._cache_key = hashlib.sha256(port.session_id.encode()).hexdigest()[:32]
        self._has_streamed = False
        self._streamed = self._look_at = 0
        self._use(setup)

    def _use(self, setup: Setup) -> None:
        port, spec, agent = self._port, self._spec, setup.agent
        self.setup = setup
        self.hook_context = HookContext(port.session_id, port.turn.turn_id, agent.name, spec.deps)
        self.room = Room(port, setup.folding(self.hook_context))
        output_type = spec.output_type or setup.output_type
        self.output = codec_for(output_type) if output_type else None
        self._settings = spec.settings.over(agent.settings) if spec.settings else agent.settings
        self._wanted_cap = self._settings.max_output_tokens if self._settings else None

    async def next_reply(self) -> AssistantMessage:
        """The reply is not logged yet. Raises `ProviderError` or `ContextBudgetExhausted` if none can be had."""
        refusals = switches = 0
        while True:
            await self._follow_changes()
            request, asked_at = await self._prepare()
            try:
                reply = tidy_reply(await self._generate(request), asked_at)
            except ProviderError as error:
                tracing.log(logging.WARNING, "request_failed", session_id=self._port.session_id, kind=error.kind)
                if self._record(error) and (switches := switches + 1) <= MAX_PROVIDER_SWITCHES:
                    await self.room.stop_withholding()
                    continue
                if (refusals := refusals + 1) <= MAX_REFUSALS and await self.room.recover(error, request, asked_at):
                    continue
                await self.room.stop_withholding()
                if error.too_large:
                    raise self.room.exhausted(f"the provider refuses the request ({error})") from error
                raise
            self._record(None)
            if refusals >= MAX_REFUSALS or not await self.room.is_spoiled(reply, request, self._wanted_cap):
                self.room.start_over()
                return reply
            refusals += 1
            self._void_text()
            await self._count_discarded([reply.usage])

    async def _follow_changes(self) -> None:
        """A hand-off changes the agent, and a `Fallback` changes the provider."""
        port, setup = self._port, self.setup
        agent, chain = in_charge(self._spec.agent, port.view.state), setup.agent._provider_chain
        if agent is not setup.agent or (chain and chain.current() is not setup.provider):
            setup = await port.set_up(agent)
            await port.commit(*reconfiguration(port.view.state, setup.configuration()))
            self._use(setup)

    def _record(self, error: ProviderError | None) -> bool:
        """Tell a `Fallback` how the call went. After an error, it says whether it has another provider to try."""
        chain = self.setup.agent._provider_chain
        return chain is not None and chain.record(self.setup.provider, error)

    async def _prepare(self) -> tuple[Request, int]:
        port, room, turn = self._port, self.room, self._port.turn
        await port.refresh()
        last = port.view.messages[-1]
        if isinstance(last, AssistantMessage) and not _resumes_itself(last):
            await port.commit(user_message("Continue.", "notice"))
        fold = turn.context_compaction_outcome
        tokens = await room.make(
            "mid_turn" if turn.steps else "pre_turn", fold_has_failed=fold is not None and fold.kind == "failed"
        )
        self._streamed, self._look_at = 0, max(room.budget.marks.soft - tokens, _LOOK_EVERY)
        self._has_streamed = False
        request = replace(
            port.view.request(room.output_cap(tokens, self._wanted_cap)),
            settings=self._settings,
            output_schema=self.output.schema if self.output else None,
            cache_key=self._cache_key,
        )
        # Text that no hook has passed must not reach the log, even if the turn is stopped.
        return request, port.expect_reply(keep_if_stopped=not self.setup.hooks.around_model)

    async def _generate(self, request: Request) -> AssistantMessage:
        setup = self.setup
        if not setup.hooks.around_model:
            try:
                return await tracing.generate(setup.provider, request, self._emit)
            except ProviderError:
                self._void_text()
                raise
        call = HookedCall(setup.provider, request, self._emit)
        try:
            return await call.through(setup.hooks, self.hook_context)
        except Exception:
            self._void_text()
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await self._count_discarded(call.discarded_usage())

    async def _count_discarded(self, spent: list[Usage]) -> None:
        provider = self.setup.provider
        model, vendor = model_name(provider), getattr(provider, "vendor", "")
        await self._port.commit(*(UsageRecorded("discarded_reply", u, model, vendor) for u in spent if u != NO_USAGE))

    def _emit(self, delta: Delta) -> None:
        self._has_streamed = not isinstance(delta, TextReset)
        self._port.publish(delta)
        if isinstance(delta, TextDelta):
            self._streamed += len(delta.text)
            if self._streamed > self._look_at:
                self._look_at = self._streamed * 5 // 4 + _LOOK_EVERY  # Each look counts the whole reply so far.
                self.room.watch("mid_turn", streaming=True)

    def _void_text(self) -> None:
        if self._has_streamed:
            self._emit(TextReset())


def _resumes_itself(reply: AssistantMessage) -> bool:
    """A paused reply is sent back as it is, unless a reset has taken away the provider's state in it."""
    return reply.finish == "pause" and any(isinstance(part, Opaque) for part in reply.parts)
