"""Reads the events that a planned fold covers, and has a summarizer or the provider write their checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import anyio
from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel.errors import describe
from foldline.kernel.history.reader import LogReader
from foldline.kernel.model_call import HookedProvider
from foldline.kernel.ports import FoldPort, FoldSpec
from foldline.kernel.user_code import call_user_code, contained
from foldline.runtime.compaction.draft import Draft
from foldline.runtime.compaction.plan import Summarize
from foldline.runtime.compaction.summarizer import Summarizer, summarize_span
from foldline.runtime.errors import SummaryRejected
from foldline.runtime.log.checkpoint import Coverage, HistoryCompactCheckpoint
from foldline.runtime.log.content import Usage
from foldline.runtime.log.events import Message, ToolResult, UsageRecorded
from foldline.runtime.log.rewind import remaining_ranges
from foldline.runtime.provider import CompactingProvider, model_name
from foldline.runtime.sizing.size import size_of
from foldline.runtime.turn import add_as_run
from foldline.runtime.updates import FoldProgress
from foldline.runtime.view.render import show_result

from .summarizers import ExtractiveSummarizer, ModelSummarizer

STALL_SECONDS = 180.0  # Unless the policy has a deadline, a summarizer is given up after this long with no progress.

_LONGEST_RESULT = (
    200_000  # Characters. The start and end of a longer result stand for it, so that memory stays bounded.
)

# When a summary is written again from the raw log, after a degraded or native checkpoint:
_REBUILD_CHARACTERS_PER_TOKEN = 12  # How much is read at most, for each token of the usable window.
_REBUILD_CLIP = 2000  # Characters of each result.
_REBUILD_PAGE = 200  # Events.


class CheckpointWriter:
    def __init__(self, port: FoldPort, spec: FoldSpec, draft: Draft, gone: Sequence[range]) -> None:
        self._port, self._spec, self._plan, self._gone = port, spec, draft.plan, gone
        self.draft = draft
        deadline = spec.folding.policy.deadline
        self._ends_at = anyio.current_time() + deadline if deadline else None

    @classmethod
    async def prepare(cls, port: FoldPort, spec: FoldSpec, plan: Summarize) -> CheckpointWriter:
        log, boundary = port.log, plan.cut.boundary
        coverage = Coverage(boundary, (await log.head_at(boundary)).digest.hex())
        gone = await log.taken_back((await log.head()).count, after=plan.previous.summarized if plan.previous else 0)
        messages = await _messages(log, plan.previous.coverage.boundary + 1 if plan.previous else 1, boundary, gone)
        return cls(port, spec, await to_thread.run_sync(Draft, plan, coverage, messages, spec.checkpoint_id), gone)

    def ways_to_write(self) -> list[Callable[[], Awaitable[HistoryCompactCheckpoint]]]:
        """In the order to try them. Each raises `SummaryRejected` if it fails."""
        spec, plan, provider = self._spec, self._plan, self._spec.folding.provider
        wanted = spec.folding.policy.native and not spec.summarize and spec.trigger != "refusal"
        fits = plan.request is not None and plan.cut.shown_tokens <= plan.budget.usable
        can = provider is not None and provider.name == plan.origin and isinstance(provider, CompactingProvider)
        return [self._natively, self._with_summarizer] if wanted and fits and can else [self._with_summarizer]

    async def _natively(self) -> HistoryCompactCheckpoint:
        provider, request = self._spec.folding.provider, self._plan.request
        assert provider and request and isinstance(provider, CompactingProvider)
        self._port.publish(FoldProgress("compacting natively"))
        try:
            # It gets half of the time, so that a summary can still be written if it hangs.
            with anyio.fail_after((self._spec.folding.policy.deadline or STALL_SECONDS) / 2), contained():
                state, usage = await provider.compact(request, self._spec.focus)
            self._spend([(model_name(provider), usage)], provider)
            return self.draft.with_native(state)
        except Exception as error:
            self._port.publish(FoldProgress("native compaction failed"))
            raise SummaryRejected(describe(error), "native_failed") from error

    async def _with_summarizer(self) -> HistoryCompactCheckpoint:
        port, review = self._port, self._spec.folding.policy.review
        summarize = self._summarizer()
        scope = anyio.CancelScope()

        def progress() -> None:
            scope.deadline = self._ends_at or min(anyio.current_time() + STALL_SECONDS, port.needed_by)

        def report(stage: str) -> None:
            progress()
            port.publish(FoldProgress(stage))

        span = replace(self.draft.span_for(summarize, *await self._unsummarized()), report=report, progress=progress)
        began = anyio.current_time()
        progress()
        try:
            with scope:
                guarded_review = review and partial(call_user_code, review)
                summary = await summarize_span(span, lambda span: call_user_code(summarize, span), guarded_review)
                return self.draft.with_summary(summary, summarize)
        finally:
            self._spend(span.spent, getattr(summarize, "provider", None))
        raise SummaryRejected(f"{self._spec.folding.policy.deadline or round(scope.deadline - began):g} s", "deadline")

    def _summarizer(self) -> Summarizer:
        folding = self._spec.folding
        own_model = ModelSummarizer(folding.chain or folding.provider) if folding.provider else None
        summarize = self._spec.summarize or folding.summarizer or own_model or ExtractiveSummarizer()
        if isinstance(summarize, ModelSummarizer) and folding.hooks and folding.hooks.around_model:
            assert folding.hook_context
            summarize = copy.copy(summarize)
            summarize.provider = HookedProvider(summarize.provider, folding.hooks, folding.hook_context)
        return summarize

    def _spend(self, spent: Sequence[tuple[str, Usage]], provider: object) -> None:
        """One event for each request, since a price can depend on a request's size."""
        vendor = getattr(provider, "vendor", "")
        self._port.spend(
            [
                UsageRecorded(
                    "summarizer",
                    Usage(summarizer_input_tokens=usage.input_tokens, summarizer_output_tokens=usage.output_tokens),
                    model,
                    vendor,
                    usage,
                )
                for model, usage in spent
            ]
        )

    async def _unsummarized(self) -> tuple[list[Message], int]:
        """The newest messages that the last checkpoint covers and its summary does not, and how many events remain."""
        if not (previous := self._plan.previous):
            return [], 0
        found: list[Message] = []
        characters = _REBUILD_CHARACTERS_PER_TOKEN * self._plan.budget.usable
        for last in range(previous.coverage.boundary, previous.summarized, -_REBUILD_PAGE):
            first = max(last - _REBUILD_PAGE, previous.summarized) + 1
            for message in reversed(await _messages(self._port.log, first, last, self._gone)):
                message = _shortened(message, _REBUILD_CLIP)
                if (characters := characters - size_of(message).bound) < 0:
                    return found[::-1], message.seq - previous.summarized
                found.append(message)
        return found[::-1], 0


async def _messages(log: LogReader, first: int, last: int, gone: Sequence[range]) -> list[Message]:
    messages: list[Message] = []
    for run in remaining_ranges(first, last, gone):
        async for page in log.pages(*run):
            for _, event in page:
                add_as_run(messages, _shortened(event, _LONGEST_RESULT) if isinstance(event, Message) else event)
    return messages


def _shortened(event: Message, length: int) -> Message:
    if not isinstance(event, ToolResult) or len(event.text) <= length:
        return event
    return replace(show_result(replace(event, clip=min(event.clip or length, length))), clip=0)
