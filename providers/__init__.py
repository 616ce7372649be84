"""Models: three wire formats over HTTP, and a scripted one for tests. `conformance` checks a provider of your own."""

from .anthropic.provider import Anthropic
from .base import HTTPProvider
from .errors.classify import classify_error
from .openai_chat.provider import OpenAIChat
from .openai_responses.provider import OpenAIResponses
from .registry import from_name
from .scripted import ScriptedProvider

__all__ = [
    "Anthropic",
    "HTTPProvider",
    "OpenAIChat",
    "OpenAIResponses",
    "ScriptedProvider",
    "classify_error",
    "from_name",
]
