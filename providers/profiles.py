"""How vendors and models differ, as data. The code that writes requests reads a `Profile`, not a vendor's name.

`_KNOWN` is what is known beforehand. `_REVEALED` is how a server that it does not cover gives the same facts away in
its refusals.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, Literal

from msgspec import Struct, structs

from .vendors import VENDORS

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
SAMPLING = frozenset({"temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"})


class Profile(Struct, frozen=True, kw_only=True):
    """What one model on one server wants. The defaults are what a server that we know nothing of is sent."""

    # Sizes, in tokens. Where a model limits its input to less than its window, `window` is that limit.
    window: int | None = None
    price_step: int | None = None
    states_window: bool = True  # The server is worth asking.

    # Settings, by their names in `ModelSettings`.
    refused: frozenset[str] = frozenset()
    refused_while_reasoning: frozenset[str] = frozenset()
    top_p_with_temperature: bool = True
    efforts: tuple[str, ...] = ()  # The levels of `reasoning_effort` that it takes, if they are known.
    cap_field: str = "max_tokens"
    seed_field: str = "seed"

    # Thinking.
    reasons_by_default: bool = False
    hides_thinking: bool = False  # It gives a summary of its thinking only if asked for one.
    thoughts_on_request: bool = False  # The same, for Google's own option on Chat Completions.
    encrypts_reasoning: bool = True
    reasoning_required: bool = False  # Every reply in the history must have `reasoning_content`.
    signature_required: bool = False  # The first call of every reply must have a thought signature.

    # Schemas. Most servers hold a reply to a schema with a grammar that also rules out calling a tool.
    native_output: Literal["never", "without_tools", "always"] = "never"
    strict_tools: bool = False

    # Caching.
    cache_control: bool = False  # Nothing is cached unless the request has breakpoints.
    automatic_breakpoint: bool = True  # It takes `cache_control` at the top level.
    cache_key: bool = False
    instructions_in_input: bool = False  # The `instructions` field would go after the history, and never be cached.

    # The shape of a Chat Completions request.
    stream_options: bool = True
    alternating_roles: bool = False
    short_call_ids: bool = False
    pdf_as_document_url: bool = False


def _row(vendors: str, models: str, **facts: Any) -> tuple[str, str, dict[str, Any]]:
    return vendors, models, facts


_ANY = ".*"
_GPT = r"gpt-\d|chatgpt|o[134](-|$)"
_CLAUDE_5 = r"claude-([a-z]+-(5|latest)|mythos)"
_GEMINI_3 = r"gemini-([34]|helium|(pro|flash|flash-lite)-latest)"
_FOR_TEXT = r"(?!.*(image|tts|audio|live|transcribe|embedding))"
_NOT_IN_OPENAI_API = frozenset({"top_k"})

# Each row is a pattern for the vendor, a pattern for the start of the model's name (see `plain_name`), and what holds
# where both match. A later row overrides an earlier one, but `refused` adds up. The sources are the vendors' SDKs and
# documentation, the live measurements in pydantic-ai's model profiles, and the tiers in genai-prices.
_KNOWN = (
    # OpenAI's models
    _row(_ANY, _GPT, refused=_NOT_IN_OPENAI_API, cache_key=True),
    _row(_ANY, r"gpt-[34]|chatgpt|gpt-5-chat", refused={"reasoning_effort"}),
    _row(_ANY, r"(chat)?gpt-4o|gpt-4-turbo|gpt-4\.5", window=128_000),
    _row(_ANY, r"gpt-4\.1", window=1_000_000),
    _row(_ANY, r"gpt-4o(?!-2024-05)|gpt-4\.1|gpt-[56]|o[134](-|$)", native_output="always", strict_tools=True),
    _row(
        _ANY,
        r"gpt-[56](?!-chat)|o[134](-|$)",
        reasons_by_default=True,
        hides_thinking=True,
        refused_while_reasoning=SAMPLING | {"stop_sequences"},
        efforts=("low", "medium", "high"),
    ),
    _row(_ANY, r"o[134](-|$)", window=200_000),
    _row(_ANY, r"o1-(mini|preview)", window=128_000, native_output="never", strict_tools=False),
    _row(_ANY, r"gpt-5", window=272_000),
    _row(_ANY, r"gpt-5(-mini|-nano|-\d|$)", efforts=("minimal", "low", "medium", "high")),
    _row(_ANY, r"gpt-5-pro", efforts=("high",)),
    _row(_ANY, r"gpt-5\.[1-5]", efforts=("none", "low", "medium", "high", "xhigh")),
    _row(_ANY, r"gpt-5\.(?!1-codex)[1-4](?!-pro|-chat)", reasons_by_default=False),
    _row(_ANY, r"gpt-5\.\d-pro", efforts=("medium", "high", "xhigh")),
    _row(_ANY, r"gpt-5\.6|gpt-6", efforts=("none", *EFFORTS[2:])),
    _row(_ANY, r"gpt-6(-astra|\.1-sol|\.[2-9])", efforts=EFFORTS[2:]),
    _row(_ANY, r"gpt-5\.[4-6](?!-mini|-nano)|gpt-6|gpt-(astra|luna|sol)-latest", window=922_000, price_step=272_000),
    _row(_ANY, r"gpt-[56].*-chat", window=128_000, efforts=("medium",)),
    _row(_ANY, r"gpt-6\.[2-9]", instructions_in_input=True),
    # Anthropic's models
    _row(
        _ANY,
        r"claude-",
        refused={"seed", "presence_penalty", "frequency_penalty"},
        refused_while_reasoning=SAMPLING,
        top_p_with_temperature=False,
    ),
    _row(_ANY, r"claude-([34]|[a-z]+-4)", window=200_000),
    _row(_ANY, rf"claude-[a-z]+-4-[6-9](?!\d)|{_CLAUDE_5}", window=1_000_000, efforts=EFFORTS[2:]),
    _row(_ANY, r"claude-[a-z]+-4-6", efforts=("low", "medium", "high", "max")),
    _row(_ANY, r"claude-opus-4-5", efforts=("low", "medium", "high")),
    _row("anthropic.*", r"claude-(3|4|haiku-4|sonnet-4(?!-6)|opus-4(?!-[5-9]))", refused={"reasoning_effort"}),
    _row(_ANY, rf"claude-[a-z]+-4-[5-9]|{_CLAUDE_5}", native_output="always"),
    _row("anthropic.*", rf"claude-[a-z]+-4-[5-9]|{_CLAUDE_5}", strict_tools=True),
    _row(_ANY, rf"claude-opus-4-[7-9]|{_CLAUDE_5}", refused=SAMPLING, hides_thinking=True),
    _row(_ANY, _CLAUDE_5, reasons_by_default=True),
    _row(_ANY, r"claude-(sonnet-4(?!-6)|4-sonnet)", price_step=200_000),
    _row(_ANY, r"claude-haiku-(5|latest)", price_step=100_000),
    _row("openrouter", r"claude-", cache_control=True),
    # Google's models
    _row(_ANY, rf"(gemini-2|{_GEMINI_3}){_FOR_TEXT}", window=1_000_000, native_output="without_tools"),
    _row(_ANY, rf"{_GEMINI_3}{_FOR_TEXT}", native_output="always"),
    _row("gemini|vertex", rf"(gemini-2\.5|{_GEMINI_3}){_FOR_TEXT}", thoughts_on_request=True),
    _row(_ANY, rf"gemini-([23][\d.]*-pro|pro-latest){_FOR_TEXT}", price_step=200_000),
    _row("vertex", r"gemini-", signature_required=True),
    # Other models
    _row(_ANY, r"deepseek-(chat|reasoner)$", window=64_000),
    _row(_ANY, r"deepseek-(v4|flash)", window=1_000_000),
    _row(_ANY, r"grok-(4\.|build)|muse-ember", price_step=199_999),  # xAI's higher rate starts at 200,000 itself.
    _row("openrouter", r"grok-4-fast|seed-[12]", price_step=128_000),
    _row("openrouter", r"qwen-plus|qwen3\.\d-(plus|flash)", price_step=256_000),
    # Servers
    _row("openai|azure", _ANY, states_window=False, refused=_NOT_IN_OPENAI_API, cache_key=True),
    _row("openai", _ANY, cap_field="max_completion_tokens"),
    _row("azure|openai-compatible", _GPT, cap_field="max_completion_tokens"),
    _row("bedrock|vertex", _ANY, states_window=False),
    _row("gemini", _ANY, signature_required=True, refused={"top_k", "seed", "presence_penalty", "frequency_penalty"}),
    _row("deepseek", _ANY, reasoning_required=True),
    _row("groq", _ANY, refused=_NOT_IN_OPENAI_API),
    _row("groq", r"gpt-oss", native_output="without_tools"),
    _row(
        "mistral",
        _ANY,
        alternating_roles=True,
        short_call_ids=True,
        stream_options=False,
        pdf_as_document_url=True,
        seed_field="random_seed",
        cache_key=True,
    ),
    _row("mistral|ollama|lmstudio|llamacpp|vllm", _ANY, native_output="without_tools"),
)

# A pattern for a refusal, and what it shows.
_REVEALED: tuple[tuple[str, dict[str, Any]], ...] = (
    (r"unexpected role 'user' after|roles must alternate|successive user", {"alternating_roles": True}),
    (r"tool call id.{0,80}length (of )?9", {"short_call_ids": True}),
    (r"stream_options", {"stream_options": False}),
    (r"reasoning_content.{0,40}(passed back|missing)|missing .reasoning_content", {"reasoning_required": True}),
    (r"missing a .?thought_signature", {"signature_required": True}),
    (r"use .max_completion_tokens. instead", {"cap_field": "max_completion_tokens"}),
    (r"encrypted content is not supported", {"encrypts_reasoning": False}),
    (r"(?<!\.)cache_control\W+(extra inputs|is not|unknown|unsupported)", {"automatic_breakpoint": False}),
    (r"prompt_cache_key", {"cache_key": False}),
    (r"reasoning.summar|thinking\S*\.display|adaptive thinking is not", {"hides_thinking": False}),
    (r"thinking.?config|include.?thoughts|extra_body", {"thoughts_on_request": False}),
    (r"\bstrict\b|invalid schema for function|schema is too complex|grammar", {"strict_tools": False}),
)

# How servers say that they take no such setting, as opposed to no such value.
_UNSUPPORTED = (
    r"unsupported|not (be )?(support|permitted|allowed|enabled)|unknown|unrecognized|deprecated|cannot both|"
    r"may only be set|only \S+ is allowed"
)
_BLAMES_OUTPUT_SCHEMA = r"response.?(format|mime)|(text|output_config)\.format|schema|grammar|structured output"
_WRONG_EFFORT = r"level|value"


def plain_name(model: str) -> str:
    """The name that a model's maker gives it, without what clouds, routers and fine-tuning put before it."""
    name = model.lower().removeprefix("ft:").rpartition("/")[2]
    name = re.sub(r"^([a-z-]+\.)+(?=[a-z])", "", name)  # As in Bedrock's `us.anthropic.claude-opus-5`.
    return name.replace(".", "-") if name.startswith("claude-") else name


