"""The compactor: asks the planner what to do about the view, does it, and returns the events that would record it."""

from __future__ import annotations

from typing import assert_never

import anyio

from foldline.kernel.counting import counted_view
from foldline.kernel.ports import FoldEvent, FoldPort, FoldSpec, Proposal
from foldline.runtime.compaction.plan import Occasion, Prune, Skip, Summarize, plan_fold
from foldline.runtime.errors import SummaryRejected
from foldline.runtime.log.checkpoint import ContextCompactionOutcome
from foldline.runtime.log.content import clean
from foldline.runtime.log.events import CheckpointRecorded, CompactionFailed
from foldline.runtime.updates import FoldProgress, FoldStarted

from .checkpoint_writer import CheckpointWriter

_MAX_DETAIL = 1000  # Characters of a failure that are logged.


async def compact(port: FoldPort, spec: FoldSpec) -> Proposal:
    """A summarizer's failure is among the proposal's events, and is not raised."""
    view, folding = await counted_view(port), spec.folding
    plan = plan_fold(view, folding.budget(view), folding.policy, Occasion(spec.trigger, spec.urgent, spec.focus))
    head = await port.log.head_at(view.head)
    match plan:
        case Skip():
            return Proposal(head, outcome=ContextCompactionOutcome("unchanged", plan.reason))
        case Prune():
            port.publish(FoldStarted(spec.trigger, plan.event.tokens_before))
            port.publish(FoldProgress("pruning"))
            return Proposal(head, [plan.event])
        case Summarize():
            may_summarize = spec.trigger == "manual" or port.may_summarize(spec.urgent)
            if not (may_summarize or plan.falls_back):
                return Proposal(head, outcome=ContextCompactionOutcome("failed", "breaker_open"))
            events = await _summarize(port, spec, plan, may_summarize)
            if not events:
                return Proposal(head, outcome=ContextCompactionOutcome("unchanged", "no_gain"))
            return Proposal(head, events, keeps_calls=plan.cut.keeps_calls)
        case _:
            assert_never(plan)


async def _summarize(port: FoldPort, spec: FoldSpec, plan: Summarize, may_summarize: bool) -> list[FoldEvent]:
    """Try the provider's own compaction, then a summary, and then, if the view cannot be sent, the ledger alone."""
    began = anyio.current_time()
    port.publish(FoldStarted(spec.trigger, plan.cut.before))
    port.publish(FoldProgress("reading"))
    writer = await CheckpointWriter.prepare(port, spec, plan)
    events: list[FoldEvent] = []
    checkpoint = None
    for write in writer.ways_to_write() if may_summarize else ():
        try:
            checkpoint = await write()
            break
        except SummaryRejected as failure:
            if isinstance(failure.__cause__, Exception):
                port.report("fold", failure.__cause__)
            # A short history that the user asked to fold is simply left as it is.
            if failure.reason != "no_gain" or plan.falls_back or spec.trigger != "manual":
                events.append(CompactionFailed(failure.reason, spec.trigger, clean(str(failure)[:_MAX_DETAIL])))
    if not checkpoint and plan.falls_back:
        port.publish(FoldProgress("falling back to the ledger"))
        checkpoint = writer.draft.degraded()
    if checkpoint:
        milliseconds = int((anyio.current_time() - began) * 1000)
        after = writer.draft.tokens_after(checkpoint)
        events.append(CheckpointRecorded(checkpoint, spec.trigger, plan.cut.before, after, milliseconds))
    return events
