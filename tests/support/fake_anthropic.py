"""A Messages server that keeps Anthropic's rules, with thinking bound to its prefix and compaction on demand."""

import hashlib
import itertools
import json
import re

from foldline.providers import Anthropic
from foldline.runtime import Text, Thinking, ToolCall

from .fake_rules import check_claude_settings, check_schema
from .fake_server import FakeServer, Stream, pieces, require, sse, weigh

_FIELDS = {"model", "max_tokens", "messages", "system", "tools", "stream", "cache_control", "output_config"}
_FIELDS |= {"thinking", "metadata", "stop_sequences", "tool_choice", "compaction", "container"}
_FIELDS |= {"temperature", "top_p", "top_k"}
_STOPS = {"length": "max_tokens", "window": "model_context_window_exceeded", "pause": "pause_turn"}
_STOPS |= {"refusal": "refusal", "invalid": "schema_enforcement_failed"}
SUMMARY = "The user and the assistant have been working together."


class FakeAnthropic(FakeServer):
    """`compactions` holds the body of each request for one."""

    path = "/v1/messages"
    provider_class = Anthropic

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.compactions = []
        self.pages = {
            f"/v1/models/{self.model}": {"id": self.model, "max_input_tokens": self.window, "max_tokens": 8192}
        }

    def error(self, message, code=None):
        return {"type": "error", "error": {"type": code or "invalid_request_error", "message": message}}

    def post(self, path, headers, body):
        if "compaction" not in body:
            return super().post(path, headers, body)
        require(not body.keys() & {"stop_sequences", "tool_choice"}, "compaction: cannot shape a reply.")
        prompt = self.check(body, headers)
        self.compactions.append(body)
        block = {"type": "compaction", "content": SUMMARY, "signature": _digest(self.account, SUMMARY)}
        spent = {"type": "compaction", "input_tokens": prompt, "output_tokens": 12}
        spent.update(cache_read_input_tokens=0, cache_creation_input_tokens=0)
        events = self._message([(block, [])], "compaction", 0, {"output_tokens": 0, "iterations": [spent]})
        return Stream([b"".join(map(sse, events))])

    def check(self, body, headers):
        require(headers.get("anthropic-version"), "anthropic-version: header is required")
        require(body.keys() <= _FIELDS, f"{body.keys() - _FIELDS}: Extra inputs are not permitted")
        require(body.get("max_tokens"), "max_tokens: Field required")
        check_claude_settings(body, headers["anthropic-version"])
        for tool in body.get("tools", ()):
            if "input_schema" in tool:
                check_schema(tool["input_schema"], tool.get("strict"))
        if form := body.get("output_config", {}).get("format"):
            check_schema(form["schema"], strict=True)
        if budget := body.get("thinking", {}).get("budget_tokens"):
            require(1024 <= budget < body["max_tokens"], "`max_tokens` must be greater than `thinking.budget_tokens`.")
        turns = _turns(body["messages"])
        blocks = [block for _, content in turns for block in content]
        marked = [
            it for it in [body, *body.get("tools", ()), *body.get("system", ()), *blocks] if "cache_control" in it
        ]
        require(len(marked) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        self._check_compaction(body, headers, blocks)
        _check_callers(body, blocks)
        require(turns[0][0] == "user" or blocks[0]["type"] == "compaction", "The first message must be the user's.")
        resumes = "compaction" in body or blocks[-1]["type"] == "server_tool_use"
        require(turns[-1][0] == "user" or resumes, "This model does not support assistant message prefill.")
        require(all(message["content"] for message in body["messages"]), "All messages must have content.")
        _check_pairs(turns)
        self._check_blocks(body, turns)
        prompt = 3 * len(turns) + weigh([blocks, body.get("tools"), body.get("system")])
        require(prompt <= self.window, f"prompt is too long: {prompt} tokens > {self.window} maximum")
        require(
            prompt + body["max_tokens"] <= self.window,
            f"input length and `max_tokens` exceed context limit: {prompt} + {body['max_tokens']} > {self.window}",
        )
        return prompt

    def _check_compaction(self, body, headers, blocks):
        found = [at for at, block in enumerate(blocks) if block["type"] == "compaction"]
        if found or "compaction" in body:
            require("compact-2026-09-04" in headers.get("anthropic-beta", "").split(","), "compaction: needs its beta.")
        if found:
            require(found == [0], "There may be one compaction block, and it comes first.")
            genuine = blocks[0]["signature"] == _digest(self.account, blocks[0]["content"])
            require(genuine, "The compaction block was altered.", "compaction_signature_invalid")

    def _check_blocks(self, body, turns):
        prefix = self._prefix(body)
        for at, (role, content) in enumerate(turns):
            require(content[-1]["type"] != "thinking", "The final block in an assistant message cannot be `thinking`.")
            for block in content:
                inner = block.get("content") if block["type"] == "tool_result" else None
                for text in [block, *(inner if isinstance(inner, list) else ())]:
                    require(text["type"] != "text" or text["text"].strip(), "text content blocks must be non-empty")
                if block["type"] == "thinking":
                    require(
                        block["signature"] == _digest(prefix, block["thinking"]),
                        f"messages.{at}.content.0: Invalid `signature` in `thinking` block. "
                        "The block is bound to a different conversation.",
                    )
                prefix = _extended(prefix, role, block)

    def _prefix(self, body):
        return _digest(self.account, [_unmarked(it) for it in [*body.get("tools", ()), *body.get("system", ())]])

    def events(self, body, message, prompt, output):
        prefix = self._prefix(body)
        for role, content in _turns(body["messages"]):
            for block in content:
                prefix = _extended(prefix, role, block)
        streamed = []
        for part in message.parts:
            match part:
                case Text(text=text):
                    whole, start = {"type": "text", "text": text}, {"text": ""}
                    deltas = [{"type": "text_delta", "text": piece} for piece in pieces(text)]
                case Thinking(text=text):
                    whole, start = {"type": "thinking"}, {"thinking": "", "signature": ""}
                    deltas = [{"type": "thinking_delta", "thinking": piece} for piece in pieces(text)]
                    if message.finish != "length" or part is not message.parts[-1]:
                        deltas.append({"type": "signature_delta", "signature": _digest(prefix, text)})
                case ToolCall(arguments=text):
                    whole, start = {"type": "tool_use", "id": part.id, "name": part.name}, {"input": {}}
                    deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(text)]
                case _:
                    whole, start, deltas = json.loads(part.data), {}, []
            streamed.append(({**whole, **start}, deltas))
            prefix = _extended(prefix, "assistant", whole)
        stop = _STOPS.get(message.finish, "tool_use" if message.calls else "end_turn")
        return self._message(streamed, stop, prompt, {"output_tokens": output})

    def _message(self, blocks, stop, prompt, usage):
        cached = prompt // 2
        start = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached, "output_tokens": 0}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model, "content": []}
        yield {"type": "message_start", "message": {**message, "usage": start}}
        yield {"type": "ping"}
        for index, (block, deltas) in enumerate(blocks):
            yield {"type": "content_block_start", "index": index, "content_block": block}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"input_tokens": None, **usage}}
        yield {"type": "message_stop"}


