"""Prices what a session has used, from the table that ships with genai-prices. Nothing is fetched."""

from __future__ import annotations

from decimal import Decimal

from foldline.runtime.log.content import NO_USAGE, Usage
from foldline.runtime.log.events import AgentConfigured, AssistantMessage, SubagentStarted, UsageRecorded

from .errors import NotFound
from .history.reader import LogReader


async def cost_of(log: LogReader, turn_id: str | None) -> Decimal:
    """Each request is priced on its own, since prices can depend on a request's size."""
    total, model = Decimal(), ""
    async for page in log.pages(1, (await log.head()).count):
        for _, event in page:
            if isinstance(event, AgentConfigured):
                model = event.model
            elif turn_id not in (None, event.turn_id):
                continue
            elif isinstance(event, AssistantMessage) and event.asked_at:  # An imported reply was paid for elsewhere.
                total += price(event.usage, model)
            elif isinstance(event, UsageRecorded) and event.source != "subagent":
                total += price(event.usage, event.model)
            elif isinstance(event, SubagentStarted) and len(event.session_id) > len(log.session_id):
                total += await cost_of(LogReader(log.store, event.session_id), None)
    return total


def price(usage: Usage, model: str) -> Decimal:
    try:
        import genai_prices
    except ImportError:
        raise ImportError("Prices need the genai-prices package, so install foldline[cost].") from None
    if usage == NO_USAGE:
        return Decimal()
    used = genai_prices.Usage(
        input_tokens=usage.input_tokens + usage.summarizer_input_tokens,
        output_tokens=usage.output_tokens + usage.summarizer_output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return genai_prices.calc_price(used, model).total_price
    except LookupError:
        raise NotFound(f"genai-prices has no price for the model {model!r}.") from None
