"""Prices what a session has used, from the table that ships with genai-prices. Nothing is fetched."""

from __future__ import annotations

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from foldline.runtime.log.content import NO_USAGE, Usage
from foldline.runtime.log.events import AgentConfigured, AssistantMessage, SubagentStarted, UsageRecorded

from .errors import NotFound
from .history.reader import LogReader
from .ids import parent_of

_LOCAL_VENDORS = ("ollama", "lmstudio", "llamacpp", "vllm")

# Nobody can run these at home. So a server of unknown owner that has one is a gateway, and the maker's price applies.
_HOSTED_ONLY = re.compile(r"(.*/)?(?P<name>(ft:|gpt-\d|chatgpt|o[134](-|$)|claude-|gemini-|grok-).*)", re.IGNORECASE)

# How the providers over HTTP write their names.
_ADDRESS = re.compile(r".* at (?P<address>\S+/\S+)")


class Seller(NamedTuple):
    """Who served a request. `provider` is the provider's name, if it is known."""

    model: str = ""
    vendor: str = ""
    provider: str = ""


async def cost_of(log: LogReader, turn_id: str | None) -> Decimal:
    """What a session or one of its turns spent, with its sub-agents. What a fork inherited was spent by its source.

    Each request is priced on its own, since a price can depend on the request's size and on its date.
    """
    info = await log.store.info(log.session_id)
    inherited = info.inherited if info else 0
    total, seller, children = Decimal(), Seller(), set()
    async for page in log.pages(1, (await log.head()).count):
        for _, event in page:
            if isinstance(event, AgentConfigured):
                seller = Seller(event.model, event.vendor, event.provider)
            elif event.seq <= inherited or turn_id not in (None, event.turn_id):
                continue
            elif isinstance(event, AssistantMessage) and event.asked_at:  # An imported reply was paid for elsewhere.
                total += price(event.usage, seller, event.at)
            elif isinstance(event, UsageRecorded) and event.source != "subagent":
                is_agents = event.model == seller.model and event.vendor in ("", seller.vendor)
                paid = seller if is_agents else Seller(event.model, event.vendor)
                total += price(event.detail or event.usage, paid, event.at)
            elif isinstance(event, SubagentStarted) and parent_of(event.session_id) == log.session_id:
                children.add(event.session_id)
    for child in children:
        total += await cost_of(LogReader(log.store, child), None)
    return total


def price(usage: Usage, seller: Seller, at: int) -> Decimal:
    """US dollars for one request, made at `at` milliseconds since 1970."""
    if usage == NO_USAGE or seller.vendor in _LOCAL_VENDORS:
        return Decimal()
    try:
        import genai_prices
    except ImportError:
        raise ImportError("Prices need the genai-prices package, so install foldline[cost].") from None
    reply = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        cache_write_1h_tokens=usage.cache_write_1h_tokens,
    )
    requests = [reply] if usage.input_tokens or usage.output_tokens else []
    if usage.summarizer_input_tokens or usage.summarizer_output_tokens:
        summary = {"input_tokens": usage.summarizer_input_tokens, "output_tokens": usage.summarizer_output_tokens}
        requests.append(genai_prices.Usage(**summary))
    when = datetime.fromtimestamp(at / 1000, UTC)
    for model, vendor_id in _listings(seller):
        try:
            prices = [
                genai_prices.calc_price(request, model, provider_id=vendor_id, genai_request_timestamp=when)
                for request in requests
            ]
        except LookupError:
            continue
        return sum((each.total_price for each in prices), Decimal())
    where = f" at {seller.vendor}" if seller.vendor else ""
    raise NotFound(
        f"genai-prices has no price for the model {seller.model!r}{where}. If a provider's server is a known one at "
        f"another address, name it with vendor=. These cost nothing: {', '.join(_LOCAL_VENDORS)}."
    )


def _listings(seller: Seller) -> list[tuple[str, str | None]]:
    """The models and vendors under which genai-prices may list `seller`. With no vendor it takes the model's maker."""
    from genai_prices.data_snapshot import get_snapshot

    address = _ADDRESS.fullmatch(seller.provider)
    is_unknown = seller.vendor.endswith("-compatible")  # genai-prices would take "openai-compatible" for OpenAI.
    named = None if is_unknown else seller.vendor or None
    for vendor_id, url in ((named, None), (None, f"https://{address['address']}" if address else None)):
        try:
            vendor = get_snapshot().find_provider(None, vendor_id, url)
        except LookupError:
            continue
        # Vertex's compatible endpoint puts the maker before a model's name, and Gemini's may put `models/`.
        return [(seller.model, vendor.id), (seller.model.rpartition("/")[2], vendor.id)]
    if address or is_unknown:
        hosted = _HOSTED_ONLY.fullmatch(seller.model)
        return [(hosted["name"], None)] if hosted else []
    return [(seller.model, None)]
