"""Calls the application's own code: tools, hooks and summarizers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from foldline.runtime.compaction.summarizer import awaited

from .errors import describe

T = TypeVar("T")


async def call_user_code(function: Callable[..., Awaitable[T] | T], /, *arguments: object) -> T:
    """The result of `function`, which may or may not be async. Whatever it raises comes out as an `Exception`."""
    with contained():
        return await awaited(function(*arguments))


@contextmanager
def contained() -> Iterator[None]:
    """Turn whatever a user's code raises into one plain `Exception`, unless it is a real cancellation or Ctrl-C."""
    try:
        yield
    except BaseException as error:
        cancelled = anyio.current_effective_deadline() == float("-inf")
        first = error
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        if isinstance(first, Exception):
            raise first from first.__cause__
        if isinstance(first, KeyboardInterrupt | GeneratorExit):
            raise
        if cancelled and isinstance(first, anyio.get_cancelled_exc_class()):
            raise
        raise RuntimeError(f"it raised {describe(first)}") from error
