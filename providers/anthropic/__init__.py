"""Anthropic's Messages API: `provider` writes requests, and `stream` reads replies."""
