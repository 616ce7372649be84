"""Makes a tool's result fit to log, whether the tool ran here or elsewhere."""

from __future__ import annotations

from anyio import to_thread
from msgspec.structs import replace

from foldline.kernel.counting import counted_view
from foldline.kernel.errors import describe
from foldline.kernel.ports import SessionPort
from foldline.kernel.tools.tool import ToolError
from foldline.runtime.compaction.budget import Budget
from foldline.runtime.compaction.cut import floor_of
from foldline.runtime.log.content import Text, ToolCall
from foldline.runtime.log.events import ApprovalAnswered, ToolResult
from foldline.runtime.log.recovery import error_result
from foldline.runtime.secrets import mask_secrets
from foldline.runtime.sizing.tokens import count_bytes
from foldline.runtime.view.render import EDITED, clip_length


def failure_result(call: ToolCall, error: Exception) -> ToolResult:
    """An exception's text often quotes a URL or a header, so credentials in it are masked.

    A `ToolError` is written for the model, and is left as it is unless it may be quoting another exception.
    """
    if not isinstance(error, ToolError):
        return error_result(call, describe(error))
    may_quote = error.__cause__ is not None or error.__context__ is not None
    return error_result(call, mask_secrets(str(error)) if may_quote else str(error))


def noting_edits(result: ToolResult, answer: ApprovalAnswered | None) -> ToolResult:
    """The model still sees the call as it wrote it, so it must be told if other arguments were used."""
    if not (answer and answer.arguments):
        return result
    return replace(result, parts=(*result.parts, Text(EDITED + answer.arguments)))


async def result_share(port: SessionPort, budget: Budget, calls: int) -> int:
    """The tokens that each result of a reply with this many `calls` may show."""
    return budget.result_share(floor_of(await counted_view(port), budget), calls)


async def clipped(result: ToolResult, port: SessionPort, budget: Budget, calls: int) -> ToolResult:
    """The result, whole, and marked with how much of it the model is shown if that is not all."""
    text = result.text
    # The whole view is at least the floor, so this share is never too large, and it needs no tokenizer.
    if count_bytes(text) <= budget.result_share(port.view.bound(), calls):
        return result
    return replace(result, clip=await to_thread.run_sync(clip_length, text, await result_share(port, budget, calls)))
