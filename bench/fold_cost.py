"""What a provider would charge for each transcript when it is folded at a mark, against keeping everything in view.

Prices are in units of one uncached input token. A request reads from the cache the messages that it shares with the
start of the request before it, and writes the rest. Requests for a summary are charged like any other.
"""

import argparse
from collections import Counter
from functools import cache
from itertools import takewhile
from pathlib import Path

import anyio

from bench.retention import SHORT_SUMMARY, arguments, calls_in, names, play, replayer, text_of
from bench.tables import markdown
from foldline.cli.transcripts import read_transcript
from foldline.kernel import RuntimeKernel
from foldline.runtime import AssistantMessage, CheckpointRecorded, CompactionPolicy, ResultsPruned, count_tokens
from foldline.runtime.log.normalize import mend_history

CACHE_READ, CACHE_WRITE, OUTPUT = 0.1, 1.25, 5
WINDOW = 2_000_000  # Large enough that nothing folds unless a mark says so.

tokens_in, names_in = cache(count_tokens), cache(names)


def cost_of(requests, replies, summary):
    cost, cached = OUTPUT * sum(tokens_in(text_of([reply])) for reply in replies), []
    for request in requests:
        blocks = [request.instructions + repr(request.tools), *(text_of([m]) for m in request.messages)]
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(cached, blocks, strict=False))))
        cost += CACHE_READ * sum(map(tokens_in, blocks[:shared])) + CACHE_WRITE * sum(map(tokens_in, blocks[shared:]))
        if request.purpose == "summary":
            cost += OUTPUT * tokens_in(summary)
        if request.purpose == "turn" or shared > 1:  # A summary of plain text has a prefix of its own.
            cached = blocks
    return cost


def names_in_view(requests, replies):
    """Of the names that each call takes from earlier messages, how many its own request showed."""
    counts, known = Counter(), set()
    for request, reply in zip((each for each in requests if each.purpose == "turn"), replies, strict=True):
        shown = set().union(*(names_in(text_of([message])) for message in request.messages))
        known |= shown
        used = known & names("\n".join(map(arguments, calls_in([reply]))))
        counts.update(used=len(used), shown=len(used & shown))
    return counts


async def measure(messages, mark, summary):
    policy = CompactionPolicy(soft_water=mark, high_water=mark) if mark else CompactionPolicy(automatic=False)
    agent, queue = replayer(messages, WINDOW, policy, summary=summary)
    async with RuntimeKernel(store=":memory:") as kernel:
        await play(kernel, agent, queue, WINDOW)
        events = await kernel.read_events("s")
    requests, replies = agent.provider.requests, [event for event in events if isinstance(event, AssistantMessage)]
    folds = sum(isinstance(event, CheckpointRecorded | ResultsPruned) for event in events)
    return names_in_view(requests, replies) + Counter(cost=cost_of(requests, replies, summary), folds=folds)


def row(label, mark, folded, kept):
    cost, shown = folded["cost"] / kept["cost"], folded["shown"] / max(folded["used"], 1)
    return [label, f"{mark:,}", str(folded["folds"]), f"{cost:.2f}x", f"{shown:.1%}"]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.fold_cost", description=__doc__)
    parser.add_argument("transcripts", nargs="+", type=Path)
    parser.add_argument("--marks", nargs="+", type=int, default=[48_000], help="fold at this many tokens")
    parser.add_argument("--summary-tokens", type=int, default=1000, help="the length of each scripted summary")
    options = parser.parse_args()
    summary = SHORT_SUMMARY + " word" * options.summary_tokens
    sessions = {path.stem: mend_history(read_transcript(path).messages) for path in options.transcripts}
    kept = {name: anyio.run(measure, messages, None, summary) for name, messages in sessions.items()}
    rows = []
    for mark in options.marks:
        folded = {name: anyio.run(measure, messages, mark, summary) for name, messages in sessions.items()}
        rows += [row(name, mark, folded[name], kept[name]) for name in sessions]
        rows.append(row("All", mark, sum(folded.values(), Counter()), sum(kept.values(), Counter())))
    print(markdown(["Transcript", "Mark", "Folds and prunes", "Cost", "Used names in view"], rows))


if __name__ == "__main__":
    main()
