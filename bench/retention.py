"""Fold transcripts through the kernel, and count the user's requests and the reused names that each fold keeps.

The model's summary is a few words, so all that is kept is the ledger's doing. See docs/recall.md.
"""

import argparse
import json
import re
from collections import Counter, deque
from itertools import pairwise, takewhile
from pathlib import Path

import anyio

from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel, Tool
from foldline.providers import ScriptedProvider
from foldline.runtime import (
    AssistantMessage,
    CheckpointRecorded,
    CompactionPolicy,
    Message,
    ResultsPruned,
    Text,
    ToolResult,
    ToolSpec,
    UserMessage,
)
from foldline.runtime.compaction.prompt import HEADINGS
from foldline.runtime.log.normalize import mend_history

CALLS = 30  # A name is reused if one of this many calls after a fold has it.
SHORT_REQUEST = 600  # Characters.
SHORT_SUMMARY = "\n".join(f"## {heading}\nAs before." for heading in HEADINGS)

# On purpose, nothing here is shared with the ledger's own extractor.
_RUN = re.compile(r"[\w./@-]+", re.ASCII)
_EXTENSIONS = "c|cpp|css|csv|go|h|html|java|js|json|jsonl|jsx|md|pdf|png|py|rb|rs|sh|sql|toml|ts|tsx|txt|xml|yaml|yml"
_PATH = re.compile(rf".*\w\.({_EXTENSIONS})|.*/.*\w\.[a-z]+|\.{{0,2}}/.+|.+/.+/.+")
_WORD = re.compile(r"\w+", re.ASCII)
_IDENTIFIER = re.compile(r"[A-Za-z0-9]_[A-Za-z0-9]|[a-z][A-Z]|[A-Za-z]\d|\d[A-Z]|\d{5}")


def names(text):
    """Paths and file names, whole, and words with an underscore, an inner capital, a digit, or five digits."""
    paths = {path for run in _RUN.findall(text) if _PATH.fullmatch(path := run.rstrip("./-").lstrip("-"))}
    return {name for name in paths | set(filter(_IDENTIFIER.search, _WORD.findall(text))) if 4 <= len(name) <= 200}


def has(text, name):
    """Whether `text` has the name, other than inside a longer word."""
    return name in text and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.ASCII))


def _values(value):
    if isinstance(value, dict | list):
        return "\n".join(map(_values, value.values() if isinstance(value, dict) else value))
    return str(value)


def arguments(call):
    try:
        return _values(json.loads(call.arguments))
    except ValueError:
        return call.arguments


def calls_in(messages):
    return [call for message in messages if isinstance(message, AssistantMessage) for call in message.calls]


def text_of(messages):
    return "\n".join(text for m in messages for text in (m.text, *map(arguments, calls_in([m]))))


def short_requests(messages):
    said = (m.text.strip() for m in messages if isinstance(m, UserMessage) and m.kind in ("request", "steer"))
    return {text for text in said if 0 < len(text) <= SHORT_REQUEST}


class Scorer:
    """Folds must come in order. Search runs in a session that holds the folded messages and none that came later."""

    def __init__(self, kernel, messages, show_misses):
        self.kernel, self.messages, self.show_misses = kernel, messages, show_misses
        self.covered, self.known, self.past = 0, set(), f"past-{id(self)}"

    async def score(self, covered, resumed, places):
        """The first `covered` messages are folded, and work goes on after `resumed`. `places` are texts to look in."""
        fresh, self.covered = self.messages[self.covered : covered], covered
        self.known |= names(text_of(fresh))
        await self.kernel.import_messages(self.past, fresh)
        reused = self.known & names("\n".join(map(arguments, calls_in(self.messages[resumed:])[:CALLS])))
        requests, latest = short_requests(self.messages[:covered]), short_requests(fresh)
        counts = Counter(folds=1, names=len(reused), requests=len(requests), latest=len(latest))
        counts["length"] = len(places["checkpoint"])
        counts["verbatim"] = sum(request in places["view"] for request in requests)
        counts["of latest"] = sum(request in places["view"] for request in latest)
        for name in sorted(reused):
            hits = await self.kernel.search_history(self.past, name, limit=5)
            for place, text in (places | {"search": "\n".join(hit.text for hit in hits)}).items():
                counts[place] += (found := has(text, name))
                if not found and place == self.show_misses:
                    print(f"after message {covered}: {name}")
        return counts


def seen(context):
    return {"checkpoint": context.messages[0].text, "view": text_of(context.messages)}


def replayer(messages, window, policy, summarizer=None, summary=SHORT_SUMMARY):
    """An agent that says and finds what the transcript did, and the queue that it takes the transcript from."""
    queue, results = deque(messages), {}

    def script(request):
        if request.purpose == "summary":
            return summary
        if not queue or isinstance(queue[0], UserMessage):
            return "(Interrupted.)"
        reply = queue.popleft()
        while queue and isinstance(queue[0], ToolResult):
            result = queue.popleft()
            results[result.call_id] = result.parts
        return list(reply.parts) or "(Nothing.)"

    async def recorded(context):
        return list(results[context.call_id]) or ""

    specs = [ToolSpec(name, "", '{"type":"object"}') for name in sorted({call.name for call in calls_in(messages)})]
    tools = [Tool(spec, recorded, lambda _: {}, "context") for spec in specs]
    provider = ScriptedProvider(script, context_window=window)
    return Agent(provider, "Work.", tools, policy, summarizer, max_steps=len(messages)), queue


def agent_for(messages, window, options):
    # With one mark, no fold runs beside a reply, so every run folds at the same places.
    policy = CompactionPolicy(high_water=CompactionPolicy().soft_water, tail_tokens=options.tail)
    return replayer(messages, window, policy, ExtractiveSummarizer() if options.extractive else None)


