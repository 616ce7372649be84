"""OpenAI's Chat Completions API: `provider` writes requests, and `stream` reads replies."""
