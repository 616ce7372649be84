"""Recorded replies and refusals of hosted services, played back. What each should give is read independently here."""

import json
import re
from contextlib import suppress

import httpx
import pytest

from foldline.providers import Anthropic, OpenAIChat, OpenAIResponses
from foldline.runtime import ProviderError, Request, Thinking
from support.fake_calls import ask, result, shown, user

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
CLASSES = {"chat": OpenAIChat, "responses": OpenAIResponses, "compact": OpenAIResponses, "messages": Anthropic}
FINISHES = dict.fromkeys(("length", "max_tokens", "max_output_tokens"), "length")
FINISHES |= {"refusal": "refusal", "content_filter": "refusal", "pause_turn": "pause", "compaction": "pause"}


def parsed(arguments):
    with suppress(ValueError):
        return json.loads(arguments or "{}")
    return arguments


def read_chat(events):
    text, thinking, calls, usage, stop = "", "", {}, {}, None
    for event in events:
        usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or usage
        for choice in event.get("choices") or ():
            delta, stop = choice.get("delta") or {}, choice.get("finish_reason") or stop
            thinking += delta.get("reasoning_content") or delta.get("reasoning") or ""
            content = delta.get("content") or delta.get("refusal") or ""
            for piece in [{"text": content}] if isinstance(content, str) else content:
                text += piece.get("text", "")
                thinking += "".join(it.get("text", "") for it in piece.get("thinking", ()))
            for piece in delta.get("tool_calls") or ():
                call = calls.setdefault(piece.get("index"), ["", ""])
                call[0] = call[0] or piece["function"].get("name") or ""
                call[1] += piece["function"].get("arguments") or ""
    if tagged := re.match(r"\s*<think>(.*?)</think>(.*)", text, re.DOTALL):
        text, thinking = tagged[2], thinking + (tagged[1] if tagged[1].strip() else "")
    prompt, details = usage.get("prompt_tokens", 0), usage.get("prompt_tokens_details") or {}
    cached = details.get("cached_tokens") or usage.get("num_cached_tokens") or usage.get("cached_tokens") or 0
    output = max(usage.get("completion_tokens", 0), usage.get("total_tokens", 0) - prompt)
    return text, thinking, calls.values(), (prompt, output, cached), stop


def read_responses(events):
    response = [event["response"] for event in events if "response" in event][-1]
    text, thinking, calls = "", "", []
    for item in response["output"] or [event["item"] for event in events if event["type"].endswith("item.done")]:
        if item["type"] == "message":
            text += "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
        elif item["type"] == "reasoning":
            thinking += "\n\n".join(it["text"] for it in item.get("summary") or item.get("content") or () if it["text"])
        elif item["type"] == "function_call":
            calls.append((item["name"], item["arguments"]))
    usage = response.get("usage") or {}
    cached = (usage.get("input_tokens_details") or {}).get("cached_tokens", 0)
    counts = usage.get("input_tokens", 0), usage.get("output_tokens", 0), cached
    return text, thinking, calls, counts, (response.get("incomplete_details") or {}).get("reason")


def read_messages(events):
    blocks, usage, stop = {}, {}, None
    for event in events:
        message, delta = event.get("message") or {}, event.get("delta") or {}
        blocks.update(enumerate(message.get("content") or ()))
        usage.update((k, v) for k, v in (event.get("usage") or message.get("usage") or {}).items() if v is not None)
        stop = delta.get("stop_reason") or message.get("stop_reason") or stop
        if "content_block" in event:
            blocks[event["index"]] = event["content_block"]
        for key in delta.keys() & {"text", "thinking", "partial_json"}:
            blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + delta[key]
    text, thinking = (
        "".join(it[kind] for it in blocks.values() if it["type"] == kind) for kind in ("text", "thinking")
    )
    used = [block for block in blocks.values() if block["type"] == "tool_use"]
    calls = [(it["name"], it.get("partial_json") or json.dumps(it["input"])) for it in used]
    cached = usage.get("cache_read_input_tokens", 0)
    prompt = usage.get("input_tokens", 0) + cached + usage.get("cache_creation_input_tokens", 0)
    return text, thinking, calls, (prompt, usage.get("output_tokens", 0), cached), stop


