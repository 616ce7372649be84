import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from foldline.kernel import FoldlineError, MCPServer, ToolError
from foldline.kernel.tools import mcp
from foldline.runtime import ToolResult
from support.fake_mcp import FakeMCP
from support.model import Model, call, kernel_for, logged

pytestmark = pytest.mark.anyio

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py")]


on_both = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])


class Progress(list):
    async def progress(self, message):
        self.append(message)


@asynccontextmanager
async def connected():
    async with anyio.create_task_group() as group:
        connections = mcp.Connections(group)
        try:
            yield connections
        finally:
            await connections.aclose()


async def offered(connections, server, taken=()):
    return {each.spec.name: each for each in await connections.tools(server, taken)}


async def texts(tool, arguments="{}", context=Progress):
    return [part.text for part in await tool.run(arguments, context)]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield address
    process.kill()
    process.wait()


@on_both
async def test_a_server_over_stdio_serves_a_session_and_is_started_again_after_it_dies():
    model = Model([call("add", a=2, b=3), call("add", a="x"), call("screen_shot"), call("die"), call("add", a=1, b=1)])
    async with kernel_for(model, MCPServer(COMMAND)) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        five, invalid, image, death, two = await logged(kernel, ToolResult)
    assert (five.text, invalid.is_error, image.parts[0].data, two.text) == ("5", True, b"png", "2")
    assert death.is_error and "may have taken effect" in death.text
    assert model.asked[0].tools[0].description == "Add two numbers."


@on_both
async def test_a_server_over_http_asks_for_approval_and_its_death_is_an_error_result(url):
    model = Model([call("x_add", a=2, b=3), call("x_die"), call("x_add", a=1, b=1)])
    async with kernel_for(model, MCPServer(url, prefix="x_", needs_approval=["die"])) as kernel:
        [asked] = (await kernel.process_turn("s", "Go")).pending_approvals
        await kernel.approve("s", asked.call_id)
        assert (await kernel.resume_turn("s")).status == "completed"
        assert [result.is_error or result.text for result in await logged(kernel, ToolResult)] == ["5", True, True]


async def test_a_server_that_cannot_start_is_named_without_its_arguments():
    async with kernel_for(Model(), MCPServer(["no-such-program", "--key=hunter2"])) as kernel:
        with pytest.raises(FoldlineError, match="'no-such-program' could not be reached") as failure:
            await kernel.process_turn("s", "Go")
    assert "hunter2" not in str(failure.value)


async def test_all_that_a_server_offers_is_passed_on(capsys):
    server, progress = MCPServer(COMMAND), Progress()
    async with connected() as connections:
        tools = await offered(connections, server)
        assert connections.instructions(server) == "Add before you count."
        assert [name for name, each in tools.items() if each.parallel] == ["hives"]
        assert await texts(tools["hives"]) == ["Found 1.", '{"hives":["Clover"]}']
        assert await texts(tools["build"], context=lambda: progress) == ["a", "b"]
        assert await texts((await offered(connections, server))["ship"]) == ["Shipped."]
    assert progress == ["1 of 2", "Linking"]
    assert "building \\x1b]0;title\\x07 token=[redacted]\n" in capsys.readouterr().err


@on_both
@pytest.mark.parametrize("status", [404, 400])
async def test_calls_go_on_in_a_new_session_when_the_server_forgets_the_old_one(status):
    with FakeMCP("a") as fake:
        async with connected() as connections:
            [tool] = await connections.tools(server := MCPServer(fake.url))
            fake.sessions, fake.forgotten_status = set(), status
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(texts, tool)
            assert (len(fake.calls), fake.handshakes) == (3, 2)
            fake.sessions, fake.tools = set(), ["b"]
            assert list(await offered(connections, server)) == ["b"]


async def test_a_changed_list_is_followed_at_the_next_turn_but_a_changed_order_is_not():
    with FakeMCP("a", "b") as fake:
        async with kernel_for(model := Model(), MCPServer(fake.url)) as kernel:
            for fake.tools in (["a", "b"], ["b", "a"], ["c", "a"]):
                await kernel.process_turn("s", "Go")
    names = [[spec.name for spec in request.tools[:2]] for request in model.asked]
    assert names == [["a", "b"], ["a", "b"], ["c", "a"]]