def _turns(messages):
    """Neighbouring messages of one role count as one."""
    runs = itertools.groupby(messages, lambda message: message["role"])
    return [(role, [block for message in run for block in message["content"]]) for role, run in runs]


def _check_pairs(turns):
    asked, seen = [], set()
    for _, content in [*turns, ("user", [])]:
        answers = [block.get("tool_use_id") for block in content]
        require(
            set(answers[: len(asked)]) == set(asked), f"tool_use ids were found without tool_result blocks: {asked}"
        )
        require(not any(answers[len(asked) :]), "unexpected `tool_use_id` found in `tool_result` blocks")
        calls = [block for block in content if block["type"] == "tool_use"]
        asked = [call["id"] for call in calls]
        for call in calls:
            require(re.fullmatch(r"[\w-]+", call["id"], re.ASCII) and call["id"] not in seen, "Invalid tool_use id.")
            require(isinstance(call["input"], dict), "tool_use.input: Input should be a valid dictionary")
            seen.add(call["id"])


def _check_callers(body, blocks):
    """A call that the model's own code made names that code, which goes on in its container."""
    running = {block["id"] for block in blocks if block.get("name") == "code_execution"}
    running -= {block["tool_use_id"] for block in blocks if block["type"] == "code_execution_tool_result"}
    callers = {block["caller"].get("tool_id") for block in blocks if "caller" in block} - {None}
    require(callers <= {block.get("id") for block in blocks}, "A caller names no server_tool_use block.")
    require(running <= callers, "code_execution tool use was found without a corresponding result block.")
    require(not running or "container" in body, "An id is required when there are pending tool uses from code.")


def _unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


def _extended(prefix, role, block):
    """Earlier thinking may be removed, so it is no part of the prefix. A call's id stands for the whole call."""
    if block["type"] in ("thinking", "redacted_thinking"):
        return prefix
    return _digest(prefix, role, block["id"] if block["type"] == "tool_use" else _unmarked(block))


def _digest(*values):
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
