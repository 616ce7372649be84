"""A support agent whose large refunds wait for a person, who may answer days later and from another process.

python examples/support_agent.py ticket-7 "Order A100 arrived broken"
python examples/support_agent.py ticket-7 --approve APPROVAL_ID
"""

import argparse
import os

import anyio

from foldline.kernel import Agent, RuntimeKernel, ToolContext, ToolError, tool
from foldline.providers import from_name

ORDERS = {"A100": {"item": "kettle", "paid": 80}, "A101": {"item": "mug", "paid": 9}}


def find_order(context: ToolContext[dict], order_id: str) -> dict:
    """Look up an order."""
    if order_id not in context.deps:
        raise ToolError(f"This customer has no order {order_id}.")
    return context.deps[order_id]


@tool(needs_approval=lambda arguments: arguments["dollars"] > 20)
def refund(context: ToolContext[dict], order_id: str, dollars: int) -> str:
    """Refund some or all of an order."""
    if not 0 < dollars <= find_order(context, order_id)["paid"]:
        raise ToolError("A refund cannot be more than what was paid.")
    print(f"Refunded ${dollars} on {order_id}.")
    return "Refunded."


async def main(options):
    model = from_name(os.environ.get("FOLDLINE_MODEL", "openai:gpt-6-luna"), base_url=options.base_url)
    agent = Agent(model, "You help customers with their orders.", [find_order, refund])
    async with RuntimeKernel(agent, store="support.db") as kernel:
        if options.message:
            turn = await kernel.process_turn(options.ticket, options.message, deps=ORDERS)
        else:
            if options.approve:
                await kernel.approve(options.ticket, options.approve)
            else:
                await kernel.deny(options.ticket, options.deny, "A supervisor said no.")
            turn = await kernel.resume_turn(options.ticket, deps=ORDERS)
    print(turn.text)
    for asked in turn.pending_approvals:
        print(f"{asked.name} {asked.arguments} waits for --approve or --deny {asked.call_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("ticket")
    parser.add_argument("--base-url")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("message", nargs="?")
    action.add_argument("--approve")
    action.add_argument("--deny")
    anyio.run(main, parser.parse_args())
