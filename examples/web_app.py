"""A chat for several users: a list of chats, streaming, Stop, approvals, regenerating, and a gauge that shows folds.

    python examples/web_app.py        # Then open http://127.0.0.1:8000

It needs Starlette and uvicorn, and no key: a scripted model answers, unless FOLDLINE_MODEL names a real one.
Anyone can sign in under any name, so put your own login in `user_of` before you serve it to others.
"""

import argparse
import os
import random
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from foldline import runtime
from foldline.integrations.vercel_ai import Access, ChatRequest, VercelAIApp
from foldline.kernel import Agent, NotFound, RuntimeKernel, ToolContext, tool
from foldline.providers import ScriptedProvider, from_name

PAGE = Path(__file__).with_name("web_app_page")
TITLE_LENGTH = 60


@tool(needs_approval=True)
async def send_email(context: ToolContext[str], to: str, subject: str) -> str:
    """Send an email for the user. (This one only pretends to.)"""
    await context.progress("Sending…")
    await anyio.sleep(0.5)
    return f"Sent {subject!r} from {context.deps} to {to}."


# Who may use which chat


def user_of(request: Request) -> str:
    """The signed-in user. A real application checks a signed cookie or a token here."""
    name = request.cookies.get("user", "")
    if not re.fullmatch(r"[\w-]{1,32}", name):
        raise HTTPException(401, "Sign in first.")
    return name


def session_of(user: str, chat_id: str) -> str:
    """No name has a colon, so whatever id a client sends, it names a session of that user's own."""
    return f"{user}:{chat_id}"


def authorize(request: ChatRequest) -> Access:
    user = user_of(Request(request.scope))
    title = " ".join(request.text.replace("\0", " ").split())[:TITLE_LENGTH] or "Untitled"
    metadata = {"user": user, "chat": request.chat_id, "title": title}
    return Access(session_of(user, request.chat_id), deps=user, metadata=metadata)


# The application


def create_app(provider: runtime.Provider | None = None, store: str = "sessions.db") -> Starlette:
    if not provider and (name := os.environ.get("FOLDLINE_MODEL")):
        provider = from_name(name)
    agent: Agent[str] = Agent(provider or StandIn(), "Be helpful.", [send_email])
    kernel = RuntimeKernel(agent, store=store)

    async def list_chats(request: Request) -> JSONResponse:
        sessions = await kernel.list_sessions(where={"user": user_of(request)}, order="recent", limit=50)
        return JSONResponse(
            [{"id": s.metadata["chat"], "title": s.metadata["title"], "status": s.status} for s in sessions]
        )

    async def read_gauge(request: Request) -> JSONResponse:
        """How full the model's window is, once the turn and any fold behind it have ended."""
        session_id = session_of(user_of(request), request.path_params["chat_id"])
        try:
            info = await kernel.read_session(session_id)
        except (NotFound, ValueError):
            raise HTTPException(404) from None
        if info.status != "running":
            async with kernel.follow(session_id, after=info.events) as updates:
                async for update in updates:
                    if isinstance(update, runtime.FoldEnded | runtime.TurnStarted):
                        break
        context = await kernel.read_context(session_id)
        return JSONResponse({"tokens": context.tokens, "window": context.context_window, "foldsAt": context.marks[1]})

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with kernel:
            yield

    routes = [
        Mount("/api/chat", VercelAIApp(kernel, authorize=authorize)),
        Route("/api/chats", list_chats),
        Route("/api/chats/{chat_id}/gauge", read_gauge),
        Mount("/", StaticFiles(directory=PAGE, html=True)),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


# What answers when there is no model


SUMMARY = """## Goal
Entertain the user.
## Progress
Some stories have been told.
## Key Decisions
None.
## Next Steps
Answer the next message.
## Critical Context
This summary is scripted."""


class StandIn(ScriptedProvider):
    """Writes at a readable pace. Its window is tiny, so that a few stories are enough to cause a fold."""

    def __init__(self, seconds_per_word: float = 0.02) -> None:
        super().__init__(scripted_reply, context_window=4000)
        self._seconds_per_word = seconds_per_word

    async def generate(self, request: runtime.Request, emit: runtime.Emit) -> runtime.AssistantMessage:
        words: list[runtime.TextDelta | runtime.ThinkingDelta | runtime.TextReset] = []
        reply = await super().generate(request, words.append)
        self.requests.clear()  # It keeps them for tests, and a server would only grow.
        for word in words:
            await anyio.sleep(self._seconds_per_word)
            emit(word)
        return reply


def scripted_reply(request: runtime.Request) -> list[str | runtime.Thinking | runtime.ToolCall]:
    last = request.messages[-1]
    if isinstance(last, runtime.UserMessage) and last.kind == "notice" and "## Goal" in last.text:  # A fold asks.
        return [SUMMARY]
    if isinstance(last, runtime.ToolResult):
        return ["Very well, I have sent nothing." if last.is_error else "Done. The email is on its way."]
    if "email" in last.text.lower():
        arguments = '{"to": "team@example.com", "subject": "Lunch on Friday"}'
        return ["I need your approval to send this.", runtime.ToolCall("email", "send_email", arguments)]
    if "story" in last.text.lower() or last.text == "Continue.":
        return [runtime.Thinking("A journey will do, one day to a paragraph."), "\n\n".join(map(day, range(1, 9)))]
    opening = random.choice(["I hear you.", "Noted.", "Thank you.", "Understood."])
    return [f"{opening} I am only a script, so ask me for a story, or to send an email."]


def day(number: int) -> str:
    place = random.choice(["a salt marsh", "an empty lighthouse", "a town of bells", "a frozen lake", "an orchard"])
    find = random.choice(
        ["a map with no north", "a door in a hill", "a boat full of pears", "a clock that ran on rain"]
    )
    ending = random.choice(["the wind turned", "the stars came out", "the tide came back", "the lamps were lit"])
    return (
        f"On day {number} the mapmaker came to {place}, and there found {find}. She drew it with care, folded the "
        f"page small so that there would be room for the next, and walked on until {ending}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A chat for several users.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--store", default="sessions.db", help="a SQLite file or a PostgreSQL URL")
    options = parser.parse_args()
    uvicorn.run(create_app(store=options.store), port=options.port, timeout_graceful_shutdown=2)
