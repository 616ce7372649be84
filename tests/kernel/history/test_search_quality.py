"""Search on real conversations, with the measures of bench/search.py."""

import json

import pytest

from foldline.cli.transcripts import read_transcript
from foldline.kernel import RuntimeKernel

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def top_ten(kernel, session, question):
    return {hit.seq for hit in await kernel.search_history(session, question, 10)}


@pytest.mark.slow
async def test_most_of_the_evidence_for_locomos_questions_is_in_the_top_ten(corpus):
    shares = []
    async with RuntimeKernel(store=":memory:") as kernel:
        for conversation in lines_of(corpus / "locomo-half.jsonl"):
            session, messages = str(conversation["conversation"]), conversation["messages"]
            first = await kernel.import_messages(session, messages) - len(messages) + 1
            for asked in conversation["questions"]:
                evidence = {first + place for place in asked["evidence"]}
                shares.append(len(evidence & await top_ten(kernel, session, asked["question"])) / len(evidence))
    assert sum(shares) / len(shares) >= 0.70


async def test_most_questions_about_a_coding_session_are_answered_in_the_top_ten(corpus):
    async with RuntimeKernel(store=":memory:") as kernel:
        await kernel.import_messages("s", read_transcript(corpus / "transcripts/pi-coding.jsonl").messages)
        found = [
            not (await top_ten(kernel, "s", asked["query"])).isdisjoint(asked["evidence_seqs"])
            for asked in lines_of(corpus / "pi-queries.jsonl")
        ]
    assert sum(found) >= 19
