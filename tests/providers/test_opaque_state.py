"""Signed thinking, encrypted reasoning, native compaction and media, on the two APIs that have them all."""

import json

import pytest
from msgspec import structs

from foldline.runtime import Media, Opaque, ProviderError, Request, Text, Thinking, ThinkingDelta, ToolCall, Usage
from support.fake_anthropic import SUMMARY, FakeAnthropic
from support.fake_calls import CALL, LOOKUP, PDF, PICTURE, ask, assistant, result, user
from support.fake_responses import FakeResponses
from support.fake_server import Response, Stream, require, sse

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
both = pytest.mark.parametrize("server", [FakeResponses, FakeAnthropic])
THOUGHTFUL = [Thinking("First, look."), "Looking.", Thinking(""), CALL]


def stripped(reply):
    return structs.replace(reply, parts=tuple(part for part in reply.parts if isinstance(part, Text | ToolCall)))


async def compact(provider, *messages, focus=None, **fields):
    try:
        return await provider.compact(Request(messages, **fields), focus)
    finally:
        await provider.aclose()


@both
async def test_thinking_is_streamed_then_replayed_whole_or_left_out_whole(server):
    deltas = []
    with server([THOUGHTFUL]) as fake:
        reply = await ask(fake.provider(), tools=[LOOKUP], deltas=deltas)
        for version in (reply, stripped(reply)):
            await ask(fake.provider(), user("Hello"), version, result(CALL, "Found"), tools=[LOOKUP])
    assert "".join(delta.text for delta in deltas if isinstance(delta, ThinkingDelta)) == "First, look."
    assert ["First, look." in json.dumps(request) for request in fake.requests] == [False, True, False]
    assert fake.refusals == []


@both
async def test_a_reply_cut_off_while_thinking_can_be_sent_back(server):
    with server([assistant("So.", Thinking("And then"), finish="length")]) as fake:
        await ask(fake.provider(), user("Hello"), await ask(fake.provider()), user("Go on"))
    assert "And then" not in json.dumps(fake.requests[1])


@both
async def test_thinking_from_another_account_is_reported_as_such(server):
    with server([THOUGHTFUL]) as first, server() as second:
        reply = await ask(first.provider())
        with pytest.raises(ProviderError) as raised:
            await ask(second.provider(), user("Hello"), reply, result(CALL, "Found"))
    assert raised.value.kind == "thinking"


async def test_claudes_thinking_is_refused_once_its_prefix_has_changed():
    with FakeAnthropic([THOUGHTFUL]) as fake:
        reply = await ask(fake.provider())
        with pytest.raises(ProviderError, match="different conversation"):
            await ask(fake.provider(), user("A summary"), reply, result(CALL, "Found"))


async def test_responses_items_keep_their_ids_and_phase():
    with FakeResponses([THOUGHTFUL]) as fake:
        provider = fake.provider(reasoning_effort="high", extra_body={"reasoning": {"summary": "auto"}})
        await ask(provider, user("Hello"), await ask(provider), result(CALL, "Found"))
    sent = fake.requests[1]
    assert [item.get("id") for item in sent["input"]] == [None, "rs_1", "msg_2", "rs_3", "fc_4", None]
    assert (sent["input"][2]["phase"], sent["reasoning"]) == ("commentary", {"effort": "high", "summary": "auto"})


async def test_a_paused_reply_goes_back_with_its_server_tool_blocks():
    blocks = [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {"query": "tides"}},
    ]
    with FakeAnthropic([assistant(*(Opaque("", json.dumps(it)) for it in blocks), finish="pause")]) as fake:
        reply = await ask(fake.provider())
        await ask(fake.provider(), user("Hello"), reply)
    assert (reply.finish, fake.requests[1]["messages"][-1]["content"]) == ("pause", blocks)


@pytest.mark.parametrize("finish", ["stop", "length", "window", "refusal", "invalid"])
async def test_each_of_anthropics_stop_reasons_is_told_apart(finish):
    with FakeAnthropic([assistant("Hi", CALL, finish=finish)]) as fake:
        assert (await ask(fake.provider())).finish == finish


