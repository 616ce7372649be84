"""Models: wire formats over HTTP, and a scripted one for tests."""

from .failures import classify_error
from .openai_chat import OpenAIChat
from .scripted import ScriptedProvider

__all__ = ["OpenAIChat", "ScriptedProvider", "classify_error"]
