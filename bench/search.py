"""Measure search: how often it finds the evidence, and what it costs beside SQLite's FTS5. See docs/search.md."""

import argparse
import json
import random
import re
import sqlite3
import time
from contextlib import closing
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio

from bench.tables import markdown
from foldline.cli.transcripts import read_transcript
from foldline.kernel import Agent, RuntimeKernel
from foldline.providers import ScriptedProvider
from foldline.runtime import AssistantMessage, Message, Text, UserMessage
from foldline.runtime.view.text import plain_text

TOP = 10
SAMPLE = 300  # Names, and phrases, that are sought in each transcript.
_NAME = re.compile(r"[\w./-]*(?:[a-z][A-Z]|[A-Za-z]_\w|\w/\w|[A-Za-z]\d\d)[\w./-]*\w", re.ASCII)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fts5(texts, path=":memory:"):
    """Plain FTS5: the default tokenizer, and one transaction."""
    database = sqlite3.connect(path)
    with database:
        database.execute("CREATE VIRTUAL TABLE texts USING fts5(text)")
        database.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", texts.items())
    return database


def fts5_top(database, question):
    any_word = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", question))
    rows = database.execute("SELECT rowid FROM texts WHERE texts MATCH ? ORDER BY rank LIMIT ?", [any_word, TOP])
    return {seq for (seq,) in rows}


async def imported(kernel, session, messages):
    """Import the messages, and give the text of each by its `seq`."""
    await kernel.import_messages(session, messages)
    return {event.seq: plain_text(event) for event in await kernel.read_events(session) if isinstance(event, Message)}


async def answer(kernel, session, texts, questions):
    """For each question, the share of its evidence in the top ten: Foldline's, then FTS5's."""
    shares = []
    with closing(fts5(texts)) as database:
        for question, evidence in questions:
            ours = {hit.seq for hit in await kernel.search_history(session, question, TOP)}
            shares.append([len(top & evidence) / len(evidence) for top in (ours, fts5_top(database, question))])
    return shares


def joined(messages):
    """LoCoMo with long messages: a user's has 1 to 4 of its lines, and a reply 6 to 18. Also where each line went."""
    rng, long, homes = random.Random(1), [], []
    while len(homes) < len(messages):
        role, least, most = ("assistant", 6, 18) if len(long) % 2 else ("user", 1, 4)
        lines = messages[len(homes) : len(homes) + rng.randint(least, most)]
        homes += [len(long)] * len(lines)
        long.append({"role": role, "content": " ".join(line["content"] for line in lines)})
    return long, homes


async def locomo(kernel, conversation, long=False):
    messages, session = conversation["messages"], f"locomo-{conversation['conversation']}-{long}"
    messages, homes = joined(messages) if long else (messages, range(len(messages)))
    texts = await imported(kernel, session, messages)
    seqs = list(texts)[-len(messages) :]
    questions = [(q["question"], {seqs[homes[n]] for n in q["evidence"]}) for q in conversation["questions"]]
    return await answer(kernel, session, texts, [question for question in questions if question[1]])


async def questions(corpus):
    conversations = lines_of(corpus / "locomo-half.jsonl")
    sets = {"LoCoMo, tuned on": (conversations[:3], False), "LoCoMo, held out": (conversations[3:], False)}
    sets["LoCoMo, held out, in long messages"] = conversations[3:], True
    async with RuntimeKernel(store=":memory:") as kernel:
        results = {
            name: [share for conversation in some for share in await locomo(kernel, conversation, long)]
            for name, (some, long) in sets.items()
        }
        texts = await imported(kernel, "pi", read_transcript(corpus / "transcripts/pi-coding.jsonl").messages)
        asked = [(line["query"], set(line["evidence_seqs"])) for line in lines_of(corpus / "pi-queries.jsonl")]
        results["pi, tuned on"] = await answer(kernel, "pi", texts, asked)
    rows = []
    for name, shares in results.items():
        columns = list(zip(*shares, strict=True))
        found = [f"{sum(map(bool, column)) / len(shares):.1%}" for column in columns]
        rows.append([name, str(len(shares)), *found, *(f"{sum(column) / len(shares):.1%}" for column in columns)])
    print(markdown(["Set", "Questions", "Found", "Found by FTS5", "Share", "Share by FTS5"], rows))


async def names(corpus):
    """How often the first hit has a name, or a phrase of 3 to 6 words, that was picked at random."""
    rng, rows = random.Random(1), []
    async with RuntimeKernel(store=":memory:") as kernel:
        for path in sorted((corpus / "transcripts").iterdir()):
            texts = await imported(kernel, path.stem, read_transcript(path).messages)
            words = [text.split() for text in texts.values() if len(text.split()) > 6]
            spans = [(some, rng.randrange(len(some) - 6)) for some in rng.choices(words, k=SAMPLE)]
            phrases = [" ".join(some[start : start + rng.randint(3, 6)]) for some, start in spans]
            every_name = sorted({name for text in texts.values() for name in _NAME.findall(text) if len(name) < 200})
            rows.append([path.stem])
            for queries in rng.sample(every_name, min(SAMPLE, len(every_name))), phrases:
                found = []
                for query in filter(re.compile(r"\w").search, queries):
                    hits = await kernel.search_history(path.stem, query, 1)
                    found.append(bool(hits) and query.strip("\"'`") in " ".join(texts[hits[0].seq].split()))
                rows[-1].append(f"{sum(found) / len(found):.1%}")
    print(markdown(["Transcript", "Names", "Phrases"], rows))


