import pytest

from foldline.kernel import InvalidCall
from support.frameworks import LangChain, Server, installed
from support.model import call, words

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


@pytest.fixture
def server():
    with Server(window=4000) as server:
        yield server


@pytest.fixture
def app(kernel, server):
    return installed(LangChain)(kernel, server, [], context_window=4000)


def agent_with(app, *middleware, tools=(), **options):
    from langchain.agents import create_agent
    from langgraph.checkpoint.memory import InMemorySaver

    return create_agent(
        app.model, tools, middleware=[app.adapter, *middleware], checkpointer=InMemorySaver(), **options
    )


def script(server, *replies):
    left = iter(replies)
    server.script = lambda body: next(left, "OK")


async def test_a_run_needs_a_thread(kernel, server):
    app = installed(LangChain)(kernel, server, [], keeps_history=False)
    with pytest.raises(InvalidCall, match="thread_id"):
        await app.agent.ainvoke({"messages": "Hi"})


async def test_a_system_message_in_the_input_outlives_a_fold(app, server):
    agent = agent_with(app)
    await agent.ainvoke({"messages": [("system", "Be terse."), ("user", "Hi")]}, app.config)
    for turn in range(9):
        state = await agent.ainvoke({"messages": words(500, turn)}, app.config)
    assert server.requests[-1]["messages"][0] == {"role": "system", "content": "Be terse."}
    assert server.last.count("Be terse.") == 1 and "<checkpoint>" in server.last
    assert await app.stored() == state["messages"]


async def test_a_call_that_a_person_edits_is_shown_as_edited(app, server):
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.types import Command

    def pay(amount: int) -> str:
        """Pay."""
        return f"Paid {amount}."

    script(server, call("pay", "a", amount=900))
    agent = agent_with(app, HumanInTheLoopMiddleware({"pay": True}), tools=[pay])
    await agent.ainvoke({"messages": "Pay"}, app.config)
    decision = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 9}}}
    state = await agent.ainvoke(Command(resume={"decisions": [decision]}), app.config)
    assert "Paid 9." in server.last and "outcome unknown" not in server.last
    assert await app.stored() == state["messages"]


async def test_what_a_guard_redacts_from_a_reply_is_not_sent_again(app, server):
    from langchain.agents.middleware import PIIMiddleware

    script(server, "Write to ada@example.com")
    agent = agent_with(app, PIIMiddleware("email", apply_to_output=True))
    for text in "I am bob@example.com", "Thanks":
        await agent.ainvoke({"messages": text}, app.config)
    assert "@example" not in server.last and len(server.requests[-1]["messages"]) == 3


async def test_images_artifacts_and_structured_output_come_back_unchanged(app, server):
    from langchain.agents.structured_output import ToolStrategy
    from langchain_core.tools import tool
    from pydantic import BaseModel

    class Answer(BaseModel):
        value: int

    @tool(response_format="content_and_artifact")
    def fetch():
        """Fetch."""
        return "Fetched.", {"rows": [1, 2]}

    script(server, call("fetch", "a"), call("Answer", "b", value=7))
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'QUJD' * 30}"}}
    agent = agent_with(app, tools=[fetch], response_format=ToolStrategy(Answer))
    state = await agent.ainvoke({"messages": [("user", [{"type": "text", "text": "Look"}, image])]}, app.config)
    assert state["structured_response"].value == 7 and image in server.requests[-1]["messages"][0]["content"]
    assert await app.stored() == state["messages"]


async def test_a_run_from_an_earlier_checkpoint_takes_the_later_turns_back(app, server):
    await app.run("One")
    earlier = (await app.agent.aget_state(app.config)).config
    await app.run("Two")
    await app.agent.ainvoke({"messages": "Other"}, earlier)
    assert [message["content"] for message in server.requests[-1]["messages"][1:]] == ["One", "OK", "Other"]
