import itertools
import json

import pytest

from foldline.providers import from_name
from foldline.runtime import ProviderError, Request, Thinking, ToolCall, Usage
from support.fake_calls import CALL, LOOKUP, PDF, PICTURE, ask, assistant, result, shown, user
from support.fake_chat import FakeChat
from support.fake_server import Response, Stream, require, sse

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
OTHER = ToolCall("call_2", "lookup")


def stream(*deltas, finish="stop", **last):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    return Stream([*map(sse, [*chunks, {"choices": [{"finish_reason": finish}], **last}, "[DONE]"])])


async def round_trip(first):
    """The reply read from the stream `first`, and the message that it is sent back as."""
    with FakeChat([first]) as fake:
        reply = await ask(fake.provider())
        await ask(fake.provider(), user("Hello"), reply, *(result(call, "Found") for call in reply.calls), user("And?"))
    return reply, fake.requests[1]["messages"][1]


async def test_only_what_was_set_is_sent():
    with FakeChat() as fake:
        await ask(fake.provider())
        await ask(fake.provider(max_output_tokens=50, reasoning_effort="low"))
        await ask(fake.provider(max_output_tokens=50, vendor="openai"), max_output_tokens=20)
    bare, capped, openai = fake.requests
    assert bare.keys() == {"model", "messages", "stream", "stream_options"}
    assert (capped["max_tokens"], capped["reasoning_effort"], openai["max_completion_tokens"]) == (50, "low", 20)
    assert "authorization" not in fake.headers[0]


async def test_media_in_results_follows_the_whole_batch():
    with FakeChat() as fake:
        await ask(fake.provider(), user("Go"), assistant(CALL, OTHER), result(CALL, PICTURE), result(OTHER, "Doc", PDF))
    *_, first, second, attached = fake.requests[0]["messages"]
    assert (first["role"], second["content"]) == ("tool", "Doc")
    assert [part["type"] for part in attached["content"]] == ["text", "image_url", "text", "file"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_goes_back_in_the_field_that_it_came_in(field):
    reply, sent = await round_trip(stream({field: "Let me "}, {field: "see."}, {"content": "Yes."}))
    assert reply.parts[0].text == "Let me see."
    assert sent == {"role": "assistant", "content": "Yes.", field: "Let me see."}


async def test_openrouters_reasoning_details_go_back_whole():
    piece, sealed = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "data": "xyz"}
    deltas = [{"reasoning": text, "reasoning_details": [{**piece, "text": text}]} for text in ("a", "b")]
    _, sent = await round_trip(
        stream(*deltas, {"reasoning_details": [{**piece, "signature": "sig"}, sealed]}, {"content": "Yes."})
    )
    assert sent["reasoning_details"] == [{**piece, "text": "ab", "signature": "sig"}, sealed]
    assert "reasoning" not in sent


@pytest.mark.parametrize("index", [{}, {"index": 0}])
async def test_geminis_parallel_calls_stay_apart_and_keep_their_signature(index):
    signature = {"google": {"thought_signature": "c2ln"}}
    calls = [{**index, "id": id, "function": {"name": "lookup", "arguments": f'{{"query":"{id}"}}'}} for id in "ab"]
    reply, sent = await round_trip(
        stream({"tool_calls": [{**calls[0], "extra_content": signature}]}, {"tool_calls": [calls[1]]})
    )
    assert [call.arguments for call in reply.calls] == ['{"query":"a"}', '{"query":"b"}']
    assert [call.get("extra_content") for call in sent["tool_calls"]] == [signature, None]


async def test_interleaved_calls_with_repeated_or_missing_fields_are_joined():
    deltas = [
        {"index": 0, "id": "a", "function": {"name": "lookup", "arguments": '{"query"'}},
        {"index": 1, "id": None, "function": {"name": "list", "arguments": None}},
        {"index": 0, "id": "a", "function": {"name": "lookup", "arguments": ':"x"}'}},
        {"index": 2, "id": "c", "function": {"name": "lookup", "arguments": {"query": "y"}}},
    ]
    reply, _ = await round_trip(stream(*({"tool_calls": [delta], "content": None} for delta in deltas)))
    expected = [("lookup", '{"query":"x"}'), ("list", "{}"), ("lookup", '{"query":"y"}')]
    assert [(call.name, call.arguments) for call in reply.calls] == expected
    assert len({call.id for call in reply.calls} - {""}) == 3


async def test_mistrals_thinking_is_read_from_its_list_and_goes_back_in_one():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hmm"}]}
    reply, sent = await round_trip(stream({"content": [thinking, {"type": "text", "text": "Yes."}]}))
    assert [part.text for part in reply.parts] == ["Hmm", "Yes."]
    assert sent == {"role": "assistant", "content": [thinking, {"type": "text", "text": "Yes."}]}


