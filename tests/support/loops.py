"""Loops that are not Foldline's, one for each API. Each puts its requests to a strict fake, with no HTTP between."""

import json

from foldline.providers.scripted import as_message
from foldline.runtime import AssistantMessage, Text, ToolResult, to_anthropic, to_chat, to_responses

from .fake_anthropic import FakeAnthropic
from .fake_chat import FakeChat
from .fake_responses import FakeResponses
from .fake_server import Refusal

CAP = 500


class Loop:
    """`refusals` holds each complaint. With `recovers`, the loop reports them to its session."""

    def __init__(self, window=128_000, *, recovers=False):
        self.fake, self.recovers = self.fake_class(window=window), recovers
        self.fake.account = "one"
        self.requests, self.refusals = [], []

    async def ask(self, session, reply="OK"):
        """Send a request, and append the response in which the fake gives `reply`."""
        while True:
            body = self.body(await session.prepare(), session)
            self.requests.append(body)
            try:
                tokens = self.fake.check(body, {"anthropic-version": "2023-06-01"})
            except Refusal as refusal:
                self.refusals.append(str(refusal))
                if not (self.recovers and await session.recover(400, self.fake.error(str(refusal), refusal.code))):
                    raise
            else:
                return await session.append(self.response(body, as_message(reply), tokens))

    async def answer(self, session, call_id, text):
        return await session.append(self.write([ToolResult(call_id, (Text(text),))]))

    @property
    def last(self):
        return json.dumps(self.requests[-1])


class ChatLoop(Loop):
    format, fake_class, write = "chat", FakeChat, staticmethod(to_chat)

    def body(self, messages, session):
        return {"model": "fake", "messages": messages, "tools": session.tools, "max_tokens": CAP}

    def response(self, body, reply, tokens):
        [message] = to_chat([AssistantMessage(reply.parts)])
        usage = {"prompt_tokens": tokens, "completion_tokens": 5}
        return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


class ResponsesLoop(Loop):
    format, fake_class, write = "responses", FakeResponses, staticmethod(to_responses)

    def body(self, messages, session):
        return {"model": "fake", "input": messages, "tools": session.tools, "store": False}

    def response(self, body, reply, tokens):
        return [*self.fake.events(body, reply, tokens, 5)][-1]["response"]


class AnthropicLoop(Loop):
    format, fake_class, write = "anthropic", FakeAnthropic, staticmethod(to_anthropic)

    def body(self, messages, session):
        assert all(message.keys() == {"role", "content"} and message["role"] != "system" for message in messages)
        messages = [{**message, "content": _blocks(message["content"])} for message in messages]
        system = _blocks(session.instructions)
        return {"model": "fake", "system": system, "messages": messages, "tools": session.tools, "max_tokens": CAP}

    def response(self, body, reply, tokens):
        start, *events = self.fake.events(body, reply, tokens, 5)
        message, arguments = start["message"], {}
        for event in events:
            match event:
                case {"content_block": block}:
                    message["content"].append(block)
                case {"delta": {"partial_json": piece}, "index": index}:
                    arguments[index] = arguments.get(index, "") + piece
                case {"delta": {"type": kind} as delta, "index": index}:
                    key = kind.removesuffix("_delta")
                    message["content"][index][key] += delta[key]
        for index, text in arguments.items():
            message["content"][index]["input"] = json.loads(text)
        return message


def _blocks(content):
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


LOOPS = [ChatLoop, ResponsesLoop, AnthropicLoop]
