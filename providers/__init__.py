"""Models: three wire formats over HTTP, any model of pydantic-ai's, and a scripted one for tests.

`Fallback` chains several. `HTTPProvider` and `StreamReader` are for a wire format of your own, which
`foldline.providers.conformance` can check.
"""

from .anthropic.provider import Anthropic
from .base import HTTPProvider
from .errors.response import classify_error
from .fallback import Fallback
from .http.reader import ErrorEvent, StreamReader
from .openai_chat.provider import OpenAIChat
from .openai_responses.provider import OpenAIResponses
from .pydantic_ai.provider import PydanticAI
from .registry import from_name
from .scripted import ScriptedProvider

__all__ = [
    "Anthropic",
    "ErrorEvent",
    "Fallback",
    "HTTPProvider",
    "OpenAIChat",
    "OpenAIResponses",
    "PydanticAI",
    "ScriptedProvider",
    "StreamReader",
    "classify_error",
    "from_name",
]
