"""What a provider's refusals, and its odd replies, say about its real limits."""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.events import AssistantMessage, LimitLearned
from foldline.runtime.provider import Request
from foldline.runtime.view.view import View

from .budget import Budget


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
            return replace(known, max_bytes=max(min(view.bytes, budget.max_bytes) * 4 // 5, budget.max_bytes // 32))
        case "max_tokens" if cap and cap > 256:
            stated = error.max_output_tokens or cap
            return replace(known, max_output_tokens=stated if stated < cap else cap // 2)
        case "tools_unsupported" if request.tools and view.state.agent and not view.state.agent.tools:
            return replace(known, refuses_tools=True)
    return known


def with_ceiling(known: LimitLearned, budget: Budget, tokens: int) -> LimitLearned:
    """An inference can be wrong, so no single one takes away more than seven eighths of the window."""
    return replace(known, ceiling=max(tokens, budget.window // 8, 512)) if tokens < budget.window else known


def may_be_truncated(view: View, reply: AssistantMessage) -> bool:
    """Whether reported usage has failed to grow with the request, or to pass a suspected limit. It costs nothing."""
    anchor, reported, suspected = view.anchor, reply.usage.input_tokens, view.state.learned.ceiling
    if view.overstates or reported < 1024:
        return False
    if suspected // 2 <= reported <= suspected < view.text_bytes:
        return True
    if not anchor or reported < anchor.tokens // 2:
        return False
    return reported - anchor.tokens < (view.text_bytes - anchor.text_bytes) // 12


def after_truncation(view: View, reply: AssistantMessage) -> LimitLearned | None:
    """What is known if the server did drop a part of the request. The view should have been counted.

    A cache can make usage look flat too, so the limit stays a suspicion unless it is a round number or is met again.
    """
    known, reported = view.state.learned, reply.usage.input_tokens
    if reported >= view.text_tokens() * 0.95 or view.text_tokens() <= known.ceiling:
        return None
    most = max(view.anchor.tokens if view.anchor else 0, reported, known.ceiling * (reported <= known.ceiling))
    if most == known.ceiling or _is_round(most):
        return replace(known, context_window=most)
    return replace(known, ceiling=most)


def _is_round(tokens: int) -> bool:
    """Windows are round numbers, give or take a token, and sums rarely are."""
    return tokens >= 1024 and (tokens + 1) % 256 <= 2


def window_that_cut(reply: AssistantMessage, request: Request, budget: Budget) -> int | None:
    """The window, if it was the window and not the output cap that cut this reply off."""
    output = reply.usage.output_tokens
    total = reply.usage.input_tokens + output
    if reply.finish not in ("window", "length"):
        return None
    if request.max_output_tokens != budget.max_output or total >= budget.window * 0.95:
        return budget.window
    # Some servers report a full window as a plain `length`.
    if _is_round(total) and output != request.max_output_tokens and output % 256:
        return total
    return budget.window if reply.finish == "window" else None