async def test_anthropic_gets_cache_breakpoints_a_default_cap_and_whole_usage():
    with FakeAnthropic(window=200_000) as fake:
        reply = await ask(fake.provider(api_key="k", reasoning_effort="max"), instructions="Be brief.", tools=[LOOKUP])
        await ask(fake.provider(extra_body={"cache_control": {"ttl": "1h"}}), tools=[LOOKUP])
        await ask(fake.provider(extra_body={"cache_control": None}, context_window=2048), instructions="Be brief.")
    default, long_lived, off = fake.requests
    assert default["cache_control"] == default["system"][0]["cache_control"] == {"type": "ephemeral"}
    assert long_lived["cache_control"] == long_lived["tools"][0]["cache_control"] == {"type": "ephemeral", "ttl": "1h"}
    assert "cache_control" not in json.dumps(off)
    assert (default["max_tokens"], off["max_tokens"], default["output_config"]) == (8192, 256, {"effort": "max"})
    assert reply.usage.cached_tokens == reply.usage.input_tokens // 2 > 0
    assert (fake.headers[0]["authorization"], fake.headers[0]["x-api-key"]) == ("Bearer k", "k")


@pytest.mark.parametrize(("cap", "budget"), [(20_000, 10_000), (8000, 4000), (1500, 1024), (1024, None)])
async def test_a_fixed_budget_for_thinking_is_kept_below_the_cap(cap, budget):
    with FakeAnthropic() as fake:
        provider = fake.provider(extra_body={"thinking": {"type": "enabled", "budget_tokens": 10_000}})
        await ask(provider, max_output_tokens=cap)
    assert fake.requests[0].get("thinking", {}).get("budget_tokens") == budget


async def test_a_server_without_automatic_caching_is_not_asked_for_it_twice():
    def script(body):
        require("cache_control" not in body, "cache_control: Extra inputs are not permitted")
        return "OK"

    with FakeAnthropic(script) as fake:
        provider = fake.provider()
        assert [(await ask(provider)).text for _ in range(2)] == ["OK", "OK"]
    assert len(fake.refusals) == 1


@both
async def test_native_state_stands_in_for_the_history_and_can_be_compacted_again(server):
    with server() as fake:
        provider = fake.provider(extra_headers={"anthropic-beta": "mine"}, extra_body={"tool_choice": "required"})
        state, usage = await compact(provider, user("The code is 4711. " * 50), assistant("Noted."), focus="codes")
        again, _ = await compact(provider, user("More"), assistant("Noted."), native=state)
        await ask(provider, native=again)
    assert (state.origin, fake.refusals, len(fake.compactions)) == (provider.name, [], 2)
    assert 0 < state.tokens < 100 < usage.input_tokens
    assert "codes" in json.dumps(fake.compactions[0]) and "4711" not in json.dumps(fake.requests[-1])
    assert '"type": "compaction"' in json.dumps(fake.requests[-1])
    if server is FakeAnthropic:
        assert (state.text, fake.headers[-1]["anthropic-beta"]) == (SUMMARY, "mine,compact-2026-09-04")


async def test_a_compaction_that_gives_no_state_is_an_error():
    class Ignores(FakeAnthropic):
        def post(self, path, headers, body):
            return super().post(path, headers, {key: body[key] for key in body.keys() - {"compaction"}})

    class Empty(FakeResponses):
        def post(self, path, headers, body):
            return Response(200, {"output": []})

    for server in (Ignores, Empty):
        with server() as fake, pytest.raises(ProviderError, match="compaction holds no"):
            await compact(fake.provider(), user("Hello"))


async def test_images_and_pdfs_are_sent_and_other_types_are_named(fake_class):
    drawing = Media("image/svg+xml", b"<svg/>", "plan.svg")
    with fake_class() as fake:
        await ask(fake.provider(), user("See", PICTURE, drawing), assistant(CALL), result(CALL, PDF))
    sent = json.dumps(fake.requests[0])
    assert "iVBORyBwaXhlbHM=" in sent and "JVBERi0xLjc=" in sent
    assert "plan.svg (image/svg+xml) cannot be shown" in sent


