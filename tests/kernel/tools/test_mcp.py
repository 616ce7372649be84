import socket
import subprocess
import sys
from pathlib import Path

import pytest

from foldline.kernel import FoldlineError, MCPServer
from foldline.runtime import ToolResult
from support.model import Model, call, kernel_for, logged

pytestmark = pytest.mark.anyio

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "support" / "mcp_server.py")]


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([*COMMAND, str(listener.fileno())], pass_fds=[listener.fileno()])
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield address
    process.kill()
    process.wait()


async def test_a_server_over_stdio_serves_a_session_and_is_started_again_after_it_dies():
    model = Model([call("add", a=2, b=3), call("add", a="x"), call("screen_shot"), call("die"), call("add", a=1, b=1)])
    async with kernel_for(model, MCPServer(COMMAND)) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        five, invalid, image, death, two = await logged(kernel, ToolResult)
    assert (five.text, invalid.is_error, image.parts[0].data, two.text) == ("5", True, b"png", "2")
    assert death.is_error and "may have taken effect" in death.text
    assert model.asked[0].tools[0].description == "Add two numbers."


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
