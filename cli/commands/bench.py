"""`foldline bench`: times turns on a user's endpoint, and says where each turn's time went."""

from __future__ import annotations

import inspect
import os
import statistics
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Any, cast

import anyio

from foldline.cli.ui.terminal import note, out, out_json, progress
from foldline.cli.ui.wording import counted
from foldline.kernel import Agent, RuntimeKernel, Store
from foldline.runtime.provider import Provider, model_name
from foldline.runtime.updates import TextDelta

from .opening import required_provider, scratch_store

_PARTS = ("model", "tools", "store", "runtime")
_INSTRUCTIONS = "For each request, call lookup once with the key that it names. Then answer in one short sentence."
_RESULT_BYTES = 1024
_FILLER = "The parcel left the depot on time and is due on Friday. "


class _Stopwatch:
    """Charges each moment to one part: the first that is busy, or else the runtime. So the parts sum to the whole."""

    def __init__(self) -> None:
        self._busy: Counter[str] = Counter(runtime=1)
        self._spent = dict.fromkeys(_PARTS, 0.0)
        self._since = perf_counter()
        self.tool_calls = 0

    def _charge(self) -> None:
        now = perf_counter()
        self._spent[next(part for part in _PARTS if self._busy[part])] += (now - self._since) * 1000
        self._since = now

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self._charge()
        self._busy[part] += 1
        try:
            yield
        finally:
            self._charge()
            self._busy[part] -= 1

    def lap(self) -> dict[str, float]:
        """Milliseconds since the last lap."""
        self._charge()
        spent, self._spent = self._spent, dict.fromkeys(_PARTS, 0.0)
        return {**spent, "total": sum(spent.values())}


class _Timed:
    """Stands in for a provider or a store, and times its coroutines."""

    def __init__(self, inner: object, watch: _Stopwatch, part: str) -> None:
        self._inner, self._watch, self._part = inner, watch, part

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        if not inspect.iscoroutinefunction(found):
            return found

        async def timed(*args: Any, **kwargs: Any) -> Any:
            with self._watch.timing(self._part):
                return await found(*args, **kwargs)

        setattr(self, name, timed)
        return timed


async def bench(args: Namespace) -> None:
    """`foldline bench`."""
    provider, watch = required_provider(args), _Stopwatch()

    async def lookup(key: str) -> str:
        """Fetch the record with this key."""
        with watch.timing("tools"):
            watch.tool_calls += 1
            return f"Record {key}: {_FILLER * 20}"[:_RESULT_BYTES]

    agent = Agent(cast(Provider, _Timed(provider, watch, "model")), _INSTRUCTIONS, [lookup], max_steps=4)
    session_id = f"bench-{os.urandom(6).hex()}"
    history = [{"role": ("user", "assistant")[n % 2], "content": f"{n}. {_FILLER}"} for n in range(args.history)]
    turns = []
    with scratch_store(args.store) as store, progress("Warming up") as move_on:
        async with RuntimeKernel(agent, store=cast(Store, _Timed(store, watch, "store"))) as kernel:
            try:
                await kernel.import_messages(session_id, history)
                await _time_turn(kernel, session_id, 0, watch)
                for number in range(1, args.turns + 1):
                    move_on(f"Turn {number} of {args.turns}")
                    turns.append(await _time_turn(kernel, session_id, number, watch))
            finally:
                with anyio.CancelScope(shield=True):
                    await kernel.delete_session(session_id)
    columns = {
        name: [turn[name] for turn in turns if turn[name] is not None] for name in (*_PARTS, "total", "first_text")
    }
    summary = {
        name: {"median": statistics.median(times), "mean": statistics.fmean(times), "max": max(times)}
        for name, times in columns.items()
        if times
    }
    if args.json:
        out_json({"model": model_name(provider), "history": args.history, "milliseconds": summary, "turns": turns})
    else:
        _print(model_name(provider), summary, turns)


async def _time_turn(kernel: RuntimeKernel, session_id: str, number: int, watch: _Stopwatch) -> dict[str, Any]:
    first_text, watch.tool_calls = None, 0
    watch.lap()
    began = perf_counter()
    async with kernel.stream_turn(session_id, f"Look up the key order-{number}.") as stream:
        async for update in stream:
            if first_text is None and isinstance(update, TextDelta):
                first_text = (perf_counter() - began) * 1000
    return {**watch.lap(), "first_text": first_text, "steps": stream.turn.steps, "tool_calls": watch.tool_calls}


def _print(model: str, summary: dict[str, dict[str, float]], turns: list[dict[str, Any]]) -> None:
    steps, calls = (sum(turn[name] for turn in turns) for name in ("steps", "tool_calls"))
    out(f"{model}: {counted(len(turns), 'turn')}, {counted(steps, 'model call')}, {counted(calls, 'tool call')}\n")
    out(f"{'ms a turn':12}{'median':>11}{'mean':>11}{'max':>11}{'share':>8}", "bold")
    for name, row in summary.items():
        share = f"{row['mean'] / summary['total']['mean']:>8.1%}" if name in _PARTS else ""
        figures = "".join(f"{value:>11,.2f}" for value in row.values())
        out(f"{name.replace('_', ' '):12}{figures}{share}", "bold" if name == "total" else "")
    if not calls:
        note("The model never called the tool, so these turns are shorter than they are meant to be.", "yellow")
