"""Chooses what a fold of a live view covers, and how much room its checkpoint gets."""

from __future__ import annotations

from itertools import accumulate

from msgspec import Struct

from foldline.runtime.ledger.share import MAX_CHECKPOINT_TOKENS
from foldline.runtime.log.events import AssistantMessage, ToolResult
from foldline.runtime.sizing.size import Size, size_of, size_of_setup
from foldline.runtime.view.view import View

from .budget import Budget
from .prefix import safe_cuts

FRAME_TOKENS = 64  # The checkpoint's own wording.
_TOKEN_BYTES = 7  # What a token of prose weighs on the wire, rounded up.


class Cut(Struct, frozen=True, gc=False, kw_only=True):
    """Sizes are by the local tokenizer, apart from `before`."""

    boundary: int
    new_messages: int  # How many of the covered messages no checkpoint has covered before.
    shown: int  # How many of the view's messages are covered, or 0 if they are not its first ones.
    shown_tokens: int
    before: int
    kept: int  # The request after the fold, without its checkpoint.
    room: int  # What the checkpoint's text should take.
    limit: int  # What the request may come to, for the fold to be worth making.
    gain: int  # What a fold would save if its checkpoint were empty.
    soft: int
    after_pruning: int | None  # Set if pruning alone would reach the low mark.


def choose_cut(view: View, budget: Budget, tail: int) -> Cut:
    """Keep as much of `tail` as the low mark allows. The view should have been counted."""
    before, estimate = view.tokens(), view.estimate()
    denser = max(before / estimate, 1)

    def load(size: Size) -> int:
        return budget.load(int(size.tokens() * denser), size.bytes)

    own_tools = view.state.agent.tools if view.state.agent else ()
    setup = size_of_setup(view.instructions, view.tools_with_recall(own_tools))
    standing_sizes = view.standing_sizes()
    floor = sum(map(load, [setup, *standing_sizes])) + FRAME_TOKENS
    low, soft, high = budget.marks_above(floor)
    room = min(max((low - floor) // 2, low - floor - tail, min((soft - floor) // 2, 600)), MAX_CHECKPOINT_TOKENS)

    # A checkpoint covers a prefix of the log, and the view's order is not always the log's.
    standing, folded = view.state.standing(), view.checkpoint.coverage.boundary if view.checkpoint else 0
    entries = zip(view.messages, view.sizes, strict=True)
    fresh = sorted((entry for entry in entries if entry[0].seq > folded), key=lambda entry: entry[0].seq)
    costs = [0 if message.seq in standing else load(size) for message, size in fresh]
    left = [*accumulate(reversed(costs), initial=0)][::-1]  # What stays, for each place to cut.
    cuts = [0, *safe_cuts(message for message, _ in fresh)]
    count = next((cut for cut in cuts if left[cut] <= min(tail, low - floor - room)), cuts[-1])

    # Results that the model asked for and has not seen are worth more than the low mark.
    replied = next((at for at in range(count - 1, -1, -1) if fresh[at][0].seq == view.state.replied), None)
    if replied is not None and any(isinstance(message, ToolResult) for message, _ in fresh[replied:]):
        earlier = max(cut for cut in cuts if cut <= replied)
        count = earlier if floor + room + left[earlier] <= soft else count
    boundary = fresh[count][0].seq - 1 if count < len(fresh) else view.head

    staying = [size for message, size in fresh[count:] if message.seq not in standing]
    kept = sum(size.tokens() for size in (setup, *standing_sizes, *staying))
    covered = [message.seq <= boundary for message in view.messages]
    shown = sum(covered) if covered == sorted(covered, reverse=True) else 0
    if shown and isinstance(last := view.messages[shown - 1], AssistantMessage) and last.calls:
        shown = 0

    shorter = zip(view.after_pruning(boundary), view.messages, view.sizes, strict=True)
    pruned = [setup, *(size if new is old else size_of(new) for new, old, size in shorter)]
    after_pruning = estimate - sum(size.tokens() for size in (view.setup, *view.sizes)) + sum(map(Size.tokens, pruned))
    weight = sum(size.bytes for size in pruned)
    enough = budget.load(int(after_pruning * denser), weight) <= low and weight < view.bytes

    # An image can be heavy in bytes and light in tokens, so either kind of gain counts.
    sheds_bytes = budget.load(before, view.bytes) > before
    room = int(room / max(denser, _TOKEN_BYTES * budget.usable / budget.max_bytes))
    most = max(high if sheds_bytes else 0, min(before, estimate) - 1)
    return Cut(
        boundary=boundary,
        new_messages=sum(message.seq not in standing for message, _ in fresh[:count]),
        shown=shown,
        shown_tokens=before - int(sum(size.tokens() for size in view.sizes[shown:]) * min(before / estimate, 1)),
        before=before,
        kept=kept,
        room=max(min(room, (most - kept - FRAME_TOKENS) * 2 // 3), 0),
        limit=min(most, max(int(soft / denser), kept + FRAME_TOKENS + room)),
        gain=most - kept - FRAME_TOKENS,
        soft=int(soft / denser),
        after_pruning=after_pruning if enough else None,
    )
