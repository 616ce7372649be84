"""OpenAI's Chat Completions API: `provider` writes requests, and `stream` reads replies.

For `stream`, `calls` puts tool calls together, and `think_tags` finds the thinking that is left in a reply's text.
"""
