"""Ask a real model to summarize the opening of each transcript, with default settings, and say what came of it.

It is meant for a small local model, which is slow and keeps to a form badly, so it is no part of the tests.
"""

import argparse
import time
from pathlib import Path

import anyio
from msgspec.structs import replace

from bench.tables import markdown
from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import OpenAIChat
from foldline.runtime import Text, Thinking, as_text
from foldline.runtime.log.normalize import mend_history

LONGEST_TEXT = 600  # Characters. One file that was read would otherwise be the whole opening.


class Recording(OpenAIChat):
    """Keeps each reply, so that a refused one can be read."""

    replies = ()

    async def generate(self, request, emit):
        self.replies += (await super().generate(request, emit),)
        return self.replies[-1]


def opening(path, characters):
    """The first messages of a transcript, without its system prompt and its thinking."""
    taken = []
    for message in mend_history(read_transcript(path).messages):
        if getattr(message, "kind", "") != "system" and characters > 0:
            parts = (Text(p.text[:LONGEST_TEXT]) if isinstance(p, Text) else p for p in message.parts)
            taken.append(replace(message, parts=tuple(part for part in parts if not isinstance(part, Thinking))))
            characters -= len(as_text(taken[-1]))
    return mend_history(taken)


async def summarize(path, options):
    provider = Recording(options.model, base_url=options.url)
    async with RuntimeKernel(Agent(provider), store=":memory:") as kernel:
        await kernel.import_messages("s", opening(path, options.characters))
        started = time.monotonic()
        outcome = await kernel.compact_session("s")
        seconds = time.monotonic() - started
    for number, reply in enumerate(provider.replies, 1):
        print(f"--- {path.stem}, reply {number} ({reply.finish})\n{reply.text}")
    print(f"--- {outcome}\n", flush=True)
    verdict = "accepted" if outcome.checkpoint_id else f"refused: {outcome.reason}"
    return [path.stem, f"{outcome.tokens_before:,}", str(len(provider.replies)), seconds, verdict]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.local_summary", description=__doc__)
    parser.add_argument("url", help="the base URL of an OpenAI-compatible server, ending in /v1")
    parser.add_argument("transcripts", nargs="+", type=Path)
    parser.add_argument("--model", default="smol")
    parser.add_argument("--characters", type=int, default=4000, help="how much of each transcript to take")
    options = parser.parse_args()
    rows = [anyio.run(summarize, path, options) for path in options.transcripts]
    print(markdown(["Conversation", "Tokens", "Attempts", "Seconds", "Summary"], rows))


if __name__ == "__main__":
    main()
