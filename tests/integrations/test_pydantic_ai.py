import pytest

from foldline.runtime import Rewound, Thinking
from support.fake_anthropic import FakeAnthropic
from support.frameworks import PydanticAI, Server
from support.model import call, logged, words

pytestmark = pytest.mark.anyio

theirs = pytest.importorskip("pydantic_ai")


def said(server):
    return [message["content"] for message in server.requests[-1]["messages"]]


async def test_a_system_prompt_outlives_a_fold_and_is_sent_once(kernel):
    with Server(window=4000) as server:
        app = PydanticAI(kernel, server, [], context_window=4000)
        agent = theirs.Agent(app.model, system_prompt="Be terse.", capabilities=[app.adapter])
        for turn in range(9):
            await agent.run(words(500, turn), conversation_id="s")
    assert said(server)[0] == "Be terse." and server.last.count("Be terse.") == 1 and "<checkpoint>" in server.last


async def test_retries_images_and_typed_output_come_back_unchanged(kernel):
    async def shoot(size: int):
        return theirs.BinaryContent(b"\xfb\xff" * 100, media_type="image/png")

    script = [
        call("shoot", "a", size="big"),
        call("shoot", "b", size=1),
        "Plain",
        call("final_result", "c", response=7),
    ]
    with Server(script) as server:
        app = PydanticAI(kernel, server, [shoot])
        prompt = ["Look", theirs.BinaryContent(b"\xfe\xff" * 100, media_type="image/png")]
        result = await app.agent.run(prompt, conversation_id="s", output_type=int, retries=3)
    dump = theirs.ModelMessagesTypeAdapter.dump_json
    assert result.output == 7 and dump(await app.stored()) == dump(result.all_messages())
    assert server.last.count("data:image/png") == 2 and "_v_" not in str(await kernel.read_events("s"))


async def test_an_earlier_history_takes_the_later_turns_back(kernel):
    with Server(["1", "2", "3"]) as server:
        app = PydanticAI(kernel, server, [])
        await app.run("One")
        await app.run("Two")
        app.history = app.history[:2]
        await app.run("Other")
    assert said(server)[1:] == ["One", "1", "Other"] and len(await logged(kernel, Rewound)) == 1


async def test_a_history_that_is_built_anew_for_each_run_is_not_logged_twice(kernel):
    with Server(["1", "2", "3"]) as server:
        app, pairs = PydanticAI(kernel, server, []), []
        for text in "One", "Two", "Three":
            app.history = []
            await app.take_in(pairs)
            pairs.append((text, await app.run(text)))
    assert said(server)[1:] == ["One", "1", "Two", "2", "Three"]


async def test_a_call_that_waits_for_approval_stays_open(kernel):
    with Server([call("pay", "a")]) as server:
        app = PydanticAI(kernel, server, [theirs.Tool(lambda: "Paid.", name="pay", requires_approval=True)])
        options = {"conversation_id": "s", "output_type": [str, theirs.DeferredToolRequests]}
        first = await app.agent.run("Pay", **options)
        approvals = theirs.DeferredToolResults(approvals={"a": True})
        await app.agent.run(message_history=first.all_messages(), deferred_tool_results=approvals, **options)
    assert said(server)[1:] == ["Pay", None, "Paid."]


async def test_signed_thinking_goes_back_to_anthropic_until_a_fold(kernel):
    from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    from foldline.integrations.pydantic_ai import FoldlineCapability

    def look() -> str:
        return words(300)

    script = [[Thinking(f"Step {step}"), call("look", f"c{step}")] for step in range(14)]
    with FakeAnthropic(script, window=4000) as server:
        url, connections = server.url.removesuffix("/v1"), DefaultAsyncHttpxClient()
        provider = AnthropicProvider(
            anthropic_client=AsyncAnthropic(base_url=url, api_key="none", http_client=connections)
        )
        model = AnthropicModel("fake", provider=provider, settings={"max_tokens": 500})
        agent = theirs.Agent(model, tools=[look], capabilities=[FoldlineCapability(kernel, context_window=4000)])
        async with agent.run_stream("Go", conversation_id="s") as result:
            assert await result.get_output() == "OK"
    counts = [str(body["messages"]).count("signature") for body in server.requests]
    assert counts[:3] == [0, 1, 2] and counts[-1] < 14 and server.refusals == []