def chat_state(message):
    yield from ((key, message[key]) for key in ("reasoning", "reasoning_content") if message.get(key))
    for detail in message.get("reasoning_details") or ():
        yield [detail.get(key) for key in ("type", "signature", "data", "text")]
    for call in message.get("tool_calls") or ():
        yield call["function"]["name"], parsed(call["function"]["arguments"]), call.get("extra_content")
    if isinstance(message.get("content"), list):
        yield from ("thinking" for part in message["content"] if part["type"] == "thinking")


def responses_state(item):
    kind = item.get("type", "message")
    if kind == "function_call":
        yield item["name"], parsed(item["arguments"])
    elif kind == "reasoning" and (item.get("encrypted_content") or item.get("content")):
        yield kind, item.get("id")
    elif kind not in ("message", "reasoning"):
        yield kind
    yield from ((key, item[key]) for key in ("phase", "namespace", "caller") if item.get(key))


def messages_state(message):
    for block in message["content"]:
        if block["type"] != "text":
            keys = ("type", "id", "name", "signature", "thinking", "data", "tool_use_id")
            yield [*map(block.get, keys), block.get("input") or None]
        if (block.get("caller") or {}).get("type", "direct") != "direct":
            yield block["caller"]


READERS = {"chat": read_chat, "responses": read_responses, "messages": read_messages}
STATE = {"chat": chat_state, "responses": responses_state, "messages": messages_state}


def kind_of(status, body):
    """The kind that a refusal calls for, or `None` if any will do."""
    marks = {"tool_use_failed": "capacity", "insufficient_quota": "billing", "of type 'reasoning'": "thinking"}
    by_status = {200: None, 401: "auth", 429: "rate_limit"}.get(status, "bad_request")
    return next((kind for mark, kind in marks.items() if mark in body), by_status)


async def replay(form, vendor, check, status, body, echo, source):
    sent, is_stream = [], check.endswith("stream")

    def answer(request):
        sent.append(json.loads(request.content))
        kind = "text/event-stream" if is_stream else "application/json"
        return httpx.Response(status, headers={"content-type": kind}, content=body.encode())

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    options = {"base_url": "http://replay.test/v1", "context_window": 10**7, "max_retries": 0}
    provider = CLASSES[form]("m", vendor=vendor, http_client=client, **options)
    if check == "compact":
        assert (await provider.compact(Request([user("Hello")]), None))[0].tokens
        return
    events = [json.loads(data) for data in re.findall(r"(?m)^data:\s*(\{.*)", body)] if is_stream else []
    if check == "error" or any(it.get("error") or it.get("type") in ("error", "response.failed") for it in events):
        with pytest.raises(ProviderError) as raised:
            await ask(provider)
        assert kind_of(status, body) in (None, raised.value.kind)
        return

    reply = await ask(provider, deltas=(deltas := []))
    text, thinking, calls, counts, stop = READERS[form](events)
    assert reply.text.strip() == text.strip()
    assert "".join(part.text for part in reply.parts if isinstance(part, Thinking)) == thinking
    assert [(it.name, parsed(it.arguments)) for it in reply.calls] == [(name, parsed(it)) for name, it in calls]
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.cached_tokens) == counts
    assert reply.finish.replace("window", "length") == FINISHES.get(stop, "stop")
    if form == "responses":  # Some recordings have had deltas cut out.
        text = "".join(event["delta"] for event in events if event["type"] == "response.output_text.delta")
    assert shown(deltas).strip() == text.strip()

    if echo:  # The request that really followed, and was accepted.
        await ask(provider, user("Hello"), reply, *([result(call, "OK") for call in reply.calls] or [user("And?")]))
        ours = [fact for item in sent[-1][provider.history_field][1:] for fact in STATE[form](item)]
        assert [fact for item in echo for fact in STATE[form](item) if fact not in ours] == []


@pytest.mark.parametrize("form", CLASSES)
async def test_every_recording_is_read_rightly_and_its_state_goes_back(corpus, form):
    with (corpus / "recordings.jsonl").open(encoding="utf-8") as file:
        recordings = [recording for line in file if (recording := json.loads(line))["form"] == form]
    failures = []
    for recording in recordings:
        try:
            await replay(**recording)
        except (AssertionError, ProviderError, pytest.fail.Exception) as error:
            failures.append(f"{recording['source']}: {error}")
    assert recordings and failures == []
