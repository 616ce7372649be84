"""The actor's handling of turns: one runs at a time, and the others wait in order.

queued ──► current ── Begin ──► running ── Complete, Pause or End ──► done
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.kernel.errors import Blocked, ContextBudgetExhausted, InvalidCall, NotFound, SessionBusy, closed, describe
from foldline.kernel.history.replay import load_request, load_turn, turn_marks
from foldline.kernel.ports import Beginning, Ending
from foldline.kernel.setup import in_charge
from foldline.kernel.stores.base import HeadMoved
from foldline.kernel.turn.admission import opening_events, resuming_events
from foldline.kernel.turn.runner import run_turn
from foldline.runtime.log.content import Text, clean
from foldline.runtime.log.events import AssistantMessage, Event, TurnEnded, UserMessage
from foldline.runtime.log.recovery import close_calls, recover

from .child_ports import RunnerPort
from .core import Core
from .jobs import TurnJob, enclosing_jobs
from .messages import Begin, End
from .supervisor import Crashed, Stopped, outcome_of

MAX_QUEUED_TURNS = 1000

_SHUTDOWN = "shutdown"  # The reason of a turn that was stopped because its kernel closed.
_MAX_REASON = 2000  # Characters.


class TurnQueue:
    def __init__(self, core: Core, on_begin: Callable[[], None]) -> None:
        self._core, self._on_begin = core, on_begin
        self.waiting: deque[TurnJob] = deque()
        self.current: TurnJob | None = None
        self._holds = 0
        self.unfinished: set[TurnJob] = set()  # Those above, and one that has ended but not yet told its caller.

    def submit(self, job: TurnJob) -> TurnJob:
        if self._core.host.is_closing:
            raise closed()
        if job.durable and (twin := self._twin_of(job)):
            twin.durable = twin.durable or job.durable
            return twin
        if len(self.waiting) >= MAX_QUEUED_TURNS:
            raise SessionBusy(f"Session {self._core.session_id!r} already has {MAX_QUEUED_TURNS:,} turns waiting.")
        self.waiting.append(job)
        self.unfinished.add(job)
        self._start_next()
        return job

    def _twin_of(self, job: TurnJob) -> TurnJob | None:
        for other in (self.current, *self.waiting):
            if other and other.spec.turn_id == job.spec.turn_id and job.spec.messages:
                _check_same_request(job, job.spec.messages, other.spec.messages)
                return other
        return None

    def stop(self, job: TurnJob) -> None:
        job.scope.cancel()
        if job in self.waiting:
            self.waiting.remove(job)
            self.finish(job)

    def hold(self, holds: bool) -> None:
        self._holds += 1 if holds else -1
        self._start_next()

    def _start_next(self) -> None:
        while self.waiting and self._core.host.is_closing:
            self.finish(self.waiting.popleft())
        if self.waiting and not (self.current or self._holds):
            self.current = job = self.waiting.popleft()
            self._core.start_child(job.context, "turn", partial(self._attend, job))

    def _vacate(self, job: TurnJob) -> None:
        if job is self.current:
            self.current = self._core.running = None
            self._start_next()

    def finish(self, job: TurnJob) -> None:
        """Wake whoever waits for the turn."""
        if job.turn.status == "running":  # Its end could not be logged, or it never began.
            job.turn = replace(job.turn, status="failed" if job.error else "stopped")
        self.unfinished.discard(job)
        job.done.set()
        if job.durable:
            job.durable.set()
        if job.listener:
            job.listener(None)

    async def _attend(self, job: TurnJob) -> None:
        """Run the turn runner, and see that however it ends, that is logged and its caller is told."""
        enclosing_jobs.set((*enclosing_jobs.get(), job))
        core, agent = self._core, job.spec.agent
        names = {"gen_ai.agent.name": agent.name, "gen_ai.conversation.id": core.session_id}
        try:
            with tracing.span("invoke_agent", agent.name, names) as annotate:
                outcome = await outcome_of(partial(run_turn, RunnerPort(core, job), job.spec), job.scope)
                if job is self.current:
                    await self._ask_to_end(job, self._ending_for(job, outcome))
                if annotate:
                    annotate(tracing.model_attributes(agent.provider) | tracing.usage_attributes(job.turn.usage))
                    annotate({"foldline.turn.id": job.turn.turn_id, "foldline.turn.status": job.turn.status})
                    annotate({"error.type": job.error and type(job.error).__name__})
        except Exception as error:
            job.error = job.error or error
            raise
        finally:
            if job is self.current:
                core.mailbox.tell(End(job, Ending("failed")))
            self.finish(job)

    def _ending_for(self, job: TurnJob, outcome: Ending | Crashed | Stopped) -> Ending:
        match outcome:
            case Stopped():
                return Ending("stopped", _SHUTDOWN if self._core.host.is_closing else "")
            case Crashed(error):
                job.error = error
                if job.started_at or not isinstance(error, Blocked | InvalidCall | NotFound | SessionBusy):
                    self._core.report("turn", error)  # A refusal is no fault, and its caller gets it.
                is_exhausted = isinstance(error, ContextBudgetExhausted)
                return Ending("failed", "context_budget_exhausted" if is_exhausted else describe(error)[:_MAX_REASON])
        return outcome

    async def _ask_to_end(self, job: TurnJob, ending: Ending) -> None:
        try:
            await self._core.mailbox.ask(End(job, ending))
        except Exception as error:
            job.error = job.error or error
            ending = Ending("failed", describe(job.error))
        if job.turn.status == "running":
            job.turn = replace(job.turn, status=ending.status, reason=ending.reason)

    # What the runner asks for

    async def begin(self, begin: Begin) -> Beginning:
        core, job = self._core, begin.job
        await core.own()
        may_repeat = "turn_id" in job.spec.passed
        if begin.messages and not may_repeat and core.writer.is_consistent and core.writer.head.count:
            # The head that this actor knows is nearly always right, and the append is refused if it is not.
            try:
                return await self._open(begin)
            except (HeadMoved, ContextBudgetExhausted):
                pass
        await core.writer.catch_up()
        if not begin.messages:
            await self._find_turn_to_resume(job)
        elif may_repeat and await self._find_earlier_turn(begin):
            return "repeated"
        return await self._open(begin)

    async def _find_turn_to_resume(self, job: TurnJob) -> None:
        log, view = self._core.log, self._core.view
        if view.state.status in (None, "completed") or not view.messages:
            raise (InvalidCall if view.head else NotFound)(
                f"Session {log.session_id!r} has no unfinished turn to resume."
            )
        was_shut_down = view.state.ended is not None and view.state.ended.reason == _SHUTDOWN
        if job.spec.only_interrupted and not (was_shut_down or view.state.status in ("running", "interrupted")):
            raise InvalidCall(f"The last turn of session {log.session_id!r} is {view.state.status}, not interrupted.")
        turn_id = view.state.turn_id
        job.turn = await load_turn(log, turn_id, await turn_marks(log, turn_id, view.head), view.head)

    async def _find_earlier_turn(self, begin: Begin) -> bool:
        core, job = self._core, begin.job
        log, turn_id = core.log, job.spec.turn_id
        if not (marks := await turn_marks(log, turn_id, core.view.head)):
            return False
        _check_same_request(job, begin.messages, await load_request(log, marks[0], core.view.head))
        await core.append(recover(core.view.state, begin.setup.is_repeatable))
        job.turn = await load_turn(log, turn_id, marks, core.view.head)
        return True

    async def _open(self, begin: Begin) -> Beginning:
        core, job, setup = self._core, begin.job, begin.setup
        if in_charge(job.spec.agent, core.view.state) is not setup.agent:
            return "handed_off"
        if begin.messages:
            events = await opening_events(core.session_id, core.view, job.spec, setup, begin.messages)
        else:
            events = resuming_events(core.session_id, core.view.state, job.spec, setup)
        await core.append(events, opening=job)
        self._on_begin()
        if job.durable:
            job.durable.set()
        return "begun"

    async def commit(self, job: TurnJob, events: Sequence[Event]) -> None:
        if not await self._still_runs(job):
            raise InvalidCall(f"Turn {job.turn.turn_id!r} of session {job.turn.session_id!r} has been ended elsewhere.")
        await self._core.append(events)

    async def complete(self, job: TurnJob, events: Sequence[Event]) -> bool:
        has_heard_all = all(steer.seq <= job.reply.asked_at for steer in self._core.view.state.unheard)
        await self.commit(job, [*events, TurnEnded("completed")] if has_heard_all else events)
        if has_heard_all:
            self._vacate(job)
        return has_heard_all

    async def pause(self, job: TurnJob, call_ids: Sequence[str]) -> bool:
        calls = self._core.view.state.calls
        if not all(call_id in calls and calls[call_id].is_waiting for call_id in call_ids):
            return False
        needs_approval = any(calls[call_id].awaits_approval for call_id in call_ids)
        await self.commit(job, [TurnEnded("awaiting_approval" if needs_approval else "awaiting_result")])
        self._vacate(job)
        return True

    async def end(self, job: TurnJob, ending: Ending) -> None:
        try:
            if await self._still_runs(job):
                await self._core.append(self._closing_events(job, ending))
        finally:
            self._vacate(job)

    def _closing_events(self, job: TurnJob, ending: Ending) -> list[Event]:
        state, reply = self._core.view.state, job.reply
        events = close_calls(state.calls.values(), state.turn_id)
        if reply.keep_if_stopped and (text := clean("".join(reply.text))):
            events.append(AssistantMessage((Text(text),), finish="interrupted", asked_at=reply.asked_at))
        outcome = job.error.turn.context_compaction_outcome if isinstance(job.error, ContextBudgetExhausted) else None
        return [*events, TurnEnded(ending.status, ending.reason, outcome and replace(outcome, turn_id=state.turn_id))]

    async def _still_runs(self, job: TurnJob) -> bool:
        """False if the turn is over, as when the store lost its connection and another process took the session."""
        if job is not self._core.running:
            return False
        await self._core.refresh()
        state = self._core.view.state
        return state.status == "running" and state.started is not None and state.started.seq == job.started_at


def _check_same_request(job: TurnJob, again: Sequence[UserMessage], first: Sequence[UserMessage]) -> None:
    """The context may differ, since it holds such things as the time."""
    requests = ([message.parts for message in messages if message.kind == "request"] for messages in (again, first))
    if next(requests) != next(requests):
        raise InvalidCall(
            f"Session {job.turn.session_id!r} already has a turn {job.spec.turn_id!r}, with another prompt. "
            "Give each new message a turn_id of its own."
        )
