"""OpenAI's Responses API: `provider` writes requests, and `stream` reads replies."""
