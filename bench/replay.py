"""Replay real transcripts through the kernel and SQLite, with a model and tools that take no time.

It reports what is left, which is the runtime's own time for each step, folds included, and the size of the store.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import quantiles

import anyio

from bench.tables import markdown
from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel
from foldline.providers.scripted import as_message
from foldline.runtime import CheckpointRecorded, Limits, Media, ResultsPruned, ToolCall, count_tokens
from tests.support.replay import Replay


class Instant:
    name = "instant"

    def __init__(self, replay, window):
        self.replay, self.window, self.asked = replay, window, []

    async def limits(self):
        return Limits(self.window)

    async def generate(self, request, emit):
        self.asked.append(time.perf_counter())
        return as_message(self.replay.reply())


def payload(part):
    if isinstance(part, Media):
        return len(part.data)
    return len((part.name + part.arguments if isinstance(part, ToolCall) else getattr(part, "text", "")).encode())


async def measure(path, window):
    messages = read_transcript(path).messages
    model = Instant(replay := Replay(messages), window)
    agent = Agent(model, replay.instructions, replay.tools, summarizer=ExtractiveSummarizer())
    with tempfile.TemporaryDirectory(dir=".") as folder:
        async with RuntimeKernel(agent, store=Path(folder, "db")) as kernel:
            await replay.play(kernel, window)
            await kernel.search_history("s", "index everything")
            folds = sum(isinstance(e, CheckpointRecorded | ResultsPruned) for e in await kernel.read_events("s"))
        stored = sum(file.stat().st_size for file in Path(folder).iterdir())
    steps = quantiles([(after - before) * 1000 for before, after in pairwise(model.asked)], n=100, method="inclusive")
    ratio = stored / sum(payload(part) for message in messages for part in message.parts)
    return [path.stem, f"{window:,}", f"{len(model.asked):,}", str(folds), steps[49], steps[98], f"{ratio:.2f}x"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transcripts", nargs="+", type=Path)
    parser.add_argument("--windows", nargs="+", type=int, default=[32_000, 128_000])
    options = parser.parse_args()
    count_tokens("Load the tokenizer first.")
    rows = [anyio.run(measure, path, window) for path in options.transcripts for window in options.windows]
    print(markdown(["Transcript", "Window", "Steps", "Folds", "Step p50, ms", "p99", "Store / payload"], rows))


if __name__ == "__main__":
    main()