def message_stream(*blocks, start=None, end=None, usage=None):
    events = [{"type": "message_start", "message": {"id": "msg_1", "content": [], **(start or {})}}]
    for index, (block, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    events += [{"type": "message_delta", "delta": end or {}, "usage": usage}, {"type": "message_stop"}]
    return Stream(list(map(sse, events)))


CODE = {"type": "server_tool_use", "id": "srv_1", "name": "code_execution", "input": {"code": "lookup()"}}
CALLER = {"type": "code_execution_20250825", "tool_id": "srv_1"}


def called_by_code(id):
    return {"type": "tool_use", "id": id, "name": "lookup", "input": {"query": id}, "caller": CALLER}


async def test_calls_that_claudes_code_makes_go_back_with_their_caller_and_container():
    first = message_stream([CODE], [called_by_code("a")], end={"container": {"id": "box"}})
    second = message_stream(start={"content": [called_by_code("b")], "stop_reason": "tool_use"})
    history, memo = [user("Hello")], {}
    with FakeAnthropic([first, second]) as fake:
        provider = fake.provider()
        for _ in range(2):
            history.append(await ask(provider, *history, memo=memo))
            history.append(result(history[-1].calls[0], "Found"))
        await ask(provider, *history, memo=memo)
        await ask(provider, *(stripped(it) if hasattr(it, "calls") else it for it in history))
    *_, whole, folded = fake.requests
    assert (whole["container"], whole["messages"][3]["content"]) == ("box", [called_by_code("b")])
    assert "container" not in folded and fake.refusals == []


async def test_a_container_that_has_expired_is_reported_as_state_to_drop():
    first = message_stream([{"type": "text", "text": "Done."}], start={"container": {"id": "box"}})
    with FakeAnthropic([first, Response(404, {"error": {"message": "Container not found."}})]) as fake:
        reply = await ask(fake.provider())
        with pytest.raises(ProviderError) as raised:
            await ask(fake.provider(), user("Hello"), reply, user("More"))
    assert raised.value.kind == "thinking"


async def test_a_compaction_within_a_reply_keeps_its_state_and_its_tokens():
    state = {"content": "So far.", "encrypted_content": "sealed"}
    usage = {"input_tokens": 9, "iterations": [{"type": "compaction", "input_tokens": 500, "output_tokens": 40}]}
    stream = message_stream([{"type": "compaction"}, {"type": "compaction_delta", **state}], usage=usage)
    with FakeAnthropic([stream]) as fake:
        reply = await ask(fake.provider())
    assert json.loads(reply.parts[0].data) == {"type": "compaction", **state}
    assert reply.usage == Usage(9, summarizer_input_tokens=500, summarizer_output_tokens=40)


async def test_cache_writes_that_last_an_hour_are_counted_apart():
    usage = {"cache_creation_input_tokens": 30, "cache_creation": {"ephemeral_1h_input_tokens": 20}}
    with FakeAnthropic([message_stream(start={"usage": usage})]) as fake:
        assert (await ask(fake.provider())).usage == Usage(30, cache_write_tokens=30, cache_write_1h_tokens=20)


async def test_phase_and_namespace_go_back_even_without_the_reasoning():
    labelled = [Text("Looking.", '{"phase":"commentary"}'), structs.replace(CALL, labels='{"namespace":"sea"}')]
    with FakeResponses([[Thinking("Hmm."), *labelled]]) as fake:
        reply = await ask(fake.provider())
        await ask(fake.provider(), user("Hello"), stripped(reply), result(CALL, "Found"))
        for bare in (assistant("Looking.", labelled[1]), assistant(labelled[0], CALL)):
            with pytest.raises(ProviderError, match="sent back without its"):
                await ask(fake.provider(), user("Hello"), bare, result(CALL, "Found"))


async def test_a_call_that_a_program_made_and_its_result_both_name_that_program():
    caller = {"type": "program", "caller_id": "prog_1"}
    call = {"type": "function_call", "call_id": CALL.id, "name": "lookup", "arguments": "{}", "caller": caller}
    output = [{"type": "program", "call_id": "prog_1"}, call]
    with FakeResponses([Stream([sse({"type": "response.completed", "response": {"output": output}})])]) as fake:
        await ask(fake.provider(), user("Hello"), await ask(fake.provider()), result(CALL, "Found"))
    assert [item.get("caller") for item in fake.requests[1]["input"]] == [None, None, caller, caller]
