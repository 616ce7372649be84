"""Compaction inside a loop of your own, over OpenAI Chat dicts, with no kernel and no store."""

import anyio

from foldline.kernel import ExtractiveSummarizer
from foldline.runtime import (
    apply_history_compact,
    estimate_next_request_tokens,
    exceeds_high_water,
    from_chat,
    plan_history_compaction,
    to_chat,
)

WINDOW = 4000


def complete(messages):
    """Your model goes here. This stand-in only talks at length."""
    return {"role": "assistant", "content": f"I was shown {len(messages)} messages. " + "And so on. " * 60}


async def main():
    log, checkpoint = [], None  # Keep both. The log only grows.
    for number in range(1, 41):
        log += from_chat([{"role": "user", "content": f"Tell me about order A{number:03}."}])
        view = apply_history_compact(log, checkpoint).events
        if exceeds_high_water(estimate_next_request_tokens(view), WINDOW):
            plan = await plan_history_compaction(
                log, summarize=ExtractiveSummarizer(), phase="pre_turn", head_anchor=log[-1], previous=checkpoint
            )
            view, checkpoint = plan.events, plan.checkpoint or checkpoint
            print(f"Turn {number}: {plan.decision}, from {plan.tokens_before:,} to {plan.tokens_after:,} tokens")
        log += from_chat([complete(to_chat(view))])
    print(f"The log has {len(log)} messages, and the model last saw {len(view)}.")


if __name__ == "__main__":
    anyio.run(main)
