"""The servers that are known by name, and the windows of well-known models."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import urlsplit


class Vendor(NamedTuple):
    base_url: str
    key_variable: str = ""


VENDORS = {
    "openai": Vendor("https://api.openai.com/v1", "OPENAI_API_KEY"),
    "anthropic": Vendor("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY"),
    "gemini": Vendor("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "deepseek": Vendor("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "mistral": Vendor("https://api.mistral.ai/v1", "MISTRAL_API_KEY"),
    "groq": Vendor("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "openrouter": Vendor("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": Vendor("http://127.0.0.1:11434/v1"),
    "lmstudio": Vendor("http://127.0.0.1:1234/v1"),
    "llamacpp": Vendor("http://127.0.0.1:8080/v1"),
    "vllm": Vendor("http://127.0.0.1:8000/v1"),
}

# Ports 8000 and 8080 could be anyone's.
_ORIGINS = {urlsplit(it.base_url)[:2]: name for name, it in VENDORS.items() if name not in ("llamacpp", "vllm")}

# The first match wins. Where a model limits its input to less than its window, the figure is that limit.
_WINDOWS = (
    (r"gpt-[5-9].*-chat|gpt-4o|gpt-4-turbo", 128_000),
    (r"gpt-4\.1", 1_000_000),
    (r"gpt-5\.\d-(mini|nano)", 272_000),
    (r"gpt-5\.[4-6]|gpt-6", 922_000),
    (r"gpt-5", 272_000),
    (r"o1-(mini|preview)", 128_000),
    (r"o[134](-|$)", 200_000),
    (r"claude-(3|[a-z]+-4(-[015]|-\d{8}|$))", 200_000),
    (r"claude-[a-z]+-[45]", 1_000_000),
    (r"gemini-[2-4](?!.*(image|tts|audio|live))", 1_000_000),
    (r"deepseek-(chat|reasoner)$", 64_000),
    (r"deepseek-(v4|flash)", 1_000_000),
)


def vendor_at(base_url: str) -> str | None:
    """The vendor whose own server this is. The scheme and port count, so a key never travels in the clear."""
    return _ORIGINS.get(urlsplit(base_url.lower().replace("//localhost:", "//127.0.0.1:"))[:2])


def known_window(model: str) -> int | None:
    name = model.removeprefix("ft:").rpartition("/")[2]
    return next((window for pattern, window in _WINDOWS if re.match(pattern, name)), None)