def copies(texts):
    """The texts again and again, as messages. Each copy has numbers of its own, so that new words keep coming."""
    for copy in count():
        for role, text in texts:
            text = re.sub(r"\d{2,}", lambda number, copy=copy: f"{number[0]}{copy}", text) if copy else text
            yield (UserMessage if role == "user" else AssistantMessage)((Text(text),))


def transcript_texts(corpus):
    messages = [message for path in sorted(corpus.glob("transcripts/*")) for message in read_transcript(path).messages]
    return [("user" if isinstance(m, UserMessage) else "other", text) for m in messages if (text := plain_text(m))]


async def first_search(texts, megabytes):
    """Time the first search of so much text, while another session takes turns."""
    messages, size, source = [], 0, copies(texts)
    while size < megabytes * 1e6:
        messages.append(next(source))
        size += len(messages[-1].text.encode())
    agent, turns = Agent(ScriptedProvider(lambda request: "OK")), []

    async def take_turns():
        while True:
            began = time.perf_counter()
            await kernel.process_turn(f"other-{len(turns) // 20}", "Hello", agent=agent)
            turns.append(time.perf_counter() - began)
            await anyio.sleep(0.05)

    with TemporaryDirectory() as folder:
        began, cpu = time.perf_counter(), time.process_time()
        fts5({seq: message.text for seq, message in enumerate(messages)}, f"{folder}/fts5.db").close()
        plain, plain_cpu = time.perf_counter() - began, time.process_time() - cpu
        async with RuntimeKernel(store=f"{folder}/foldline.db") as kernel:
            await kernel.import_messages("s", messages)
            await kernel.process_turn("warm", "Hello", agent=agent)
            async with anyio.create_task_group() as group:
                group.start_soon(take_turns)
                began, cpu = time.perf_counter(), time.process_time()
                await kernel.search_history("s", "why did the build fail")
                first, first_cpu = time.perf_counter() - began, time.process_time() - cpu
                group.cancel_scope.cancel()
    ratios = [first / plain, first_cpu / plain_cpu, max(turns) / plain]
    row = [f"{megabytes} MB", f"{plain:.2f} s", *(f"{ratio:.2f}x" for ratio in ratios)]
    print(markdown(["Text", "FTS5", "First search", "Its CPU time", "Slowest other turn"], [row]))


async def growth(corpus, sizes):
    """The median CPU time of a search, in milliseconds, as one session grows. Its first message is a rare fact."""
    conversations = lines_of(corpus / "locomo-half.jsonl")
    source = copies([(message["role"], message["content"]) for some in conversations for message in some["messages"]])
    fact = "The spare key to the boathouse is under the anvil, tag KX_4471."
    kinds = {
        "A question": [question["question"] for question in conversations[0]["questions"][:30]],
        "A common phrase": ["sounds great", "thanks for the support", "my family"] * 5,
        "Common words, no such phrase": ["you to", "it and I", "great the"] * 5,
        "The rare fact": ["KX_4471", "where is the boathouse key?"] * 5,
    }
    rows = []
    with TemporaryDirectory() as folder:
        async with RuntimeKernel(store=f"{folder}/foldline.db") as kernel:
            length = await kernel.import_messages("s", [{"role": "user", "content": fact}])
            for size in sizes:
                while length < size:
                    more = [next(source) for _ in range(min(size - length, 50_000))]
                    length += await kernel.import_messages("s", more)
                for query in kinds["The rare fact"]:
                    assert (await kernel.search_history("s", query, TOP))[0].text == fact
                rows.append([f"{size:,}", *[median([await timed(kernel, q) for q in some]) for some in kinds.values()]])
    print(markdown(["Messages", *kinds], rows))


async def timed(kernel, query):
    began = time.process_time()
    await kernel.search_history("s", query, TOP)
    return 1000 * (time.process_time() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["questions", "names", "first", "growth"])
    parser.add_argument("corpus", type=Path, help="a folder with transcripts/, locomo-half.jsonl and pi-queries.jsonl")
    parser.add_argument("--megabytes", type=int, default=20, help="the size of the session, for `first`")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000, 100_000], help="messages, for `growth`")
    args = parser.parse_args()
    match args.measure:
        case "questions":
            anyio.run(questions, args.corpus)
        case "names":
            anyio.run(names, args.corpus)
        case "first":
            anyio.run(first_search, transcript_texts(args.corpus), args.megabytes)
        case "growth":
            anyio.run(growth, args.corpus, args.sizes)


if __name__ == "__main__":
    main()