async def test_a_server_that_stalls_does_not_hold_up_a_turn(monkeypatch):
    monkeypatch.setattr(mcp, "RELIST_SECONDS", 0.01)
    monkeypatch.setattr(mcp, "OPTIONAL_SECONDS", 0.01)
    with FakeMCP("a") as fake:
        async with connected() as connections:
            await connections.tools(server := MCPServer(fake.url))
            fake.answering.clear()
            assert list(await offered(connections, server)) == ["a"]
            assert await connections.tools(MCPServer(fake.url, optional=True)) == []


@pytest.mark.parametrize(
    "result",
    [
        {"content": [], "structuredContent": {"n": "one"}},
        {"content": "not a list"},
        {"content": [{"type": "image", "mimeType": "image/png", "data": "a"}], "structuredContent": {"n": 1}},
    ],
)
async def test_an_invalid_result_costs_only_its_own_call(result):
    typed = {"name": "bad", "outputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    with FakeMCP(typed, "good", results={"bad": result}) as fake:
        async with connected() as connections:
            bad, good = await connections.tools(MCPServer(fake.url))
            with pytest.raises(ToolError, match="The call ran, but the server's result is invalid"):
                await texts(bad)
            assert (await texts(good), fake.handshakes) == (["good"], 1)


async def test_a_401_is_named_when_connecting_and_when_calling():
    with FakeMCP("a") as fake:
        async with connected() as connections:
            server, fake.refusal = MCPServer(fake.url + "?key=hunter2"), 401
            with pytest.raises(FoldlineError, match="401 Unauthorized") as failure:
                await connections.tools(server)
            assert "hunter2" not in str(failure.value)
            fake.refusal = None
            [tool] = await connections.tools(server)
            fake.refusal = 401
            with pytest.raises(ToolError, match=r"401 Unauthorized.*not run"):
                await texts(tool)


async def test_tools_are_offered_whatever_their_names():
    names = ["a.b", "a_b", "a/b", "x" * 70 + "1", "x" * 70 + "2", "天气", "时间", "", "read_history", "mine", "mine_2"]
    with FakeMCP(*names, "a.b") as fake:
        async with connected() as connections:
            tools = await offered(connections, MCPServer(fake.url), taken=["mine"])
            assert [(await texts(each))[0] for each in tools.values()] == names
            assert await texts(tools["a_b"]) == ["a_b"] and await texts(tools["mine_3"]) == ["mine"]
    assert not {"mine", "read_history"} & tools.keys()


async def test_only_offers_the_tools_that_it_names_and_a_misspelt_name_is_an_error():
    with FakeMCP("search", "delete") as fake:
        async with connected() as connections:
            assert list(await offered(connections, MCPServer(fake.url, only=["search"], prefix="x_"))) == ["x_search"]
            for options in {"only": ["serch"]}, {"needs_approval": ["serch"], "optional": True}:
                with pytest.raises(FoldlineError, match=r"names serch.*It has: search, delete"):
                    await connections.tools(MCPServer(fake.url, **options))
    with pytest.raises(ValueError, match="only takes a list"):
        MCPServer(COMMAND, only="search")


async def test_an_optional_server_is_left_out_until_it_can_be_reached():
    with FakeMCP("a") as fake:
        servers = MCPServer(fake.url, optional=True), MCPServer(["no-such-program"], optional=True)
        async with kernel_for(model := Model(), *servers) as kernel:
            for fake.refusal in (503, None):
                assert (await kernel.process_turn("s", "Go")).status == "completed"
    assert ["a" in [spec.name for spec in request.tools] for request in model.asked] == [False, True]


async def test_arguments_are_put_in_the_form_that_the_server_asks_for():
    fields = {"tags": {"type": "array"}, "n": {"type": "integer"}, "note": {"type": "string"}, "self": True}
    with FakeMCP({"name": "a", "inputSchema": {"type": "object", "properties": fields}}) as fake:
        async with connected() as connections:
            [tool] = await connections.tools(MCPServer(fake.url))
            await texts(tool, '{"tags": "[1]", "n": "2", "note": "[3]", "self": "4", "other": null}')
            with pytest.raises(ToolError, match="not run"):
                await texts(tool, '{"n": 2')
    assert fake.calls == [("a", {"tags": [1], "n": 2, "note": "[3]", "self": "4", "other": None})]