async def test_a_stream_as_odd_servers_write_it_reads_like_a_clean_one():
    raw = (
        b'\xef\xbb\xbfdata:{"choices":[{"delta":{"content":"a\\ud83d"}}],"error":null}\r\n\r\n: keep-alive\r\n\r\n'
        b'data: {"choices":[{"delta":{"content":"\\ude42\xe2\x80\xa8b"},"finish_reason":"eos"}],"new":[1]}\r\n\r\n'
    )
    deltas = []
    with FakeChat([Stream([raw[at : at + 1] for at in range(len(raw))])]) as fake:
        reply = await ask(fake.provider(), deltas=deltas)
    assert (reply.text, reply.finish) == ("a🙂\u2028b", "stop")
    assert shown(deltas).encode().endswith("\u2028b".encode())


@pytest.mark.parametrize(
    "cached",
    [
        {"prompt_tokens_details": {"cached_tokens": 6}},
        {"prompt_cache_hit_tokens": 6},
        {"cached_tokens": 6.0},
        {"num_cached_tokens": 6, "prompt_tokens_details": {}},
    ],
)
async def test_each_way_of_reporting_usage_is_read(cached):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "completion_tokens_details": {"reasoning_tokens": 2}}
    reply, _ = await round_trip(stream({"content": "Hi"}, usage=usage | cached))
    assert reply.usage == Usage(10, 5, cached_tokens=6, reasoning_tokens=2)


async def test_reasoning_that_only_the_total_counts_is_output_and_no_sign_of_a_full_window():
    usage = {"prompt_tokens": 50, "completion_tokens": 10, "total_tokens": 150}
    chunk = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "length"}], "usage": usage}
    with FakeChat([Stream([sse(chunk), sse("[DONE]")])]) as fake:
        reply = await ask(fake.provider(), max_output_tokens=100)
    assert (reply.usage.output_tokens, reply.finish) == (100, "length")


async def test_a_refusal_is_text_with_its_own_finish():
    reply, _ = await round_trip(stream({"refusal": "I can't."}))
    assert (reply.text, reply.finish) == ("I can't.", "refusal")


async def test_a_length_stop_short_of_the_cap_is_a_full_window():
    with FakeChat([assistant("Cut", finish="window")]) as fake:
        assert (await ask(fake.provider(), max_output_tokens=500)).finish == "window"


