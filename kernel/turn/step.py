"""Gets one reply from the model: makes room for the request, and deals with each way in which it may not fit."""

from __future__ import annotations

import logging

from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.compaction.monitor import measure
from foldline.kernel.session.messages import Commit, Compact, Fold, Job, Setup
from foldline.runtime.compaction import overflow as lessons
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import Trigger
from foldline.runtime.log.content import NO_USAGE, Opaque
from foldline.runtime.log.events import AssistantMessage, Event, LimitLearned, ThinkingDropped, UsageRecorded
from foldline.runtime.log.normalize import tidy_reply, user_message
from foldline.runtime.provider import Request, model_name
from foldline.runtime.updates import Delta, TextDelta, TextReset

from .admission import count, exhausted

MAX_REFUSALS = 8


class Step:
    def __init__(self, job: Job, setup: Setup) -> None:
        self.job, self.setup, self.session = job, setup, job.session
        self.budget = setup.budget(self.session.view)
        self._tried: set[str] = set()  # Remedies that are worth one attempt a step.
        self._suspect = 0  # The size of a request that was refused with no reason given.
        self._halvings = 0  # Of the output cap.
        self._shown = False
        self._streamed = self._look_at = 0

    async def ask(self) -> AssistantMessage:
        for attempt in range(MAX_REFUSALS + 1):
            request = await self._prepare()
            try:
                reply = await tracing.generate(self.setup.agent.provider, request, self._emit)
            except ProviderError as error:
                self._void_text()
                tracing.log(logging.WARNING, "request_failed", session_id=self.session.id, kind=error.kind)
                if attempt < MAX_REFUSALS and await self._recover(error, request):
                    continue
                if error.too_large:
                    raise exhausted(
                        self.job.turn, f"the provider refuses the request ({error}){self._hint()}"
                    ) from error
                raise
            reply = tidy_reply(reply, self.job.asked_at)
            if self._suspect:
                await self._learn(lessons.with_ceiling(self.session.view.state.learned, self.budget, self._suspect))
            if attempt == MAX_REFUSALS or not await self._must_repeat(reply, request):
                break
        return reply

    async def _prepare(self) -> Request:
        session, job = self.session, self.job
        last = session.view.messages[-1] if session.journal.sound else None
        if last is None or (isinstance(last, AssistantMessage) and not _resumes_itself(last)):
            await self._commit(*([user_message("Continue.", "notice")] if last else []))
        view, budget = session.view, self.budget
        tokens = view.bound()
        trigger: Trigger = "mid_turn" if job.turn.steps else "pre_turn"
        if budget.load(tokens, view.bytes) > budget.marks.high or budget.output_cap(tokens) != budget.max_output:
            tokens = await self._make_room(trigger)
        session.monitor.watch(job, self.setup, trigger)
        self._streamed, self._look_at = 0, max(budget.marks.soft - tokens, 256)
        job.asked_at, cap = session.view.head, budget.output_cap(tokens)
        return session.view.request(cap and max(cap >> self._halvings, 16))

    async def _make_room(self, trigger: Trigger) -> int:
        """Wait for folds until the request is under the high mark, or as near as they can get it. Returns its size."""
        session, budget = self.session, self.budget
        load, marks = await measure(session, budget)
        for _ in range(4):
            latest = self.job.turn.context_compaction_outcome
            let_down = latest and latest.kind == "failed" and load <= budget.usable  # Once in a turn is enough.
            if load <= marks.high or let_down or not self.setup.agent.policy.automatic:
                break
            fold, mine = await self._fold(trigger)
            load, marks = await measure(session, budget)
            failed = fold.outcome.kind == "failed"
            if (mine and fold.outcome.kind != "compacted") or ((mine or failed) and load <= budget.usable):
                break
        if (tokens := session.view.tokens()) > budget.ceiling:
            problem = f"the request has {tokens:,} tokens, and there is room for {budget.ceiling:,}"
            raise exhausted(self.job.turn, problem + self._hint())
        return tokens

    async def _fold(self, trigger: Trigger) -> tuple[Fold, bool]:
        """Wait for a fold, and say whether it was this step's own or was under way already."""
        wanted = Fold(self.session, trigger, self.setup, urgent=True)
        fold: Fold = await self.session.ask(Compact(wanted))
        await fold.done.wait()
        if fold is wanted and fold.error:
            raise fold.error
        return fold, fold is wanted and fold.outcome.reason not in ("stopped", "superseded")

    async def _shrink(self) -> bool:
        """Make the request smaller, whatever the estimate says of it. False if that cannot be done."""
        for _ in range(4 if self.setup.agent.policy.automatic else 0):
            if self.session.view.folded_at > self.job.asked_at or (await self._fold("refusal"))[1]:
                break
        return self.session.view.folded_at > self.job.asked_at

    async def _recover(self, error: ProviderError, request: Request) -> bool:
        """Do what a refusal calls for. False if asking again would be of no use."""
        view = self.session.view
        if error.kind == "thinking" and self._once("thinking"):
            await self._commit(ThinkingDropped())
            return True
        if not (error.too_large or error.kind in ("thinking", "bad_request", "max_tokens", "tools_unsupported")):
            return False
        if view.folded_at > self.job.asked_at and (error.too_large or error.kind == "bad_request"):
            return True  # A fold has landed since, so the view is no longer what was refused.
        await count(view.uncounted())
        tokens = view.tokens()
        learned = await self._learn(lessons.after_refusal(error, view, self.budget, request))
        if error.too_large:
            if await self._shrink() or (learned and self._once("learned")):
                return True
            self._halvings += 1
            return error.kind != "context" and (request.max_output_tokens or 0) > 64
        if error.kind == "bad_request" and error.status == 400 and tokens > self.budget.marks.soft:
            self._suspect = tokens
            return self._once("vague") and await self._shrink()
        # A provider that refuses its own native state would otherwise strand the session.
        return learned or bool(request.native and error.kind == "thinking" and await self._shrink())

    async def _must_repeat(self, reply: AssistantMessage, request: Request) -> bool:
        """Whether the window spoiled the reply. If so, the reply is void, and its limit has been learned."""
        view = self.session.view
        window, truncated = lessons.window_that_cut(reply, request, self.budget), None
        if view.head == reply.asked_at and lessons.may_be_truncated(view, reply):
            await count(view.uncounted())
            truncated = lessons.after_truncation(view, reply)
        if not (truncated or (window and self._once("window"))):
            return False
        if truncated:
            await self._learn(truncated)
        elif window and window < self.budget.window:
            await self._learn(replace(view.state.learned, ceiling=window))
        if not (await self._shrink() or (truncated and truncated.context_window)):
            return False
        self._void_text()
        if reply.usage != NO_USAGE:
            await self._commit(UsageRecorded("discarded_reply", reply.usage, model_name(self.setup.agent.provider)))
        return True

    async def _learn(self, learned: LimitLearned) -> bool:
        if learned == self.session.view.state.learned:
            return False
        await self._commit(replace(learned, at=0, turn_id=""))
        self.budget, self._suspect = self.setup.budget(self.session.view), 0
        return True

    def _once(self, remedy: str) -> bool:
        first = remedy not in self._tried
        self._tried.add(remedy)
        return first

    def _hint(self) -> str:
        policy = self.setup.agent.policy
        if not policy.automatic:
            return ". Automatic folding is off, so call compact_session and then resume_turn"
        return "" if policy.fallback else ". Fallback is off, so a fold needs a summarizer that works"

    async def _commit(self, *events: Event) -> None:
        await self.session.ask(Commit(self.job, events))

    def _emit(self, delta: Delta) -> None:
        self._shown = not isinstance(delta, TextReset)
        if isinstance(delta, TextDelta):
            self.job.text.append(delta.text)
            self._streamed += len(delta.text)
            if self._streamed > self._look_at:
                self._look_at = self._streamed * 5 // 4 + 256
                self.session.monitor.watch(self.job, self.setup, "mid_turn", streaming=True)
        elif not self._shown:
            self.job.text.clear()
        self.session.publish(delta)

    def _void_text(self) -> None:
        if self._shown:
            self._emit(TextReset())


def _resumes_itself(reply: AssistantMessage) -> bool:
    """A paused reply is sent back as it is, unless a reset has taken away the provider's state in it."""
    return reply.finish == "pause" and any(isinstance(part, Opaque) for part in reply.parts)
