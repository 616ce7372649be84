"""The services that are known by name: where each is, and where its key comes from. `profiles` says how they differ."""

from __future__ import annotations

import os
import re
from typing import Literal, NamedTuple
from urllib.parse import SplitResult, urlsplit


class Vendor(NamedTuple):
    base_url: str = ""  # A cloud has none, since its address holds the customer's region or resource.
    key_variables: tuple[str, ...] = ()  # The first that is set wins.
    api: Literal["chat", "responses", "messages"] = "chat"  # What `from_name` speaks to it.
    url_variable: str = ""  # Its official SDK lets this replace `base_url`.
    hosts: str = ""  # A pattern for a cloud's host names.
    local: bool = False  # It runs on the user's machine, so a model's name says nothing of what is served.


VENDORS = {
    "openai": Vendor("https://api.openai.com/v1", ("OPENAI_API_KEY",), "responses", "OPENAI_BASE_URL"),
    "anthropic": Vendor(
        "https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "messages", "ANTHROPIC_BASE_URL"
    ),
    "gemini": Vendor("https://generativelanguage.googleapis.com/v1beta/openai", ("GEMINI_API_KEY",)),
    "deepseek": Vendor("https://api.deepseek.com/v1", ("DEEPSEEK_API_KEY",)),
    "mistral": Vendor("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",)),
    "groq": Vendor("https://api.groq.com/openai/v1", ("GROQ_API_KEY",)),
    "openrouter": Vendor("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",)),
    "azure": Vendor(
        key_variables=("AZURE_OPENAI_API_KEY",),
        api="responses",
        hosts=r"[\w-]+\.(openai|services\.ai|cognitiveservices)\.azure\.com",
    ),
    "bedrock": Vendor(
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        hosts=r"bedrock-(mantle|runtime)\.[a-z]{2}(-[a-z]+)+-\d\.(api\.aws|amazonaws\.com)",
    ),
    "vertex": Vendor(hosts=r"([\w-]+-)?aiplatform\.googleapis\.com"),
    "ollama": Vendor("http://127.0.0.1:11434/v1", local=True),
    "lmstudio": Vendor("http://127.0.0.1:1234/v1", local=True),
    "llamacpp": Vendor("http://127.0.0.1:8080/v1", local=True),
    "vllm": Vendor("http://127.0.0.1:8000/v1", local=True),
}

_COMMON_PORTS = ("llamacpp", "vllm")  # A server on port 8000 or 8080 could be anyone's.
_ORIGINS = {urlsplit(it.base_url)[:2]: name for name, it in VENDORS.items() if name not in _COMMON_PORTS}


class Address(NamedTuple):
    url: SplitResult
    owner: str | None  # The vendor whose own server this is.
    key_variables: tuple[str, ...]  # Those whose keys may be sent there.


def find_address(base_url: str | None, vendor: str) -> Address:
    """Where to send requests: to `base_url`, else where the environment says, else to `vendor`'s own server.

    A key in the environment goes only to its vendor, or to the gateway that the environment names in its place.
    Raises `ValueError` if there is no valid URL.
    """
    known = VENDORS.get(vendor, Vendor())
    gateway = os.environ.get(known.url_variable, "").strip()
    by_environment = bool(gateway) and (not base_url or base_url.rstrip("/") == gateway.rstrip("/"))
    url = _parsed(base_url or gateway or known.base_url, known.url_variable if by_environment else "base_url")
    owner = _owner_of(url)
    owners_variables = VENDORS[owner].key_variables if owner else ()
    return Address(url, owner, owners_variables + (known.key_variables if by_environment else ()))


def _owner_of(url: SplitResult) -> str | None:
    """The scheme and port count, so that a key never travels in the clear."""
    host = re.sub(r"^localhost:", "127.0.0.1:", url.netloc.lower())
    clouds = (name for name, vendor in VENDORS.items() if url.scheme == "https" and re.fullmatch(vendor.hosts, host))
    return _ORIGINS.get((url.scheme, host)) or next(clouds, None)


def _parsed(base_url: str, source: str) -> SplitResult:
    try:
        url = urlsplit(base_url)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0 and base_url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"{source} must be an http:// or https:// URL, such as http://127.0.0.1:8080/v1.")
    return url
