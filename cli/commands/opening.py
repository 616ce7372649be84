"""From options to the things that they name: a store, a session, a provider, an agent."""

from __future__ import annotations

import os
import re
import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from pkgutil import resolve_name

from foldline.cli.ui.terminal import progress
from foldline.kernel import Agent, MCPServer, NotFound, RuntimeKernel, Store
from foldline.kernel.errors import describe
from foldline.kernel.ids import check_id
from foldline.kernel.stores import SQLiteStore, open_store
from foldline.providers import HTTPProvider, from_name

_URL_WITH_NO_SECRET = re.compile(r"\w+://([\w.-]+@)?[\w.-]*(:\d+)?(/[\w.-]*)?")


def existing_store(spec: str) -> Store:
    """For commands that add no session, so that a mistyped path is not created."""
    store = open_store(spec)
    if isinstance(store, SQLiteStore) and store.path and not store.path.exists():
        raise NotFound(f"There is no store at {store.path}. Name one with --store.")
    return store


def store_in_a_shell(spec: str) -> str:
    """What to write after `--store` to reach this store from any folder. It never holds a password."""
    store = open_store(spec)
    if isinstance(store, SQLiteStore) and store.path:
        return shlex.quote(str(store.path.absolute()))
    return shlex.quote(spec) if _URL_WITH_NO_SECRET.fullmatch(spec) else '"$FOLDLINE_STORE"'


@contextmanager
def scratch_store(spec: str | None) -> Iterator[Store]:
    """The store that `spec` names, or else one in a temporary folder."""
    if spec is not None:
        yield open_store(spec)
        return
    with tempfile.TemporaryDirectory(prefix="foldline-") as folder:
        yield open_store(os.path.join(folder, "sessions.db"))


async def length_of(store: Store, session_id: str) -> int:
    """How many events the session has. This reads none of them, so it works on a damaged log too."""
    return (await store.head(check_id(session_id, "session id"))).count


@asynccontextmanager
async def open_kernel(agent: Agent | None, store: Store) -> AsyncIterator[RuntimeKernel]:
    """A kernel that shows why it is slow to close, since it waits for a fold in flight."""
    with ExitStack() as closing:
        async with RuntimeKernel(agent, store=store) as kernel:
            yield kernel
            closing.enter_context(progress("Finishing a fold"))


@asynccontextmanager
async def existing_session(
    args: Namespace, agent: Agent | None = None, store: Store | None = None
) -> AsyncIterator[tuple[RuntimeKernel, int]]:
    """A kernel on the store that holds `args.session`, and that session's length."""
    store = store or existing_store(args.store)
    async with RuntimeKernel(agent, store=store) as kernel:
        if not (length := await length_of(store, args.session)):
            raise NotFound(f"There is no session {args.session!r}. `foldline sessions` lists those that there are.")
        yield kernel, length


def store_for(args: Namespace) -> Store:
    """The store for `chat` or `run`. It is created, unless there is a session to continue."""
    return existing_store(args.store) if args.latest else open_store(args.store)


async def session_for(args: Namespace, kernel: RuntimeKernel) -> str:
    """The session that was named, or the latest, or a new one."""
    if args.session is not None:
        return check_id(args.session, "session id")
    if not args.latest:
        return f"{time.strftime('%Y%m%d-%H%M')}-{os.urandom(2).hex()}"
    if not (found := await kernel.list_sessions(order="recent", limit=1)):
        raise NotFound("The store has no session to continue.")
    return found[0].session_id


def provider_from(args: Namespace, default: str | None = None) -> HTTPProvider | None:
    """The model that the options describe, or else `default`, or else none."""
    if not (name := args.model or default):
        given = [option for option in ("base_url", "window", "max_output", "api_key_env") if getattr(args, option)]
        if given:
            raise ValueError(f"--{given[0].replace('_', '-')} describes a model, so it needs --model.")
        return None
    if args.api_key_env and not os.environ.get(args.api_key_env):
        # The name is not repeated, in case it is the key itself.
        raise ValueError("--api-key-env takes the name of an environment variable, and that one is not set.")
    key = os.environ[args.api_key_env] if args.api_key_env else None
    return from_name(
        name, base_url=args.base_url, context_window=args.window, max_output_tokens=args.max_output, api_key=key
    )


def required_provider(args: Namespace) -> HTTPProvider:
    """The same, for a command that cannot do without a model."""
    if not (provider := provider_from(args, args.default_model)):
        raise ValueError(
            "Name a model with --model or $FOLDLINE_MODEL, such as ollama:qwen3:8b. `foldline demo` needs none."
        )
    return provider


def agent_from(args: Namespace) -> Agent:
    """The user's own agent or a plain one, with whatever the options change in it."""
    if args.agent:
        agent = _load_agent(args.agent)
        agent = replace(agent, provider=provider_from(args) or agent.provider)
    else:
        agent = Agent(required_provider(args))
    targets = [spec if spec.startswith(("http://", "https://")) else shlex.split(spec) for spec in args.mcp]
    servers = [MCPServer(target, needs_approval=not args.trust_mcp) for target in targets]
    instructions = agent.instructions if args.instructions is None else args.instructions
    return replace(agent, instructions=instructions, tools=[*agent.tools, *servers])


def _load_agent(name: str) -> Agent:
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise ValueError(f"--agent takes MODULE:NAME, such as my_app:agent, not {name!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        found = resolve_name(f"{module.removesuffix('.py').replace('/', '.')}:{attribute}")
        agent = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"Cannot load the agent {name}: {describe(error)}") from error
    if not isinstance(agent, Agent):
        raise ValueError(f"{name} is a {type(agent).__name__}, not an Agent.")
    return agent
