"""A support desk that keeps email addresses out of its store, and whose large refunds wait for a supervisor.

The front desk hands refunds over to billing. The supervisor may answer days later, and may change the amount. Each
command is a process of its own, and all that it needs is in the session's log.

    python examples/support_agent.py ticket-7 "I am ann@example.com, and order A100 arrived broken"
    python examples/support_agent.py ticket-7 --approve APPROVAL_ID --dollars 50
"""

import argparse
import os
import re
from dataclasses import dataclass

import anyio

from foldline.kernel import (
    Agent,
    CallTool,
    FoldlineError,
    HookContext,
    Hooks,
    NotFound,
    RuntimeKernel,
    ToolContext,
    ToolError,
    Turn,
    tool,
)
from foldline.providers import from_name
from foldline.runtime import Provider, ToolCall, ToolResult

EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
LARGEST_UNASKED_REFUND = 20  # Dollars.


@dataclass
class Order:
    item: str
    paid: int
    email: str


Orders = dict[str, Order]
Desk = RuntimeKernel[Orders, str]

ORDERS = {"A100": Order("kettle", 80, "ann@example.com"), "A101": Order("mug", 9, "ann@example.com")}


def without_email(text: str) -> str:
    return EMAIL.sub("[email]", text)


class HideEmail(Hooks[Orders]):
    """Hooks run before anything is logged, so neither the store nor the model gets an address."""

    async def on_input(self, context: HookContext[Orders], text: str) -> str:
        return without_email(text)

    async def around_tool(self, context: HookContext[Orders], tool_call: ToolCall, call: CallTool) -> ToolResult:
        result = await call()  # If the tool raised, this has the error's text.
        return result.map_text(without_email)


def find_order(context: ToolContext[Orders], order_id: str) -> Order:
    """Look up an order."""
    if order_id not in context.deps:
        raise ToolError(f"This customer has no order {order_id}.")
    return context.deps[order_id]


def send_return_label(context: ToolContext[Orders], order_id: str) -> None:
    """Email the customer a label with which to send an order back."""
    # The mail server is always down here, to show what becomes of an error that quotes an address.
    raise ConnectionError(f"Could not deliver to {find_order(context, order_id).email}.")


@tool(needs_approval=lambda arguments: arguments["dollars"] > LARGEST_UNASKED_REFUND)
def refund(context: ToolContext[Orders], order_id: str, dollars: int) -> str:
    """Refund some or all of an order."""
    if not 0 < dollars <= find_order(context, order_id).paid:
        raise ToolError("A refund must be above 0, and no more than what was paid.")
    print(f"Refunded ${dollars} on {order_id}.")
    return "Refunded."


def front_desk(model: Provider) -> Agent[Orders, str]:
    billing: Agent[Orders, str] = Agent(
        model, "You settle refunds.", [find_order, refund], name="billing", description="Gives refunds."
    )
    return Agent(
        model,
        "You help customers with their orders.",
        [find_order, send_return_label],
        name="front_desk",
        hooks=[HideEmail()],  # It stays in force after the hand-off.
        handoffs=[billing],
    )


async def approve(desk: Desk, ticket: str, call_id: str, dollars: int | None) -> None:
    if dollars is None:
        return await desk.approve(ticket, call_id)
    for asked in (await desk.read_turn(ticket)).pending_approvals:
        if asked.call_id == call_id:
            return await desk.approve(ticket, call_id, {**asked.arguments, "dollars": dollars})
    raise NotFound(f"{ticket} has no call {call_id} that waits for approval.")


async def act(desk: Desk, options: argparse.Namespace) -> Turn[str]:
    if options.approve:
        await approve(desk, options.ticket, options.approve, options.dollars)
    elif options.deny:
        await desk.deny(options.ticket, options.deny, "A supervisor said no.")
    else:
        return await desk.process_turn(options.ticket, options.message, deps=ORDERS)
    return await desk.resume_turn(options.ticket, deps=ORDERS)


async def main(options: argparse.Namespace) -> None:
    model = from_name(os.environ.get("FOLDLINE_MODEL", "openai:gpt-6-luna"), base_url=options.base_url)
    async with RuntimeKernel(front_desk(model), store="support.db") as desk:
        turn = await act(desk, options)
    if turn.text:
        print(turn.text)
    for asked in turn.pending_approvals:
        print(f"{asked.name} {asked.arguments} waits for --approve or --deny {asked.call_id}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ticket")
    parser.add_argument("--base-url")
    parser.add_argument("--dollars", type=int, help="with --approve, the amount to refund in place of the model's")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("message", nargs="?")
    action.add_argument("--approve", metavar="APPROVAL_ID")
    action.add_argument("--deny", metavar="APPROVAL_ID")
    try:
        anyio.run(main, parser.parse_args())
    except FoldlineError as error:
        raise SystemExit(str(error)) from None