class Mistral(FakeChat):
    def check(self, body, headers):
        roles = [message["role"] for message in body["messages"]]
        require(("tool", "user") not in itertools.pairwise(roles), "Unexpected role 'user' after role 'tool'")
        for call in body["messages"][1].get("tool_calls", ()):
            valid = len(call["id"]) == 9 and call["id"].isalnum()
            require(valid, f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9.")
        return super().check(body, headers)


class DeepSeek(FakeChat):
    def check(self, body, headers):
        replayed = all("reasoning_content" in message for message in body["messages"] if "tool_calls" in message)
        require(replayed, "The `reasoning_content` in the thinking mode must be passed back to the API.")
        return super().check(body, headers)


class Gemini(FakeChat):
    def check(self, body, headers):
        signed = all("extra_content" in m["tool_calls"][0] for m in body["messages"] if "tool_calls" in m)
        require(signed, "Function call is missing a thought_signature in functionCall parts.")
        return super().check(body, headers)


STEERED = (user("Go"), assistant(CALL), result(CALL, "Found", PICTURE), user("Stop"), user("Please"))


@pytest.mark.parametrize("server", [Mistral, DeepSeek, Gemini])
async def test_a_vendors_own_rules_are_kept_from_the_first_request(server):
    with server() as fake:
        await ask(from_name(f"{server.__name__.lower()}:any", base_url=fake.url), *STEERED)
    assert (len(fake.requests), fake.refusals) == (1, [])


@pytest.mark.parametrize("server", [Mistral, DeepSeek, Gemini])
async def test_an_unknown_servers_rules_are_learned_once_for_all_sessions(server):
    with server() as fake:
        provider, earlier = fake.provider(), Request([*STEERED[:1], assistant("Yes?"), user("Go")])
        await provider.generate(earlier, print)
        await ask(provider, *STEERED)
        learned = len(fake.refusals)
        await ask(provider, *earlier.messages, *STEERED[1:], memo=earlier.memo)
    assert len(fake.refusals) == learned > 0


async def test_a_refusal_that_the_rule_does_not_cure_is_raised():
    with FakeChat(lambda body: require(False, "Conversation roles must alternate")) as fake:
        with pytest.raises(ProviderError, match="must alternate"):
            await ask(fake.provider())
        assert len(fake.requests) == 2


async def test_a_reply_of_thinking_alone_is_still_a_valid_message():
    with FakeChat() as fake:
        assert (await ask(fake.provider(), user("Go"), assistant(Thinking("Hmm")), user("Well?"))).text == "OK"


def piece(arguments=None, name=None, id=None, index=0):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


A, B = '{"q":{"n":1}}', '{"q":2}'
WAYS = {
    "so far, each time": ([piece(A[:3], "f", "a"), piece(A[:8]), piece(A)], [A]),
    "again at the end": ([piece(A[:5], "f", "a"), piece(A[5:]), piece(A, "f", "a")], [A]),
    "begun, and then whole": ([piece(A[:3], "f", "a"), piece(A[3:7]), piece(A)], [A]),
    "after a placeholder": ([piece("{}", "f", "a"), piece(A[:5]), piece(A[5:])], [A]),
    "before a placeholder": ([piece(A, "f", "a"), piece("{}")], [A]),
    "as growing objects": ([piece({}, "f", "a"), piece({"q": 2}), piece({"q": 2, "r": 3})], ['{"q":2,"r":3}']),
    "encoded twice": ([piece(json.dumps(A), "f", "a")], [A]),
    "with a new id each time": ([piece(A[:5], "f", "a"), piece(A[5:10], "f", "b"), piece(A[10:], "f", "c")], [A]),
    "with the name each time and no index": ([piece(A[:5], "f", index=None), piece(A[5:], "f", index=None)], [A]),
    "with a new index each time": ([piece(A[:5], "f", "a"), piece(A[5:], None, "a", 1)], [A]),
    "by id alone": ([piece("", "f", "a", None), piece(B, "f", "b", None), piece(A, None, "a", None)], [A, B]),
    "two at one index with no ids": ([piece(A, "f"), piece(B, "f")], [A, B]),
    "two with no arguments": ([piece("", "f", "a"), piece("", "f", "b")], ["{}", "{}"]),
    "after an empty piece": ([piece(index=3), piece(A, "f", "a")], [A]),
    "cut off": ([piece(A[:5], "f", "a"), piece(A[5:-1])], [A[:-1]]),
    "two objects, by the model's mistake": ([piece(A, "f", "a"), piece(B)], [A + B]),
}


@pytest.mark.parametrize("way", WAYS)
async def test_arguments_are_read_however_they_are_streamed(way):
    pieces, expected = WAYS[way]
    with FakeChat([stream(*({"tool_calls": [it]} for it in pieces))]) as fake:
        reply = await ask(fake.provider())
    assert [(call.name, call.arguments) for call in reply.calls] == [("f", it) for it in expected]


@pytest.mark.parametrize("size", [1, 4, 100])
@pytest.mark.parametrize(
    ("content", "thinking", "text"),
    [
        ("\n<think>Is 1 < 2?</think>\n\nYes.", ["Is 1 < 2?"], "Yes."),
        ("<thought>Hmm.</thought>Yes.", ["Hmm."], "Yes."),
        ("<think>\n\n</think>\n\nYes.", [], "Yes."),
        ("Hmm.\n</think>\n\nYes.", ["Hmm.\n"], "Yes."),
        ("<think>Never closed </thi", [], None),
        ("<thinker> is a tag.", [], None),
        ("Write <think>this</think>.", [], None),
        ("End it so:\n```\n</think>\n```", [], None),
        (" <", [], None),
        ("\n  <b>Yes.</b>", [], None),
    ],
)
async def test_thinking_between_tags_is_no_part_of_the_answer(content, thinking, text, size):
    deltas = [{"content": content[at : at + size]} for at in range(0, len(content), size)]
    with FakeChat([stream(*deltas)]) as fake:
        reply = await ask(fake.provider(), deltas=(streamed := []))
    assert [part.text for part in reply.parts if isinstance(part, Thinking)] == thinking
    assert reply.text == shown(streamed) == (text or content)


async def test_tagged_thinking_goes_back_in_its_tags():
    _, sent = await round_trip(stream({"content": "<think>Hmm.</think>\n\nYes."}))
    assert sent["content"] == "<think>Hmm.</think>\n\nYes."


def wrong_call(generation):
    message = "Tool call validation failed: missing properties: 'query'"
    return {"error": {"message": message, "code": "tool_use_failed", "failed_generation": generation}}


@pytest.mark.parametrize("as_event", [False, True])
@pytest.mark.parametrize(
    ("generation", "calls"), [('{"name": "lookup", "arguments": {"q": 1}}', ['{"q":1}']), ("<function=lookup", [])]
)
async def test_a_call_that_groq_rejects_is_an_invalid_reply_with_the_reason(generation, calls, as_event):
    report = wrong_call(generation)
    with FakeChat([Stream([b"event: error\n" + sse(report)]) if as_event else Response(400, report)]) as fake:
        reply = await ask(fake.provider(), tools=[LOOKUP])
    assert (reply.finish, [call.arguments for call in reply.calls]) == ("invalid", calls)
    assert "missing properties" in reply.extra["error"]


async def test_a_model_that_makes_a_call_though_it_has_no_tools_is_asked_again(waits):
    with FakeChat([Response(400, wrong_call("")), "Done"]) as fake:
        assert (await ask(fake.provider())).text == "Done"


async def test_groqs_usage_is_read_from_its_own_field():
    reply, _ = await round_trip(
        stream({"content": "Hi"}, x_groq={"usage": {"prompt_tokens": 9, "completion_tokens": 2}})
    )
    assert reply.usage == Usage(9, 2)
