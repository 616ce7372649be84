"""The protocols' own JavaScript clients hold whole conversations with a real server. It needs Node and npm."""

import itertools
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from foldline.integrations.ag_ui import AGUIApp
from foldline.integrations.vercel_ai import VercelAIApp
from foldline.kernel import ToolContext, tool
from foldline.runtime import ProviderError, TextReset, Thinking, ThinkingDelta, ToolResult
from support.chat import anyone, perform, serving
from support.model import Model, call, kernel_for, words

pytestmark = pytest.mark.slow


class Puppet(Model):
    """The user's message is the name of what it does."""

    def __init__(self):
        super().__init__(self._script_for)
        self.released, self.numbers = anyio.Semaphore(0), itertools.count()

    async def generate(self, request, emit):
        wait = self.released.acquire
        moves = {
            "slow": ["So far", wait, ", so good."],
            "retract": [ThinkingDelta("No."), "Wrong", wait, TextReset(), ThinkingDelta("Yes."), "Right"],
        }.get(request.messages[-1].text)
        return await perform(moves, emit) if moves else await super().generate(request, emit)

    def _script_for(self, request):
        last = request.messages[-1]
        if isinstance(last, ToolResult):
            is_long = len(request.messages[-2].text) > 3000
            return call("fold") if is_long else f"Got {last.text}"
        return {
            "think": [Thinking("Let me see."), "I have thought."],
            "build": ["Building.", call("build", "a"), call("crash", "b")],
            "pay": [call("pay", "a", dollars=50), call("crash", "b")],
            "locate": call("locate"),
            "fail": ProviderError("The key is wrong.", "auth"),
            "count": f"Number {next(self.numbers)}",
            "fold": [words(3000), call("crash")],
        }.get(last.text.rpartition("\n")[2], "OK")


def make_app(model):
    async def build(context: ToolContext) -> dict:
        await context.progress("1 of 2")
        await model.released.acquire()
        return {"built": 2}

    def crash() -> str:
        raise OSError("The disk is full.")

    @tool(needs_approval=True)
    def pay(dollars: int) -> str:
        return f"Paid {dollars}."

    @tool(external=True)
    def locate() -> str: ...

    async def fold(context: ToolContext) -> str:
        return (await context.kernel.compact_session(context.session_id)).kind

    async def release(request):
        model.released.release()
        return Response()

    @asynccontextmanager
    async def lifespan(app):
        async with kernel:
            yield

    kernel = kernel_for(model, build, crash, pay, locate, fold)
    routes = [
        Route("/release", release, methods=["POST"]),
        Mount("/ag-ui", AGUIApp(kernel, authorize=anyone)),
        Mount("/vercel7", VercelAIApp(kernel, authorize=anyone)),
        Mount("/vercel6", VercelAIApp(kernel, authorize=anyone, sdk_version=6)),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).parent / "clients", tmp_path_factory.mktemp("node") / "clients")
    install = ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(install, cwd=folder, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("script", ["ag_ui.js", "vercel_ai.js 7", "vercel_ai.js 6"])
def test_a_protocols_own_client_holds_a_whole_conversation(clients, script):
    name, *arguments = script.split()
    with serving(make_app(Puppet())) as url:
        done = subprocess.run(["node", name, url, *arguments], cwd=clients, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
