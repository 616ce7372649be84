"""Writes a small store with every type of event: `python tests/kernel/make_stored_format.py NEW_FILE`.

It made `stored_format_1.sqlite`. Never make that file again: it stands for the stores that users already have.
"""

import sys

import anyio

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel, tool
from foldline.providers import ScriptedProvider
from foldline.runtime import CompactionPolicy, Media, NativeState, Opaque, ProviderError, Thinking, ToolCall, Usage


class Compacting(ScriptedProvider):
    async def compact(self, request, focus):
        return NativeState(self.name, '{"state":"opaque"}', 5), Usage(300, 5)


def track(order: str) -> str:
    """Track an order."""
    return f"{order} left 東京. " + "It is on its way. " * 60


@tool(needs_approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    return f"{order} is refunded."


def call(name, order):
    return ToolCall("c", name, f'{{"order":"{order}"}}')


async def make(path):
    script = [
        ProviderError("The cap is 200.", "max_tokens", max_output_tokens=200),
        [Thinking("Look it up.", data='{"signature":"s"}'), Opaque("shop", "{}"), call("track", "ORD_1")],
        ProviderError("Bad signature.", "thinking"),
        *(call("track", f"ORD_{n}") for n in range(2, 8)),
        ToolCall("c", "agent", '{"task":"Is it insured?"}'),
        "It is late, and insured.",
        call("refund", "ORD_1"),
        "Refunded.",
        call("refund", "ORD_2"),
    ]
    provider = Compacting(script, name="shop", context_window=8000, max_output_tokens=400)
    tools = [track, refund, Agent(ScriptedProvider(["Yes."]))]
    policy = CompactionPolicy(high_water=2400, low_water=1500, tail_tokens=0, native=True)
    async with RuntimeKernel(Agent(provider, "Serve.", tools, policy), store=path) as kernel:
        await kernel.pin("s", "Answer in English.")
        await kernel.unpin("s", await kernel.pin("s", "Be brief."))
        await kernel.steer("s", "It is urgent.")
        await kernel.process_turn("s", ["Where is it?", Media("image/png", b"picture")], turn_id="t1", context="Monday")
        await kernel.compact_session("s", summarize=lambda span: "")
        await kernel.compact_session("s", checkpoint_id="native")
        await kernel.fork_session("s", "fork")
        turn = await kernel.process_turn("s", "Refund it.", turn_id="t2")
        await kernel.approve("s", turn.pending_approvals[0].call_id)
        await kernel.resume_turn("s")
        await kernel.compact_session("s", summarize=ExtractiveSummarizer(), checkpoint_id="text")
        await kernel.process_turn("s", "And the next.", turn_id="t3")
        await kernel.search_history("s", "index")


if __name__ == "__main__":
    anyio.run(make, sys.argv[1])