async def play(kernel, agent, queue, window):
    """Take the session "s" through all of a `replayer`'s queue."""
    while queue:
        parts = queue.popleft().parts if isinstance(queue[0], UserMessage) else ()
        text = "\n".join(part.text for part in parts if isinstance(part, Text)).strip()
        if queue and isinstance(queue[0], UserMessage):
            await kernel.import_messages("s", [UserMessage((Text(text[:window] or "Go on."),))])
        else:  # A request is never folded, so one that is longer than a small window is cut.
            await kernel.process_turn("s", text[:window] or "Go on.", agent=agent)


async def replay(kernel, messages, window, options):
    agent, queue = agent_for(messages, window, options)
    await play(kernel, agent, queue, window)
    events = await kernel.read_events("s")
    logged = [event for event in events if isinstance(event, Message)]
    scorer, counts = Scorer(kernel, logged, options.misses), Counter()
    for event in events:
        counts["prunes"] += isinstance(event, ResultsPruned)
        if isinstance(event, CheckpointRecorded):
            covered, resumed = (
                sum(message.seq <= seq for message in logged) for seq in (event.checkpoint.coverage.boundary, event.seq)
            )
            counts.update(await scorer.score(covered, resumed, seen(await kernel.read_context("s", at=event.seq))))
    counts.update(repetition([each for each in agent.provider.requests if each.purpose == "turn"], events))
    return counts


def repetition(requests, events):
    """How much of each request, as the bytes of its settings and its messages' parts, repeats the one before."""
    counts = Counter()
    resets = [event.seq for event in events if isinstance(event, CheckpointRecorded | ResultsPruned)]
    asked = [event.asked_at for event in events if isinstance(event, AssistantMessage)]
    blocks = (
        [repr((request.instructions, request.tools)).encode(), *(repr(m.parts).encode() for m in request.messages)]
        for request in requests
    )
    for (before, then), (after, now) in pairwise(zip(blocks, asked, strict=True)):
        shared = [old for old, _ in takewhile(lambda pair: pair[0] == pair[1], zip(before, after, strict=False))]
        counts.update(bytes=sum(map(len, after)), repeated=sum(map(len, shared)))
        if not any(then < seq <= now for seq in resets):
            counts.update(steps=1, extend=len(shared) == len(before))
    return counts


async def fold_at(kernel, messages, places, options):
    """Import the messages up to each place, and fold there by hand. A place may come with a recorded summary."""
    agent, _ = agent_for(messages, 200_000, options)
    scorer, counts, done = Scorer(kernel, messages, options.misses), Counter(), 0
    for place, recorded in places:
        await kernel.import_messages("s", messages[done:place])
        done = place
        if (await kernel.compact_session("s", agent=agent)).checkpoint_id:
            context = await kernel.read_context("s")
            texts = seen(context)
            if recorded:
                texts["recorded"] = recorded
            counts.update(await scorer.score(place, place, texts))
    return counts


def every(messages, step):
    """A place before the reply that makes every `step`th call."""
    made = [n for n, message in enumerate(messages) for _ in calls_in([message])]
    return [(place, None) for place in dict.fromkeys(made[step::step])]


# Each column, with the count that it is a share of.
SHARES = {"verbatim": "requests", "of latest": "latest"}
SHARES |= dict.fromkeys(["checkpoint", "view", "search", "recorded"], "names")
SHARES |= {"repeated": "bytes", "extend": "steps"}


def row(label, counts):
    shares = (f"{counts[of] / counts[per]:.1%}" if of in counts and counts[per] else "-" for of, per in SHARES.items())
    length = counts["length"] // max(counts["folds"], 1)
    cells = (counts["folds"], counts["prunes"], length, counts["requests"], counts["names"], *shares)
    print(f"{label[:20]:20}", *(f"{cell:>10}" for cell in cells))


async def table(title, measure, cases, options):
    print(
        f"\n{title}\n{'':20}", *(f"{name:>10}" for name in ("folds", "prunes", "length", "requests", "names", *SHARES))
    )
    total = Counter()
    for label, case in cases.items():
        async with RuntimeKernel(store=":memory:") as kernel:
            counts = await measure(kernel, *case, options)
        row(label, counts)
        total.update(counts)
    if len(cases) > 1:
        row("all", total)


async def main(options):
    transcripts = {path.stem: read_transcript(path) for path in options.files}
    mended = {name: mend_history(transcript.messages) for name, transcript in transcripts.items()}
    for window in options.windows:
        cases = {name: (messages, window) for name, messages in mended.items()}
        await table(f"Replayed at a window of {window:,}", replay, cases, options)
    cases = {name: (messages, every(messages, options.every)) for name, messages in mended.items()}
    await table(f"Folded by hand every {options.every} calls, at a window of 200,000", fold_at, cases, options)
    cases = {
        name: (transcript.messages, [(summary.covers, summary.text) for summary in transcript.summaries])
        for name, transcript in transcripts.items()
        if transcript.summaries
    }
    if cases:
        await table("Folded by hand where the transcript's own program folded", fold_at, cases, options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="transcripts, in any format that `foldline import` reads")
    parser.add_argument("--windows", nargs="*", type=int, default=[128_000, 32_000, 8000])
    parser.add_argument("--tail", type=int, default=0, help="the policy's tail_tokens")
    parser.add_argument("--extractive", action="store_true", help="fold with ExtractiveSummarizer")
    parser.add_argument("--every", type=int, default=20, help="calls between the folds that are made by hand")
    parser.add_argument("--misses", choices=["checkpoint", "view", "search"], help="list the names not found there")
    anyio.run(main, parser.parse_args())
