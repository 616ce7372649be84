"""What to do when a provider refuses a request: one table, from a refusal to the remedies that are worth trying."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from foldline.runtime.errors import ErrorKind, ProviderError
from foldline.runtime.log.chain import has_media
from foldline.runtime.log.content import Opaque, Thinking
from foldline.runtime.log.events import AssistantMessage, Message, Withheld
from foldline.runtime.provider import Request
from foldline.runtime.view.view import View

from .budget import Budget

Remedy = Literal[
    "ask_again",  # The view has been folded since the request was made.
    "use_new_limit",  # The refusal has taught a limit, which the next request keeps to.
    "fold",
    "fold_on_suspicion",  # The refusal gave no reason, but the request is large. If this helps, its size is a limit.
    "fold_native_state",  # Replace the provider's own compaction, which it now refuses, by a summary.
    "halve_output_cap",
    "drop_thinking",
    "withhold_new_media",  # The files that the provider has not yet accepted.
    "withhold_all_media",
    "withhold_unanswered",  # What an earlier turn sent and the provider never accepted.
]

_SMALLER_INPUT: tuple[Remedy, ...] = ("ask_again", "fold", "use_new_limit")
_REMEDIES: dict[ErrorKind, tuple[Remedy, ...]] = {
    "context": _SMALLER_INPUT,
    "bytes": (*_SMALLER_INPUT, "halve_output_cap"),
    "input_plus_output": (*_SMALLER_INPUT, "halve_output_cap"),
    "exceeds_rate_allowance": (*_SMALLER_INPUT, "halve_output_cap"),
    "max_tokens": ("use_new_limit",),
    "tools_unsupported": ("use_new_limit",),
    "thinking": ("drop_thinking", "fold_native_state"),
    "bad_request": (
        "ask_again",
        "withhold_new_media",
        "withhold_all_media",
        "fold_on_suspicion",
        "withhold_unanswered",
        "drop_thinking",
    ),
}
_REPEATABLE: frozenset[Remedy] = frozenset({"ask_again", "fold", "halve_output_cap"})
_SMALLEST_CAP_TO_HALVE = 64


class Refusal(Struct, frozen=True, gc=False, kw_only=True):
    """All that the choice of a remedy depends on."""

    kind: ErrorKind
    folded_since: bool = False
    taught_a_limit: bool = False
    near_the_limit: bool = False  # A plain 400, for a request above the soft mark.
    output_cap: int = 0
    has_native_state: bool = False
    has_thinking: bool = False
    new_media: tuple[int, ...] = ()  # This and the next two are events' `seq`.
    all_media: tuple[int, ...] = ()
    unanswered: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, error: ProviderError, request: Request, asked_at: int, view: View, budget: Budget, taught_a_limit: bool
    ) -> Refusal:
        """`request` was made from `view` as it was after the event `asked_at`."""
        state, standing = view.state, view.state.standing()
        media = tuple(message.seq for message in view.messages if has_media(message))

        def is_suspect(message: Message) -> bool:
            """It went out in a turn that failed, and in no request that was answered. A plain reply is no suspect."""
            is_plain_reply = isinstance(message, AssistantMessage) and not message.calls
            sent_in_vain = bool(message.turn_id) and state.accepted < message.seq < state.failed_at
            return sent_in_vain and message.seq not in standing and not is_plain_reply

        return cls(
            kind=error.kind,
            folded_since=view.folded_at > asked_at,
            taught_a_limit=taught_a_limit,
            near_the_limit=error.status == 400 and view.tokens() > budget.marks.soft,
            output_cap=request.max_output_tokens or 0,
            has_native_state=request.native is not None,
            has_thinking=any(isinstance(part, Thinking | Opaque) for each in request.messages for part in each.parts),
            new_media=tuple(seq for seq in media if seq > state.accepted),
            all_media=media,
            unanswered=tuple(message.seq for message in view.messages if is_suspect(message)),
        )


def has_remedies(kind: ErrorKind) -> bool:
    return kind in _REMEDIES


def remedies_for(refusal: Refusal, tried: Collection[Remedy] = ()) -> list[Remedy]:
    """The remedies that might help, best first. With none, the turn fails. `tried` are those used in this step."""
    applies: dict[Remedy, object] = {
        "ask_again": refusal.folded_since,
        "use_new_limit": refusal.taught_a_limit,
        "fold": True,
        "fold_on_suspicion": refusal.near_the_limit,
        "fold_native_state": refusal.has_native_state,
        "halve_output_cap": refusal.output_cap > _SMALLEST_CAP_TO_HALVE,
        "drop_thinking": refusal.kind == "thinking" or refusal.has_thinking,
        "withhold_new_media": refusal.new_media,
        "withhold_all_media": refusal.all_media != refusal.new_media,
        "withhold_unanswered": refusal.unanswered,
    }
    # An output cap can be too high by several halvings, and each refusal teaches the next.
    repeatable = _REPEATABLE | {"use_new_limit"} if refusal.kind == "max_tokens" else _REPEATABLE
    return [
        remedy
        for remedy in _REMEDIES.get(refusal.kind, ())
        if applies[remedy] and (remedy in repeatable or remedy not in tried)
    ]


def withholding(remedy: Remedy, refusal: Refusal, already: Withheld) -> Withheld:
    """The event that carries out one of the `withhold_` remedies."""
    if remedy == "withhold_unanswered":
        return Withheld(already.media, (*already.messages, *refusal.unanswered))
    media = refusal.new_media if remedy == "withhold_new_media" else refusal.all_media
    return Withheld((*already.media, *media), already.messages)
