"""Models: three wire formats over HTTP, and a scripted one for tests. `conformance` checks a provider of your own."""

from .anthropic import Anthropic
from .failures import classify_error
from .names import from_name
from .openai_chat import OpenAIChat
from .openai_responses import OpenAIResponses
from .scripted import ScriptedProvider

__all__ = ["Anthropic", "OpenAIChat", "OpenAIResponses", "ScriptedProvider", "classify_error", "from_name"]
