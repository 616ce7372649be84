"""A loop of your own, over OpenAI Chat dicts, with Foldline's log, folds and recall. It needs no key."""

import json
from typing import Any

import anyio

from foldline.kernel import AttachedSession, RuntimeKernel

Json = dict[str, Any]

PARAMETERS = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [
    {"type": "function", "function": {"name": "track", "description": "Track an order.", "parameters": PARAMETERS}}
]


def track(order: str) -> str:
    return f"{order} left in parcel P-{order[1:]}77. " + "It passed through another depot. " * 25


async def complete(messages: list[Json], tools: list[Json]) -> Json:
    """Your model goes here. This stand-in tracks an order, or searches the history if it is asked again."""
    last = messages[-1]
    if last["role"] == "tool":
        return {
            "role": "assistant",
            "content": next(line for line in last["content"].splitlines() if "parcel" in line)[:100],
        }
    order = last["content"].split()[-1].strip("?")
    name, arguments = (
        ("search_history", {"query": order}) if "again" in last["content"] else ("track", {"order": order})
    )
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": order, "type": "function", "function": function}],
    }


async def take_turn(session: AttachedSession, text: str) -> str:
    await session.append({"role": "user", "content": text})
    while True:
        messages = await session.prepare()
        try:
            reply = await complete(messages, session.tools)
        except Exception as error:
            if await session.recover(error):
                continue
            raise
        await session.append(reply)
        calls = await session.open_calls()
        if not calls:
            return str(reply["content"])
        for call in calls:
            result = await session.recall(call.name, call.arguments) or track(**json.loads(call.arguments))
            await session.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def main() -> None:
    # With a file's path as the store, the session outlives the program.
    async with (
        RuntimeKernel(store=":memory:") as kernel,
        kernel.attach("s1", context_window=4000, tools=TOOLS) as session,
    ):
        await session.append({"role": "system", "content": "You track orders."})
        for number in range(1, 40):
            await take_turn(session, f"Where is A{number:03}?")
        print(await take_turn(session, "Tell me again: where was A003?"))
        for event in await kernel.read_events("s1"):
            if after := getattr(event, "tokens_after", 0):
                print(f"At event {event.seq}, the view was folded to {after:,} tokens.")
        print(
            f"The log has {len(await session.history())} messages, and the model sees {len(await session.prepare())}."
        )


if __name__ == "__main__":
    anyio.run(main)
