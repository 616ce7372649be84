"""What a provider's refusals, and its odd replies, say about its real limits."""

from __future__ import annotations

from msgspec.structs import replace

from .budget import Budget
from .errors import ProviderError
from .events import AssistantMessage, LimitLearned
from .provider import Request
from .view import View


def after_refusal(error: ProviderError, view: View, budget: Budget, request: Request) -> LimitLearned:
    """What is known once `request`, which was made from `view`, has been refused. It may be nothing new."""
    known, cap = view.state.learned, request.max_output_tokens
    match error.kind:
        case "context" | "input_plus_output" if error.window and error.window < budget.window:
            return replace(known, context_window=error.window)
        case "context" | "input_plus_output" if error.window:
            # The window was right, so the estimate was low. Reported usage will correct that, if there is any.
            reports_usage = view.state.usage.input_tokens > 0
            if not reports_usage and (real := error.prompt_tokens or 0) > view.tokens():
                return with_ceiling(known, budget, error.window * view.tokens() // real)
        case "exceeds_rate_allowance" if error.window and error.window < budget.window:
            return replace(known, ceiling=error.window)
        case "context" | "input_plus_output" | "exceeds_rate_allowance":
            return with_ceiling(known, budget, view.tokens() + (cap or 0) * (error.kind != "context"))
        case "bytes":
            return replace(known, max_bytes=max(min(view.weight, budget.max_bytes) * 4 // 5, budget.max_bytes // 32))
        case "max_tokens" if cap and cap > 256:
            stated = error.max_output_tokens or cap
            return replace(known, max_output_tokens=stated if stated < cap else cap // 2)
        case "tools_unsupported" if request.tools and view.state.agent and not view.state.agent.tools:
            return replace(known, refuses_tools=True)
    return known


def with_ceiling(known: LimitLearned, budget: Budget, tokens: int) -> LimitLearned:
    """An inference can be wrong, so no single one takes away more than seven eighths of the window."""
    return replace(known, ceiling=max(tokens, budget.window // 8, 512)) if tokens < budget.window else known


def stayed_flat(view: View, reply: AssistantMessage) -> bool:
    """Whether the request has grown since the last reply and the reported usage has not. It costs nothing."""
    anchor, reported = view.anchor, reply.usage.input_tokens
    if not anchor or view.overstates or reported < max(1024, anchor.tokens // 2):
        return False
    return reported - anchor.tokens < (view.text_bytes - anchor.text_bytes) // 12


def was_truncated(view: View, reply: AssistantMessage) -> bool:
    """Whether the server silently dropped a part of the request. The view should have been counted."""
    return stayed_flat(view, reply) and reply.usage.input_tokens < view.text_tokens() * 0.95


def window_that_cut(reply: AssistantMessage, request: Request, budget: Budget) -> int | None:
    """The window, if it was the window and not the output cap that cut this reply off."""
    output = reply.usage.output_tokens
    total = reply.usage.input_tokens + output
    if reply.finish not in ("window", "length"):
        return None
    if request.max_output_tokens != budget.max_output or total >= budget.window * 0.95:
        return budget.window
    # Some servers report a full window as a plain `length`. Windows are round numbers, and sums rarely are.
    if total >= 1024 and (total + 1) % 256 <= 2 and output != request.max_output_tokens and output % 256:
        return total
    return budget.window if reply.finish == "window" else None
