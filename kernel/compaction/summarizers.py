"""The two summarizers that come with Foldline."""

from __future__ import annotations

from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel import tracing
from foldline.runtime.compaction.prompt import PROMPT, defect_of, instruction
from foldline.runtime.compaction.summarizer import Span
from foldline.runtime.errors import ProviderError, SummaryRejected
from foldline.runtime.ledger.extract import extend_ledger
from foldline.runtime.ledger.render import render_ledger
from foldline.runtime.log.content import Text, clean
from foldline.runtime.log.events import ToolResult, UserMessage
from foldline.runtime.provider import Limits, Provider, Request, model_name
from foldline.runtime.sizing.tokens import count_tokens, fitting_length
from foldline.runtime.view.render import as_text, fenced, show_result

_MIN_PIECE = 64  # Tokens.


class ExtractiveSummarizer:
    """The ledger alone, in 12,000 characters at most. It needs no model, takes no time and cannot fail."""

    name = "extractive"
    writes_ledger = True

    async def __call__(self, span: Span) -> str:
        ledger = span.ledger or await to_thread.run_sync(extend_ledger, None, span.events, span.token_budget)
        return render_ledger(ledger, span.token_budget) or "Nothing of note."


class ModelSummarizer:
    """Asks a model. `prompt` says what the summary is for; the headings and the length are added to it."""

    def __init__(self, provider: Provider, prompt: str = PROMPT) -> None:
        self.provider = provider
        self.prompt = prompt

    @property
    def name(self) -> str:
        return f"model:{self.provider.name}"

    async def __call__(self, span: Span) -> str:
        limits = await self.provider.limits()
        own = span.origin == self.provider.name
        if own and 0 < span.context_window < limits.context_window:
            limits = replace(limits, context_window=span.context_window)
        most = min(limits.context_window // 5, (limits.max_output_tokens or limits.context_window) * 3 // 4)
        span = replace(span, token_budget=min(span.token_budget, most))
        if own and span.request and self._room(span, limits, span.request_tokens) >= span.token_budget * 3 // 2:
            try:
                span.report("summarizing")
                return await self._write(span, limits, span.request, span.request_tokens)
            except _CalledTools:
                pass
            except ProviderError as error:
                if not (error.too_large or error.kind in ("thinking", "bad_request", "tools_unsupported")):
                    raise
        return await self._roll(span, limits)

    async def _roll(self, span: Span, limits: Limits) -> str:
        """Take the span as plain text, a piece at a time, each with the summary of what came before it."""
        text = await to_thread.run_sync(_transcript, span)
        summary, done, part = span.previous_summary or "", 0, 0
        piece = min(limits.context_window * 2 // 3, limits.max_request_bytes // 16)
        if count_tokens(summary) > piece // 2:  # It was written for a larger window, so it is read in pieces too.
            summary, text = "", f"[summary of earlier events]\n{summary}\n\n{text}"
        while done < len(text) or not part:
            lead = f"{fenced('earlier_summary', summary)}\n" if summary else ""
            lead_tokens = count_tokens(lead) + 40
            tokens = min(piece, self._room(span, limits, lead_tokens) - self._cap(span, limits))
            if tokens < _MIN_PIECE:
                raise SummaryRejected(f"a window of {limits.context_window:,} tokens is too small", "summarizer_failed")
            length = await to_thread.run_sync(fitting_length, text[done : done + tokens * 8], tokens)
            source = UserMessage((Text(lead + fenced("conversation", text[done : done + length])),), "notice")
            span.report("summarizing" if length == len(text) else f"summarizing part {part + 1}")
            try:
                summary = await self._write(span, limits, Request([source]), lead_tokens + tokens)
            except ProviderError as error:
                if not error.too_large or tokens // 2 < _MIN_PIECE:
                    raise
                piece = tokens // 2
                limits = replace(limits, context_window=min(limits.context_window, error.window or piece * 2))
                span = replace(span, token_budget=min(span.token_budget, limits.context_window // 5))
            else:
                done, part = done + length, part + 1
        return summary

    async def _write(self, span: Span, limits: Limits, source: Request, tokens: int) -> str:
        """One summary of `source`, which is `tokens` long, with one attempt at repair."""
        room, cap = self._room(span, limits, tokens), self._cap(span, limits)
        budget, complaint = span.token_budget, ""
        while True:
            ask = UserMessage((Text(instruction(self.prompt, budget, span.focus, complaint)),), "notice")
            request = replace(source, messages=[*source.messages, ask], max_output_tokens=min(cap, room), memo={})
            reply = await tracing.generate(self.provider, request, lambda delta: None)
            span.spent.append((model_name(self.provider), reply.usage))
            summary = clean(reply.text).strip()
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

    def _room(self, span: Span, limits: Limits, tokens: int) -> int:
        """What the window leaves for a reply, after `tokens` of source and the instruction."""
        ask = count_tokens(instruction(self.prompt, span.token_budget, span.focus)) + 48
        return limits.context_window - tokens - tokens // 20 - ask

    def _cap(self, span: Span, limits: Limits) -> int:
        """Well above the budget, since reasoning counts against the cap too."""
        generous = min(max(span.token_budget * 2, 8192), limits.context_window // 4)
        return min(generous, limits.max_output_tokens or generous)


class _CalledTools(Exception):
    """The model went on with the work instead of summarizing it, so it must be asked without its tools."""


def _transcript(span: Span) -> str:
    gap = [f"[{span.omitted} events are omitted here]"] if span.omitted else []
    shown = (show_result(message) if isinstance(message, ToolResult) else message for message in span.events)
    return "\n\n".join([*gap, *map(as_text, shown)])
