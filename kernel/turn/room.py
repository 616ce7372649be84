"""Makes room for each request, and carries out the remedies when the provider refuses one all the same."""

from __future__ import annotations

from typing import assert_never

import anyio
from msgspec import Struct
from msgspec.structs import replace

from foldline.kernel.counting import counted_view
from foldline.kernel.errors import ContextBudgetExhausted, exhausted
from foldline.kernel.ports import FoldSpec, FoldWaitedFor, Look, RequestPort
from foldline.kernel.setup import Folding
from foldline.runtime.compaction import overflow
from foldline.runtime.compaction.budget import halved_cap
from foldline.runtime.compaction.cut import pressure_on
from foldline.runtime.compaction.remedies import Refusal, Remedy, has_remedies, remedies_for, withholding
from foldline.runtime.errors import ProviderError
from foldline.runtime.log.checkpoint import ContextCompactionOutcome, Trigger
from foldline.runtime.log.events import AssistantMessage, LimitLearned, ThinkingDropped, Withheld
from foldline.runtime.provider import Request

MAX_REFUSALS = 8  # For one reply.

_MAX_FOLDS = 4  # For one request.
_PATIENCE_SECONDS = 180.0  # How long a request that can be sent as it is waits for a summary.
_LONGEST_WAIT_SECONDS = 600.0  # How long one that cannot be sent waits, before the ledger stands in.


class _Attempts(Struct):
    """What has been tried since the last reply."""

    remedies: list[Remedy] = []
    halvings: int = 0  # Of the output cap.
    suspected_limit: int = 0  # The size of a request that was refused with no reason given.
    withheld_before: Withheld | None = None  # What to go back to, if withholding more turns out not to help.
    window_cut_a_reply: bool = False


