"""What each adapter promises, with the framework's own OpenAI client and a server that refuses what OpenAI does."""

import pytest

from foldline.kernel import ContextBudgetExhausted
from foldline.runtime import CheckpointRecorded, ResultsPruned, Rewound
from support.fake_server import Response
from support.frameworks import INSTRUCTIONS, LangChain, OpenAIAgents, PydanticAI, Server, installed
from support.model import call, logged, words

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(params=[PydanticAI, LangChain, OpenAIAgents])
def framework(request):
    return installed(request.param)


async def read(seed: int) -> str:
    """Read a page."""
    return f"Page {seed} has the code XK-{seed}71. {words(300, seed)}"


async def table(seed: int) -> dict:
    """Read a table."""
    return {"rows": [1, 2.5, True, None], "résumé": words(30, seed)}


async def crash() -> str:
    """Stands for the death of the process."""
    raise ZeroDivisionError("crash")


@both_ways
async def test_messages_come_back_unchanged(kernel, framework, stream):
    with Server([[call("read", "a", seed=1), call("table", "b", seed=2)], words(40), "Fine."]) as server:
        app = framework(kernel, server, [read, table])
        assert await app.run(words(30, 1), stream=stream) == words(40)
        assert await app.run("Again", stream=stream) == "Fine."
    assert await app.stored() == await app.own()
    roles = [message["role"] for message in server.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "assistant", "user"]
    assert (await kernel.read_usage("s")).input_tokens > 0 and not await logged(kernel, Rewound)
    assert str(await kernel.read_events("s")).count(words(300, 1)) == 1, "No text is stored twice."
    assert all(
        each.keys() <= {"role", "content", "tool_calls", "tool_call_id"} for each in await kernel.export_messages("s")
    )


@pytest.mark.parametrize("keeps_history", [True, False])
async def test_it_folds_within_a_run_and_between_runs_and_can_recall(kernel, framework, keeps_history):
    script = [*(call("read", f"c{seed}", seed=seed) for seed in range(20)), "Read.", *["OK"] * 8]
    with Server([*script, call("search_history", "r", query="XK-371"), "Found."], window=4000) as server:
        app = framework(kernel, server, [read], context_window=4000, keeps_history=keeps_history)
        await app.run("Read every page.")
        assert await logged(kernel, CheckpointRecorded | ResultsPruned)
        assert {"role": "user", "content": "Read every page."} in server.requests[-1]["messages"]
        for turn in range(8):
            await app.run(words(500, turn))
        assert await app.run("Which page has XK-371?") == "Found."
    assert "Page 3 has" in server.requests[-1]["messages"][-1]["content"]
    assert server.refusals == [] and await logged(kernel, CheckpointRecorded) and server.last.count(INSTRUCTIONS) == 1
    assert len(await app.stored()) == 2 * 20 + 2 * 9 + 4


@both_ways
async def test_an_existing_session_is_taken_in_and_recovers_from_an_overflow(kernel, framework, stream):
    with Server(window=4000) as server:
        app = framework(kernel, server, [read])
        await app.take_in([(words(100, turn), words(100, -turn)) for turn in range(30)])
        assert [await app.run("Hi", stream=stream) for _ in range(2)] == ["OK", "OK"]
    assert len(server.refusals) == 1 and await app.stored() == await app.own()


async def test_a_run_that_died_in_a_tool_is_kept_and_the_model_is_told(kernel, framework):
    with Server(["First.", call("crash", "a")]) as server:
        app = framework(kernel, server, [crash])
        await app.run("Before")
        with pytest.raises(Exception, match="crash"):
            await app.run("Killed")
        await app.run("Next")
        await app.run("Again")
    said = [message["content"] for message in server.requests[-1]["messages"][1:]]
    assert said[:3] == ["Before", "First.", "Killed"] and said[5:] == ["Next", "OK", "Again"]
    assert "outcome unknown" in said[4] and server.refusals == []


async def test_an_error_with_no_remedy_reaches_the_caller(kernel, framework):
    with Server([Response(401, {"error": {"message": "Wrong key."}})]) as server:
        app = framework(kernel, server, [])
        with pytest.raises(Exception, match="Wrong key"):
            await app.run("One")
        assert await app.run("Two") == "OK"
    assert [message["content"] for message in server.requests[-1]["messages"][1:]] == ["One", "Two"]


async def test_a_message_that_could_never_fit_does_not_wedge_the_session(kernel, framework):
    with Server(window=4000) as server:
        app = framework(kernel, server, [], context_window=4000)
        await app.run("One")
        with pytest.raises(ContextBudgetExhausted):
            await app.run(words(6000))
        assert await app.run("Two") == "OK"
    assert server.refusals == []


async def test_a_large_result_is_clipped_for_the_model_alone(kernel, framework):
    async def dump() -> str:
        """Read everything."""
        return words(9000)

    with Server([call("dump", "a")], window=4000) as server:
        app = framework(kernel, server, [dump], context_window=4000)
        await kernel.pin("s", "Never push.")
        await app.run("Go")
    assert "characters omitted" in server.last and "Never push." in server.last
    assert await app.stored() == await app.own()


async def test_a_redacted_text_is_not_sent_again(kernel, framework):
    with Server() as server:
        app = framework(kernel, server, [])
        await app.run(f"My key is hunter-2222. {words(20)}")
        await app.run("Short hunter-2222")
        await kernel.redact("s", "hunter-2222")
        await app.run("Next")
    assert "hunter" not in server.last + str(await app.stored()) and server.last.count("[redacted]") == 2
