import pytest

from foldline.runtime import Thinking
from support.fake_responses import FakeResponses
from support.frameworks import OpenAIAgents, Server, client_for
from support.model import call, words

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def sdk():
    return pytest.importorskip("agents")


async def test_the_session_keeps_the_sdks_contract(kernel, sdk):
    with Server([["Looking.", call("look", "a")]]) as server:
        app = OpenAIAgents(kernel, server, [look])
        await app.run("Go")
    session, items = app.adapter, await app.own()
    await session.attached.pin("Never push.")
    assert isinstance(session, sdk.Session) and len(items) == 5
    assert [await session.get_items(limit) for limit in (0, 1, 3, 9)] == [[], items[-1:], items[-3:], items]
    assert [await session.pop_item() for _ in range(3)] == items[:1:-1]
    assert await session.get_items() == items[:2]
    await session.clear_session()
    assert await session.get_items() == [] and await session.pop_item() is None
    await session.add_items(items)
    assert await session.get_items() == items


async def look() -> str:
    """Look."""
    return words(300)


async def test_reasoning_goes_back_to_the_responses_api_and_leaves_at_a_fold(kernel, sdk):
    script = [[Thinking("Hm."), call("look", f"c{step}")] for step in range(14)]
    with FakeResponses(script, window=4000) as server:
        app = OpenAIAgents(kernel, server, [look], context_window=4000)
        model = sdk.OpenAIResponsesModel("fake", client_for(server))
        app.agent = app.agent.clone(model=model, model_settings=sdk.ModelSettings(store=False))
        await app.run("Go", stream=True)
    counts = [str(body["input"]).count("encrypted_content") for body in server.requests]
    assert counts[:3] == [0, 1, 2] and counts[-1] < 14 and server.refusals == []
    assert await app.stored() == await app.own()


async def test_hand_offs_are_wrapped_even_in_a_circle_unless_they_filter(kernel, sdk):
    def forget(data):
        return data.clone(input_history="Nothing.", pre_handoff_items=(), new_items=())

    script = [call(f"transfer_to_{name}", f"c{step}") for step, name in enumerate("bac")]
    with Server(script) as server:
        app = OpenAIAgents(kernel, server, [])
        first = app.agent
        second, third = first.clone(name="b", handoffs=[first]), first.clone(name="c", handoffs=[])
        first.handoffs = [sdk.handoff(second), sdk.handoff(third, input_filter=forget)]
        await app.run("Secret")
    assert ["search_history" in str(body.get("tools")) for body in server.requests] == [True, True, True, False]
    assert "Secret" not in server.last


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_waits_for_approval_stays_open(kernel, sdk, stream):
    async def run(app, given):
        agent = app.adapter.wrap(app.agent)
        given = given if isinstance(given, str) else await sdk.RunState.from_json(agent, given)
        if not isinstance(given, str):
            given.approve(given.get_interruptions()[0])
        if not stream:
            return await sdk.Runner.run(agent, given, session=app.adapter)
        result = sdk.Runner.run_streamed(agent, given, session=app.adapter)
        async for _ in result.stream_events():
            pass
        return result

    def restarted():
        app = OpenAIAgents(kernel, server, [look])
        app.agent.tools.append(sdk.function_tool(lambda: "Paid.", name_override="pay", needs_approval=True))
        return app

    with Server([[call("look", "a"), call("pay", "b")]]) as server:
        paused = await run(restarted(), "Pay")
        await run(app := restarted(), paused.to_state().to_json())
    assert [message["content"] for message in server.requests[-1]["messages"][1:]] == ["Pay", None, words(300), "Paid."]
    assert len(await app.stored()) == 6


async def test_an_answer_that_a_guardrail_blocks_is_not_logged(kernel, sdk):
    @sdk.output_guardrail
    def block(context, agent, output):
        return sdk.GuardrailFunctionOutput(None, "rude" in output)

    with Server(["Something rude"]) as server:
        app = OpenAIAgents(kernel, server, [])
        app.agent.output_guardrails = [block]
        with pytest.raises(sdk.OutputGuardrailTripwireTriggered):
            await app.run("One")
        await app.run("Two")
    assert "rude" not in str(await kernel.read_events("s"))


async def test_a_system_item_is_sent_beside_the_instructions(kernel, sdk):
    with Server() as server:
        await OpenAIAgents(kernel, server, []).run(
            [{"role": "system", "content": "Be terse."}, {"role": "user", "content": "Hi"}]
        )
    assert "Be terse." in server.last and "Be brief." in server.last


async def test_a_wrapped_agent_must_be_run_with_its_session(kernel, sdk):
    with Server() as server, pytest.raises(sdk.UserError, match="session="):
        app = OpenAIAgents(kernel, server, [])
        await sdk.Runner.run(app.adapter.wrap(app.agent), "Hi")


async def test_a_model_that_is_given_by_name_keeps_its_settings(kernel, sdk):
    with Server() as server:
        session = OpenAIAgents(kernel, server, []).adapter
        agent, provider = sdk.Agent("a", model="gpt-5"), sdk.OpenAIProvider(openai_client=client_for(server))
        assert session.wrap(agent, provider).model_settings == agent.model_settings != sdk.ModelSettings()