class Room:
    """Serves one turn, for as long as its agent and provider stay the same."""

    def __init__(self, port: RequestPort, folding: Folding) -> None:
        self._port, self._folding = port, folding
        self.budget = folding.budget(port.view)
        self._attempts = _Attempts()
        self._is_let_down = False  # A fold has failed it or kept it waiting, so it waits again only if it must.
        self._last_fold: ContextCompactionOutcome | None = None

    # Before a request

    async def make(self, trigger: Trigger, *, fold_has_failed: bool = False) -> int:
        """Wait for folds until the view can be sent, and return its size or an upper bound on it.

        Raises `ContextBudgetExhausted` if it cannot be made to fit.
        """
        view, budget = self._port.view, self.budget
        tokens = view.bound()
        if budget.load(tokens, view.total.bytes) > budget.marks.high or budget.output_cap(tokens) != budget.max_output:
            self._is_let_down |= fold_has_failed
            tokens = await self._fold_to_high_mark(trigger)
        self.watch(trigger)
        return tokens

    def watch(self, trigger: Trigger, *, streaming: bool = False) -> None:
        """Have the monitor take a look, unless the view is plainly under the soft mark."""
        view, budget = self._port.view, self.budget
        may_be_due = streaming or budget.load(view.bound(), view.total.bytes) > budget.marks.soft
        if may_be_due and self._folding.policy.automatic:
            self._port.watch(Look(self._folding, trigger))

    def output_cap(self, tokens: int, wanted: int | None = None) -> int | None:
        """The cap for a request of this size, which is at most the one that the user `wanted`."""
        cap = self.budget.output_cap(tokens)
        if wanted:
            cap = min(cap or replace(self.budget, max_output=wanted).output_cap(tokens) or wanted, wanted)
        return halved_cap(cap, self._attempts.halvings)

    async def _fold_to_high_mark(self, trigger: Trigger) -> int:
        budget, began = self.budget, anyio.current_time()
        load, marks = pressure_on(await counted_view(self._port), budget)
        for _ in range(_MAX_FOLDS if self._folding.policy.automatic else 0):
            sendable = load <= budget.usable
            if load <= marks.high or (sendable and self._is_let_down):
                break
            fold = await self._wait_for_fold(trigger, began, sendable)
            load, marks = pressure_on(await counted_view(self._port), budget)
            self._is_let_down = fold is None or fold.outcome.kind == "failed"
            if fold and fold.is_own and (fold.outcome.kind != "compacted" or load <= budget.usable):
                break  # It was planned for this very view, so another would do no better.
        if (tokens := (await counted_view(self._port)).tokens()) > budget.ceiling:
            raise self.exhausted(f"the request has {tokens:,} tokens, and there is room for {budget.ceiling:,}")
        return tokens

    async def _wait_for_fold(self, trigger: Trigger, began: float, sendable: bool) -> FoldWaitedFor | None:
        """`None` if the request goes out without it. The fold then goes on in the background."""
        never = float("inf")
        is_patient = not sendable or self._folding.policy.deadline is not None
        spec = FoldSpec(
            self._folding, trigger, urgent=True, needed_by=never if sendable else began + _LONGEST_WAIT_SECONDS
        )
        with anyio.CancelScope(deadline=never if is_patient else began + _PATIENCE_SECONDS):
            fold = await self._port.wait_for_fold(spec)
            self._last_fold = fold.outcome
            return fold
        return None

    def exhausted(self, problem: str) -> ContextBudgetExhausted:
        policy, last = self._folding.policy, self._last_fold
        if not policy.automatic:
            problem += ". Automatic folding is off, so call compact_session and then resume_turn"
        elif not policy.fallback:
            problem += ". Fallback is off, so a fold needs a summarizer that works"
        elif last and last.kind == "failed":
            problem += f". {str(last).removesuffix('.')}"
        return exhausted(self._port.session_id, problem)

    # After a refusal

    async def recover(self, error: ProviderError, request: Request, asked_at: int) -> bool:
        """Do what a refusal calls for. False if asking again would be of no use."""
        await self.stop_withholding()
        if not has_remedies(error.kind):
            return False
        view = await counted_view(self._port)
        # After a fold the view is no longer what was refused, so only a limit that the server states can be learned.
        states_limit = error.window is not None and error.window < self.budget.window
        can_learn = view.folded_at <= asked_at or not error.too_large or states_limit
        taught = can_learn and await self._learn(overflow.after_refusal(error, view, self.budget, request))
        refusal = Refusal.of(error, request, asked_at, await counted_view(self._port), self.budget, taught)
        for remedy in remedies_for(refusal, self._attempts.remedies):
            self._attempts.remedies.append(remedy)
            if await self._apply(remedy, refusal, asked_at):
                return True
        return False

    async def _apply(self, remedy: Remedy, refusal: Refusal, asked_at: int) -> bool:
        """Whether the next request will differ."""
        port, attempts = self._port, self._attempts
        attempts.suspected_limit = 0
        match remedy:
            case "ask_again" | "use_new_limit":
                pass
            case "fold" | "fold_native_state":
                return await self._shrink(asked_at)
            case "fold_on_suspicion":
                attempts.suspected_limit = port.view.tokens()
                return await self._shrink(asked_at)
            case "halve_output_cap":
                attempts.halvings += 1
            case "drop_thinking":
                await port.commit(ThinkingDropped())
            case "withhold_new_media" | "withhold_all_media" | "withhold_unanswered":
                attempts.withheld_before = port.view.state.withheld
                await port.commit(withholding(remedy, refusal, attempts.withheld_before))
            case _:
                assert_never(remedy)
        return True

    async def stop_withholding(self) -> None:
        """Show again what was withheld on a guess, since no reply has come to bear the guess out."""
        if before := self._attempts.withheld_before:
            self._attempts.withheld_before = None
            await self._port.commit(Withheld(before.media, before.messages))

    async def _shrink(self, asked_at: int) -> bool:
        """Fold, whatever the estimate says of the request. False if that cannot be done."""
        began = anyio.current_time()
        for _ in range(_MAX_FOLDS if self._folding.policy.automatic else 0):
            if self._port.view.folded_at > asked_at:
                break
            fold = await self._wait_for_fold("refusal", began, sendable=False)
            if fold and fold.is_own:
                break
        return self._port.view.folded_at > asked_at

    async def _learn(self, learned: LimitLearned) -> bool:
        if learned == self._port.view.state.learned:
            return False
        await self._port.commit(replace(learned, at=0, turn_id=""))
        self.budget = self._folding.budget(self._port.view)
        return True

    # After a reply

    async def is_spoiled(self, reply: AssistantMessage, request: Request, wanted_cap: int | None = None) -> bool:
        """Learn from a reply, and say whether the window spoiled it. If so, room has been made for asking again."""
        attempts = self._attempts
        attempts.withheld_before = None
        if attempts.suspected_limit:
            limit, attempts.suspected_limit = attempts.suspected_limit, 0
            await self._learn(overflow.with_ceiling(self._port.view.state.learned, self.budget, limit))
        if await self._was_truncated(reply):
            learned = self._port.view.state.learned
            return await self._shrink(reply.asked_at) or learned.context_window > 0
        met_users_cap = wanted_cap is not None and request.max_output_tokens == wanted_cap and reply.finish == "length"
        window = None if met_users_cap else overflow.window_that_cut(reply, request, self.budget)
        if not window or attempts.window_cut_a_reply:
            return False
        attempts.window_cut_a_reply = True
        if window < self.budget.window:
            await self._learn(replace(self._port.view.state.learned, ceiling=window))
        return await self._shrink(reply.asked_at)

    async def _was_truncated(self, reply: AssistantMessage) -> bool:
        view = self._port.view
        if view.head != reply.asked_at or not overflow.may_be_truncated(view, reply):
            return False
        learned = overflow.after_truncation(view, reply) if view is await counted_view(self._port) else None
        if learned:
            await self._learn(learned)
        return learned is not None

    def start_over(self) -> None:
        """A reply has been accepted, so every remedy is worth trying again for the next."""
        self._attempts = _Attempts()
