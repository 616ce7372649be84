"""The two summarizers that come with Foldline: one asks a model, and the other needs none."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

import anyio
from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.runtime.compaction.prompt import PROMPT, instruction
from foldline.runtime.compaction.summarizer import Span
from foldline.runtime.compaction.summary_form import defect_of, normalized
from foldline.runtime.errors import ProviderError, SummaryRejected
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import PAGE_ALONE, render_ledger
from foldline.runtime.log.content import Text, clean
from foldline.runtime.log.events import AssistantMessage, ToolResult, UserMessage
from foldline.runtime.provider import Limits, Provider, Request, model_name
from foldline.runtime.sizing.tokens import count_tokens, fitting_length
from foldline.runtime.view.render import as_text, fenced, show_result

# Sizes, in tokens.
_SMALLEST_PIECE = 64
_FENCE_TOKENS = 40  # The tags around a piece, and the framing of its message.
_COMPLAINT_TOKENS = 48  # What a second attempt adds to the instruction.
_REASONING_TOKENS = 8192  # Reasoning counts against the output cap, so the cap is well above the summary's budget.
_WINDOWS_PER_SUMMARY = 5  # A piece, the summary so far and the next summary must all fit one window.
_WIRE_BYTES_PER_TOKEN = 16  # On the wire, with JSON's escapes.
_MOST_CHARACTERS_PER_TOKEN = 8

# A model sends nothing while it reads its prompt, and one that runs on two cores reads about 40 tokens a second.
_SLOWEST_READING = 20  # Tokens a second.
_LONGEST_READING = 600  # Seconds, so that a turn that waits for a dead model does fall back.
_READING_BEAT = 5  # Seconds between reports of progress meanwhile.


class ExtractiveSummarizer:
    """Makes the ledger the whole checkpoint. It needs no model, takes milliseconds and cannot fail."""

    name = "extractive"
    writes_ledger = True

    async def __call__(self, span: Span) -> str:
        """Return the ledger of all that has been folded, within `span.token_budget` and 20,000 characters.

        Cancellation takes effect once the text is written.
        """

        def write() -> str:
            ledger = span.ledger or extend_ledger(None, span.events, span.token_budget)
            return render_ledger(ledger, span.token_budget, PAGE_ALONE) or "Nothing of note."

        return await to_thread.run_sync(write)


class ModelSummarizer:
    """Asks a model for the summary.

    The session's own model is sent the request that it has been seeing, and so has cached, with one more message.
    Any other model, or one whose window is too full for that, reads the history as text, a piece at a time.

    Args:
        provider: The model to ask.
        prompt: What the summary is for. The headings, the language and the length are added to it.
    """

    def __init__(self, provider: Provider, prompt: str = PROMPT) -> None:
        self.provider = provider
        self.prompt = prompt

    @property
    def name(self) -> str:
        """What a checkpoint records as its author."""
        return f"model:{self.provider.name}"

    async def __call__(self, span: Span) -> str:
        """Return a summary of `span`, with its headings in one form. Cancellation ends the model's request.

        Raises:
            SummaryRejected: Two replies in a row were empty, cut off or no summary, or the window is too small.
            ProviderError: The model could not be asked.
        """
        limits = await self.provider.limits()
        is_own_model = span.origin == self.provider.name
        if is_own_model and 0 < span.context_window < limits.context_window:
            limits = replace(limits, context_window=span.context_window)
        span = _within(span, limits)
        room = self._reply_room(span, limits, span.request_tokens)
        if is_own_model and span.request and room >= span.token_budget * 3 // 2:  # Models overrun their budget.
            try:
                span.report("summarizing")
                return await self._write(span, limits, span.request, span.request_tokens)
            except _CalledTools:
                pass
            except ProviderError as error:
                if not (error.too_large or error.kind in ("thinking", "bad_request", "tools_unsupported")):
                    raise
        return await self._write_in_pieces(span, limits)

    async def _write_in_pieces(self, span: Span, limits: Limits) -> str:
        """Take the span as plain text, a piece at a time, each with the summary of what came before it."""
        largest_piece = min(limits.context_window * 2 // 3, limits.max_request_bytes // _WIRE_BYTES_PER_TOKEN)
        summary, oversized = span.previous_summary or "", ""
        if count_tokens(summary) > largest_piece // 2:  # It was written for a larger window.
            summary, oversized = "", summary
        transcript = await to_thread.run_sync(_Transcript, span, oversized)
        start, number = 0, 1
        while start < len(transcript.text) or number == 1:
            lead = f"{fenced('earlier_summary', summary)}\n" if summary else ""
            lead_tokens = count_tokens(lead) + _FENCE_TOKENS
            tokens = min(largest_piece, self._reply_room(span, limits, lead_tokens) - _output_cap(span, limits))
            if tokens < _SMALLEST_PIECE:
                raise SummaryRejected(f"a window of {limits.context_window:,} tokens is too small", "summarizer_failed")
            end, used = await to_thread.run_sync(transcript.piece, start, tokens)
            piece = UserMessage((Text(lead + fenced("conversation", transcript.text[start:end])),), "notice")
            span.report("summarizing" if end - start == len(transcript.text) else f"summarizing part {number}")
            try:
                summary = await self._write(span, limits, Request([piece]), lead_tokens + used)
            except ProviderError as error:
                if not error.too_large or tokens // 2 < _SMALLEST_PIECE:
                    raise
                largest_piece = tokens // 2
                limits = replace(limits, context_window=min(limits.context_window, error.window or tokens))
                span = _within(span, limits)
            else:
                start, number = end, number + 1
            span.progress()
        return summary

    async def _write(self, span: Span, limits: Limits, source: Request, tokens: int) -> str:
        """One summary of `source`, which is `tokens` long, with one attempt at repair."""
        room, cap = self._reply_room(span, limits, tokens), _output_cap(span, limits)
        budget, complaint = span.token_budget, ""
        while True:
            ask = UserMessage((Text(instruction(self.prompt, budget, span.focus, complaint)),), "notice")
            request = replace(
                source,
                messages=[*source.messages, ask],
                max_output_tokens=min(cap, room),
                memo={},
                purpose="summary",
                settings=None,
                output_schema=None,
            )
            reply = await self._generate(span, request, tokens)
            span.spent.append((model_name(self.provider), reply.usage))
            summary = normalized(clean(reply.text))
            if reply.finish in ("length", "window"):
                reason, defect = "output_length", "it was too long and was cut off"
                budget, cap = budget // 2, min(cap * 2, limits.max_output_tokens or room)
            elif not (problem := defect_of(summary)):
                return summary
            elif reply.calls and source.tools:
                raise _CalledTools
            else:
                reason, defect = ("malformed_summary", problem) if summary else ("empty_summary", "it had no text")
            if complaint:
                raise SummaryRejected(defect if reason == "malformed_summary" else "", reason)
            complaint = defect
            span.report("repairing")

    async def _generate(self, span: Span, request: Request, tokens: int) -> AssistantMessage:
        """Call the model. Each delta is progress, and so is the time that reading `tokens` could take before one."""
        reading = anyio.CancelScope()

        async def report_reading() -> None:
            with reading:
                for _ in range(min(tokens // _SLOWEST_READING, _LONGEST_READING) // _READING_BEAT):
                    await anyio.sleep(_READING_BEAT)
                    span.progress()

        def on_delta(delta: object) -> None:
            reading.cancel()
            span.progress()

        span.progress()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(report_reading)
            try:
                return await tracing.generate(self.provider, request, on_delta)
            except Exception as error:  # Raised from here, it would be wrapped in an exception group.
                failure = error
            finally:
                reading.cancel()
        raise failure

    def _reply_room(self, span: Span, limits: Limits, tokens: int) -> int:
        """What the window leaves for a reply, after `tokens` of source and the instruction."""
        ask = count_tokens(instruction(self.prompt, span.token_budget, span.focus)) + _COMPLAINT_TOKENS
        margin = tokens // 20  # The model's tokenizer is not ours.
        return limits.context_window - tokens - margin - ask


def _within(span: Span, limits: Limits) -> Span:
    """The span, with a budget that a model with these limits can both write and read back."""
    writable = (limits.max_output_tokens or limits.context_window) * 3 // 4
    return replace(span, token_budget=min(span.token_budget, writable, limits.context_window // _WINDOWS_PER_SUMMARY))


def _output_cap(span: Span, limits: Limits) -> int:
    generous = min(max(span.token_budget * 2, _REASONING_TOKENS), limits.context_window // 4)
    return min(generous, limits.max_output_tokens or generous)


class _CalledTools(Exception):
    """The model went on with the work instead of summarizing it, so it must be asked without its tools."""


class _Transcript:
    """A span as plain text, after `earlier_summary` if that is too long to be given whole with each piece."""

    def __init__(self, span: Span, earlier_summary: str) -> None:
        shown = (show_result(message) if isinstance(message, ToolResult) else message for message in span.events)
        blocks = [
            f"[summary of earlier events]\n{earlier_summary}" if earlier_summary else "",
            f"[{span.omitted} events are omitted here]" if span.omitted else "",
            *map(as_text, shown),
        ]
        blocks = [f"{block}\n\n" for block in blocks if block]
        self.text = "".join(blocks).removesuffix("\n\n")
        self._message_ends = list(accumulate(map(len, blocks), initial=0))

    def piece(self, start: int, tokens: int) -> tuple[int, int]:
        """Where a piece of at most `tokens` that begins at `start` ends, and how many tokens it takes.

        It ends with a message. Only one that is too large for a piece of its own is split, at a line or word if it can.
        """
        end = start + fitting_length(self.text[start : start + tokens * _MOST_CHARACTERS_PER_TOKEN], tokens)
        if end < len(self.text):
            message_end = self._message_ends[bisect_right(self._message_ends, end) - 1]
            breaks = (self.text.rfind(mark, (start + end) // 2, end) + 1 for mark in "\n ")
            end = message_end if message_end > start else next(filter(None, breaks), end)
        return end, count_tokens(self.text[start:end])
