"""What a provider's refusals, and its odd replies, say about its real limits."""

from __future__ import annotations

from msgspec.structs import replace

from foldline.runtime.errors import ProviderError
from foldline.runtime.log.events import AssistantMessage, LimitLearned
from foldline.runtime.provider import Request
from foldline.runtime.view.view import View

from .budget import Budget

_SMALLEST_CEILING = 512
_SMALLEST_OUTPUT_CAP = 256
_SMALLEST_WINDOW = 1024  # No server truncates to less.
_ROUND = 256  # Windows and output caps are multiples of this.
_BYTES_THAT_ADD_A_TOKEN = 12  # Text that is added always adds a token for this many bytes, unless it is thrown away.
_NEARLY = 0.95  # Two tokenizers may differ by the rest.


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
        case "context":
            return with_ceiling(known, budget, view.tokens())
        case "input_plus_output" | "exceeds_rate_allowance":
            return with_ceiling(known, budget, view.tokens() + (cap or 0))
        case "bytes":
            a_fifth_less = min(view.total.bytes, budget.max_bytes) * 4 // 5
            return replace(known, max_bytes=max(a_fifth_less, budget.max_bytes // 32))
        case "max_tokens" if cap and cap > _SMALLEST_OUTPUT_CAP:
            stated = error.max_output_tokens or cap
            return replace(known, max_output_tokens=stated if stated < cap else cap // 2)
        case "tools_unsupported" if request.tools and view.state.agent and not view.state.agent.tools:
            return replace(known, refuses_tools=True)  # The only tools were the recall tools.
    return known


def with_ceiling(known: LimitLearned, budget: Budget, tokens: int) -> LimitLearned:
    """An inference can be wrong, so no single one takes away more than seven eighths of the window."""
    if tokens >= budget.window:
        return known
    return replace(known, ceiling=max(tokens, budget.window // 8, _SMALLEST_CEILING))


def may_be_truncated(view: View, reply: AssistantMessage) -> bool:
    """Whether reported usage has failed to grow with the request, or to pass a suspected limit. It costs nothing."""
    anchor, reported, suspected = view.anchor, reply.usage.input_tokens, view.state.learned.ceiling
    if view.overstates or reported < _SMALLEST_WINDOW:
        return False
    if suspected // 2 <= reported <= suspected < view.total.text_bytes:
        return True
    if not anchor or reported < anchor.tokens // 2:
        return False
    return reported - anchor.tokens < (view.total.text_bytes - anchor.text_bytes) // _BYTES_THAT_ADD_A_TOKEN


def after_truncation(view: View, reply: AssistantMessage) -> LimitLearned | None:
    """What is known if the server did drop a part of the request.

    A cache can make usage look flat too, so the limit stays a suspicion unless it is a round number or is met again.
    """
    known, reported, sent = view.state.learned, reply.usage.input_tokens, view.total.text_tokens()
    if reported >= sent * _NEARLY or sent <= known.ceiling:
        return None
    suspected = known.ceiling if reported <= known.ceiling else 0
    limit = max(view.anchor.tokens if view.anchor else 0, reported, suspected)
    if limit == known.ceiling or _is_round(limit):
        return replace(known, context_window=limit)
    return replace(known, ceiling=limit)


def _is_round(tokens: int) -> bool:
    """Windows are round numbers, give or take a token, and sums rarely are."""
    return tokens >= _SMALLEST_WINDOW and (tokens + 1) % _ROUND <= 2


def window_that_cut(reply: AssistantMessage, request: Request, budget: Budget) -> int | None:
    """The window, if it was the window and not the output cap that cut this reply off."""
    if reply.finish not in ("window", "length"):
        return None
    output = reply.usage.output_tokens
    total = reply.usage.input_tokens + output
    cap_was_lowered = request.max_output_tokens != budget.max_output
    if cap_was_lowered or total >= budget.window * _NEARLY:
        return budget.window
    # Some servers report a full window as a plain `length`.
    if _is_round(total) and output != request.max_output_tokens and output % _ROUND:
        return total
    return budget.window if reply.finish == "window" else None
