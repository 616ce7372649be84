"""A Chat Completions server that refuses what OpenAI refuses. See fake_server.py for how to use it."""

import json
import re

from foldline.providers import OpenAIChat
from foldline.runtime import Text, Thinking

from .fake_rules import check_chat_vendor, check_openai_settings, check_schema
from .fake_server import FakeServer, pieces, require, weigh

_FINISHES = {"length": "length", "window": "length", "refusal": "content_filter"}


class FakeChat(FakeServer):
    path = "/v1/chat/completions"
    provider_class = OpenAIChat

    def check(self, body, headers):
        """Raise a `Refusal`, or return the size of the prompt."""
        messages = body["messages"]
        require(None not in body.values(), "A top-level field is null.")
        require(messages, "Invalid 'messages': empty array.")
        require(body.get("tools") != [], "Invalid 'tools': empty array.")
        for tool in body.get("tools", ()):
            require(re.fullmatch(r"[\w-]{1,64}", tool["function"]["name"], re.ASCII), "Invalid function name.")
            if "parameters" in tool["function"]:
                check_schema(tool["function"]["parameters"], tool["function"].get("strict"))
        if described := body.get("response_format", {}).get("json_schema"):
            check_schema(described["schema"], described.get("strict"))
        check_openai_settings(body, body.get("reasoning_effort"))
        check_chat_vendor(body, self.vendor)
        unanswered, seen = set(), set()
        for message in [*messages, {"role": "user", "content": "The end."}]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in unanswered, "A 'tool' message must answer a preceding tool call.")
                require(isinstance(message["content"], str), "A 'tool' message holds only text.")
                unanswered.remove(message["tool_call_id"])
                continue
            require(not unanswered, f"These tool calls have no response message: {sorted(unanswered)}")
            require(message["role"] in ("system", "user", "assistant"), f"Invalid role {message['role']!r}.")
            require(message.get("tool_calls") != [], "Invalid 'tool_calls': empty array.")
            require(message.get("content") or message.get("tool_calls"), "A message has neither content nor calls.")
            for call in message.get("tool_calls", ()):
                require(0 < len(call["id"]) <= 40 and call["id"] not in seen, f"Invalid call id {call['id']!r}.")
                require(re.fullmatch(r"[\w-]{1,64}", call["function"]["name"], re.ASCII), "Invalid function name.")
                require(_is_object(call["function"]["arguments"]), "Failed to parse tool call arguments as JSON.")
                unanswered.add(call["id"])
                seen.add(call["id"])
        prompt, cap = 3 * len(messages) + weigh(messages) + weigh(body.get("tools")), self.cap(body)
        asked = f"you requested {prompt + cap} tokens ({prompt} in the messages, {cap} in the completion)"
        require(
            prompt + cap <= self.window,
            f"This model's maximum context length is {self.window} tokens. However, "
            f"{asked if cap else f'your messages resulted in {prompt} tokens'}.",
            "context_length_exceeded",
        )
        return prompt

    def events(self, body, message, prompt, output):
        envelope = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": self.model}

        def chunk(delta, finish=None):
            return {**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

        yield chunk({"role": "assistant", "content": ""})
        for part in message.parts:
            if isinstance(part, Text | Thinking):
                key = "content" if isinstance(part, Text) else "reasoning_content"
                yield from (chunk({key: piece}) for piece in pieces(part.text))
        for index, call in enumerate(message.calls):
            function = {"name": call.name, "arguments": ""}
            yield chunk({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]})
            for piece in pieces(call.arguments):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, _FINISHES.get(message.finish, "tool_calls" if message.calls else "stop"))
        if body.get("stream_options", {}).get("include_usage"):
            usage = {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}
            yield {**envelope, "choices": [], "usage": usage}
        yield "[DONE]"


def _is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False
