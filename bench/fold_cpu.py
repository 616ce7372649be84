"""The CPU time of one fold on real transcripts, here and in another installation of Foldline.

Each transcript is imported a span at a time, and folded by hand after each, with a scripted summary. Only the fold is
timed, on all threads: until it returns, and until the indexing that it starts has ended too. The two installations take
turns, and each one's best round counts.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean

import anyio

from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from foldline.runtime import AssistantMessage, as_text, count_tokens

SUMMARY = (
    "## Goal\nWork.\n## Progress\nSome.\n## Key Decisions\nNone.\n## Next Steps\nMore.\n## Critical Context\nNone."
)


def spans(messages, tokens):
    span, size = [], 0
    for message in messages:
        if size >= tokens and isinstance(message, AssistantMessage):
            yield span
            span, size = [], 0
        span.append(message)
        size += count_tokens(as_text(message))
    yield span


async def until_idle():
    while True:
        began = time.process_time()
        await anyio.sleep(0.05)
        if time.process_time() - began < 0.001:
            return


async def milliseconds_per_fold(path, tokens):
    async def summarize(span):
        return SUMMARY

    agent, times = Agent(ScriptedProvider([], context_window=200_000), summarizer=summarize), []
    async with RuntimeKernel(agent, store=":memory:") as kernel:
        for span in spans(read_transcript(path).messages, tokens):
            await kernel.import_messages("s", span)
            started = time.process_time()
            if (await kernel.compact_session("s")).checkpoint_id:
                returned = time.process_time()
                await until_idle()
                times.append((returned - started, time.process_time() - started))
    return [1000 * mean(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.fold_cpu", description=__doc__)
    parser.add_argument("transcripts", nargs="+", type=Path)
    parser.add_argument("--against", metavar="PYTHON", help="the other installation's Python; without it, print JSON")
    parser.add_argument("--tokens", type=int, default=80_000, help="the size of a span")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not options.against:
        print(json.dumps([anyio.run(milliseconds_per_fold, path, options.tokens) for path in options.transcripts]))
        return
    from bench.tables import markdown  # The other installation runs this file by itself, without the package.

    command = [__file__, f"--tokens={options.tokens}", *options.transcripts]
    runs = [
        json.loads(subprocess.check_output([python, *command]))
        for _ in range(options.rounds)
        for python in (sys.executable, options.against)
    ]
    here, there = ([min(times) for times in zip(*runs[first::2], strict=True)] for first in (0, 1))
    labels = [*(path.stem for path in options.transcripts), "All"]
    rows = [[label] for label in labels]
    for column in 0, 1:
        ours, theirs = ([times[column] for times in side] for side in (here, there))
        for row, a, b in zip(rows, [*ours, sum(ours)], [*theirs, sum(theirs)], strict=True):
            row += [a, b, f"{a / b:.2f}x"]
    print(markdown(["Transcript", "Here, ms", "There", "Ratio", "With indexing: here", "There", "Ratio"], rows))


if __name__ == "__main__":
    main()