def profile_for(vendor: str, model: str) -> Profile:
    """All that is known beforehand of `model` at `vendor`."""
    name = "" if vendor in VENDORS and VENDORS[vendor].local else plain_name(model)
    profile = Profile()
    for vendors, models, facts in _KNOWN:
        if re.fullmatch(vendors, vendor) and re.match(models, name):
            profile = structs.replace(profile, **{**facts, "refused": profile.refused.union(facts.get("refused", ()))})
    return profile


def learn(profile: Profile, refusal: str, settings: Collection[str], output_schema: str | None) -> Profile:
    """`profile` with what `refusal` reveals. The other arguments say what the refused request had."""
    refusal = refusal.lower()
    for pattern, facts in _REVEALED:
        if re.search(pattern, refusal):
            profile = structs.replace(profile, **facts)
    if output_schema and re.search(_BLAMES_OUTPUT_SCHEMA, refusal):
        profile = structs.replace(profile, native_output="never")
    if re.search(_UNSUPPORTED, refusal):
        # The last one named is enough: of two that cannot go together, the other is then accepted.
        named = [name for name in settings if _names_setting(refusal, name)]
        profile = structs.replace(profile, refused=profile.refused.union(named[-1:]))
    return profile


def _names_setting(refusal: str, name: str) -> bool:
    if name == "reasoning_effort":  # A level that the model lacks is the user's to correct.
        return bool(re.search(r"effort|support thinking", refusal)) and not re.search(_WRONG_EFFORT, refusal)
    return bool(re.search(rf"(\b|_){name.removesuffix('_sequences')}(\b|_)", refusal))
