"""A Starlette app that streams many sessions. A retried request doubles nothing, and a closed tab stops nothing.

    uvicorn --factory examples.web_app:create_app
    curl -X PUT localhost:8000/sessions/s1/turns/t1 -d 'Hello'
    curl -N localhost:8000/sessions/s1/events

It has no authentication: check that a session is the caller's own before you serve it.
"""

import os
from contextlib import asynccontextmanager

import msgspec
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from foldline.kernel import Agent, FoldlineError, RuntimeKernel, SessionBusy
from foldline.providers import from_name
from foldline.runtime import AgentConfigured, Event


async def put_turn(request):
    session, turn_id = request.path_params["session"], request.path_params["turn"]
    try:
        turn = await request.state.kernel.start_turn(session, (await request.body()).decode(), turn_id=turn_id)
    except (FoldlineError, ValueError) as error:
        return JSONResponse({"error": str(error)}, 409 if isinstance(error, SessionBusy) else 422)
    return JSONResponse({"status": turn.status, "first_seq": turn.first_seq}, 202)


async def get_events(request):
    """Server-sent events. A browser that reconnects sends the last id that it saw."""
    seen = request.headers.get("last-event-id", "")
    after = int(seen) if seen.isdecimal() else 0

    async def events():
        async with request.state.kernel.follow(request.path_params["session"], after=after) as updates:
            async for update in updates:
                if not isinstance(update, AgentConfigured):  # It holds the instructions.
                    place = b"id: %d\n" % update.seq if isinstance(update, Event) else b""
                    yield b"%bdata: %b\n\n" % (place, msgspec.json.encode(update))

    return StreamingResponse(events(), media_type="text/event-stream")


def create_app(provider=None, store="sessions.db"):
    agent = Agent(provider or from_name(os.environ.get("FOLDLINE_MODEL", "openai:gpt-6-luna")), "Be helpful.")

    @asynccontextmanager
    async def lifespan(app):
        async with RuntimeKernel(agent, store=store) as kernel:
            yield {"kernel": kernel}

    routes = [
        Route("/sessions/{session}/turns/{turn}", put_turn, methods=["PUT"]),
        Route("/sessions/{session}/events", get_events),
    ]
    return Starlette(routes=routes, lifespan=lifespan)
