"""Whole sessions through the kernel, over real HTTP, against fakes that refuse what the real APIs refuse."""

import itertools
import json
import random

import pytest

from foldline.kernel import Agent, ExtractiveSummarizer, RuntimeKernel, TurnFailed
from foldline.runtime import (
    CheckpointRecorded,
    CompactionPolicy,
    LimitLearned,
    Media,
    ResultsPruned,
    Thinking,
    ThinkingDropped,
    ToolCall,
)
from support.fake_anthropic import FakeAnthropic
from support.fake_calls import CALL, assistant
from support.fake_chat import FakeChat
from support.fake_responses import FakeResponses
from support.fake_server import Cut, Refusal, Response, weigh

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
signing = pytest.mark.parametrize("server", [FakeResponses, FakeAnthropic])
NATIVE = CompactionPolicy(native=True)
SUMMARY = "## Goal\nTalk.\n## Progress\nSome.\n## Key Decisions\nNone.\n## Next Steps\nMore.\n## Critical Context\nNo."
WORDS = ["river", "stone", "cloud", "field", "light", "house", "road", "wind", "tree", "boat", "hill", "rain"]


def filler(tokens, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))


def lookup(query: str) -> str:
    """Look something up."""
    return f"Found {query}: {filler(400)}"


def history(body):
    return body.get("messages") or body["input"]


def thinker(body):
    """Thinks before each reply. It calls a tool when told to, and summarizes when asked."""
    last = json.dumps(history(body)[-1])
    if "## Next Steps" in last and "Use at most" in last:
        return SUMMARY
    thought = Thinking(f"Private thought {len(history(body))}.")
    if "Look it up" in last:
        return [thought, CALL]
    if "What was the vault code" in last:
        return [thought, ToolCall("call_2", "search_history", '{"query":"vault code"}')]
    return [thought, "Done."]


def replayed_thoughts(body):
    return json.dumps(history(body)).count("Private thought")


def running(agent=None, store=":memory:"):
    return RuntimeKernel(agent, store=store)


async def logged(kernel, kind):
    return [event for event in await kernel.read_events("s") if isinstance(event, kind)]


async def talk(kernel, turns, agent=None, *, tokens=200, ask="Look it up."):
    for at in range(turns):
        turn = await kernel.process_turn("s", f"{filler(tokens, at)}. {ask}", agent=agent)
        assert turn.status == "completed"


async def test_a_session_crosses_three_apis_and_two_native_folds_and_can_recall_its_first_turn(tmp_path):
    def recaller(body):
        last = history(body)[-1]
        return last["content"] if last["role"] == "tool" else thinker(body)

    with (
        FakeResponses(thinker, window=20_000) as openai,
        FakeAnthropic(thinker, window=20_000) as claude,
        FakeChat(recaller, window=3000) as small,
    ):
        agents = [Agent(fake.provider(), "Be brief.", [lookup], NATIVE) for fake in (openai, claude, small)]
        async with running(store=tmp_path / "log.db") as kernel:
            fact = f"{filler(300)}. The vault code is heron-4471. {filler(300)}"
            await kernel.process_turn("s", fact, agent=agents[0])
            for agent in agents[:2]:
                await talk(kernel, 5, agent)
                assert (await kernel.compact_session("s", agent=agent)).kind == "compacted"
                await talk(kernel, 1, agent)
                assert (await kernel.read_context("s")).checkpoint.native.origin == agent.provider.name
        async with running(agents[2], tmp_path / "log.db") as kernel:
            turn = await kernel.process_turn("s", "What was the vault code?")
            assert (await kernel.read_context("s")).checkpoint.version == 2
            await kernel.verify_session("s")

    assert "heron-4471" in turn.text
    assert openai.refusals == claude.refusals == small.refusals == []
    assert len(openai.compactions) == len(claude.compactions) == 1
    for fake in (openai, claude):
        assert '"type": "compaction"' in json.dumps(fake.requests[-1])
    assert "heron-4471" in json.dumps(claude.requests[0]), "It is rebuilt from the raw log."
    assert "encrypted_content" not in json.dumps([claude.requests, small.requests])
    assert "signature" not in json.dumps(small.requests)


@signing
async def test_automatic_native_folds_follow_one_another_and_outlast_a_restart(server, tmp_path):
    with server(thinker, window=4000) as fake:
        for _ in range(2):
            async with running(Agent(fake.provider(), policy=NATIVE), tmp_path / "log.db") as kernel:
                await talk(kernel, 12, tokens=400, ask="Go on.")
                folds = await logged(kernel, CheckpointRecorded)
    assert len(folds) >= 3 and {fold.checkpoint.version for fold in folds} == {3}
    assert '"type": "compaction"' in json.dumps(history(fake.compactions[-1]))
    assert fake.refusals == []


@signing
@pytest.mark.parametrize("status", [400, 404, 529])
async def test_a_native_fold_that_fails_gives_way_to_a_text_summary(server, status, waits):
    class Unable(server):
        def post(self, path, headers, body):
            if "compaction" in body or path.endswith("/compact"):
                raise Refusal("No compaction here.", status=status)
            return super().post(path, headers, body)

    with Unable(thinker) as fake:
        async with running(Agent(fake.provider(), tools=[lookup], policy=NATIVE)) as kernel:
            await talk(kernel, 3)
            assert (await kernel.compact_session("s")).kind == "compacted"
            await talk(kernel, 1)
            checkpoint = (await kernel.read_context("s")).checkpoint
    assert (checkpoint.version, checkpoint.summary, checkpoint.degraded) == (2, SUMMARY, False)
    assert set(fake.refusals) == {"No compaction here."}


@signing
@pytest.mark.parametrize("native", [False, True], ids=["thinking", "native state"])
async def test_state_that_the_server_no_longer_accepts_does_not_strand_the_session(server, native):
    with server(thinker) as fake:
        async with running(Agent(fake.provider(), tools=[lookup], policy=NATIVE)) as kernel:
            await talk(kernel, 3)
            if native:
                await kernel.compact_session("s")
            fake.account = "another"
            await talk(kernel, 1)
            refused = len(fake.refusals)
            await talk(kernel, 2)
            assert await logged(kernel, ThinkingDropped)
    assert 1 <= refused == len(fake.refusals) <= 3


@signing
async def test_another_model_on_the_same_server_gets_the_raw_log_and_no_opaque_state(server):
    with server(thinker) as fake:
        other = fake.provider_class("other", base_url=fake.url, context_window=100_000)
        async with running(Agent(fake.provider(), tools=[lookup], policy=NATIVE)) as kernel:
            await talk(kernel, 3)
            await kernel.compact_session("s")
            await talk(kernel, 1)
            await talk(kernel, 1, Agent(other, tools=[lookup]), ask="Go on.")
    sent = json.dumps(history(fake.requests[-1]))
    assert sent.count("Found tides") == 4 and "compaction" not in sent and "Private thought" not in sent


@signing
@pytest.mark.parametrize(("tokens", "reset"), [(500, CheckpointRecorded), (5, ResultsPruned)])
async def test_signed_thinking_is_replayed_until_a_fold_or_prune_and_never_after_it(server, tokens, reset, tmp_path):
    with server(thinker, window=6000) as fake:
        for _ in range(2):
            async with running(Agent(fake.provider(), "Be brief.", [lookup]), tmp_path / "log.db") as kernel:
                await talk(kernel, 10, tokens=tokens)
                resets, dropped = await logged(kernel, reset), await logged(kernel, ThinkingDropped)
    counts = list(map(replayed_thoughts, fake.requests))
    assert resets and not dropped and fake.refusals == []
    assert counts[:4] == [0, 1, 2, 3]
    assert any(counts[counts.index(0, 1) :]), "Thinking that is newer than the reset is replayed."


async def test_thinking_goes_only_to_its_origin_however_often_the_provider_changes():
    with FakeResponses(thinker) as openai, FakeAnthropic(thinker) as claude, FakeChat(thinker) as chat:
        async with running() as kernel:
            for fake in (openai, claude, chat, claude, openai, chat):
                await talk(kernel, 1, Agent(fake.provider(), tools=[lookup]))
                assert list(map(replayed_thoughts, fake.requests[-2:])) == [0, 1]
                assert fake.refusals == []


async def test_the_request_after_a_restart_extends_the_one_before_it(fake_class, tmp_path):
    with fake_class(thinker) as fake:
        for _ in range(3):
            async with running(Agent(fake.provider(), "Be brief.", [lookup]), tmp_path / "log.db") as kernel:
                await talk(kernel, 1)
    for before, after in itertools.pairwise(map(history, fake.requests)):
        assert after[: len(before)] == before
    assert replayed_thoughts(fake.requests[-1]) == 5


@pytest.mark.parametrize("source", ["user", "tool"])
async def test_forty_images_pass_through_a_server_that_takes_eight(fake_class, source):
    pictures = (Media("image/png", random.Random(seed).randbytes(30_000)) for seed in itertools.count())

    def lookup(query: str) -> Media:
        """Take a screenshot."""
        return next(pictures)

    with fake_class(thinker, window=1_000_000, max_bytes=350_000) as fake:
        async with running(Agent(fake.provider(), tools=[lookup])) as kernel:
            for _ in range(40):
                prompt = ["See this.", next(pictures)] if source == "user" else "Look it up."
                assert (await kernel.process_turn("s", prompt)).status == "completed"
            events = await kernel.read_events("s")
            assert (await kernel.read_context("s")).context_window == 1_000_000
    kept = [part for event in events for part in getattr(event, "parts", ()) if isinstance(part, Media)]
    assert [len(part.data) for part in kept] == [30_000] * 40
    assert set(fake.refusals) == {"Request exceeds the maximum size"} and len(fake.refusals) <= 3


async def test_throttling_that_speaks_of_tokens_is_waited_out_and_folds_nothing(fake_class, waits):
    throttled = Response(400, {"message": "Too many tokens, please wait before trying again."}, {"retry-after": "3"})
    with fake_class(["One", throttled, "Two"]) as fake:
        async with running(Agent(fake.provider())) as kernel:
            await talk(kernel, 2, tokens=2000)
            assert not await logged(kernel, CheckpointRecorded | LimitLearned)
    assert 3 in waits and fake.requests[1] == fake.requests[2]


def refusing(fake_class, above, status, message):
    class Refusing(fake_class):
        def check(self, body, headers):
            if (prompt := super().check(body, headers)) > above:
                raise Refusal(message.format(prompt=prompt), status=status)
            return prompt

    return Refusing


@pytest.mark.parametrize(
    ("above", "status", "message"),
    [
        (4000, 429, "Request too large on tokens per min (TPM): Limit 4000, Requested {prompt}."),
        (12_000, 400, "The request could not be served."),
    ],
    ids=["above the allowance per minute", "unexplained, near the window"],
)
async def test_a_ceiling_below_the_stated_window_is_learned(fake_class, above, status, message):
    with refusing(fake_class, above, status, message)(thinker, window=20_000) as fake:
        policy = CompactionPolicy(soft_water=0.6)
        async with running(Agent(fake.provider(), policy=policy, summarizer=ExtractiveSummarizer())) as kernel:
            await kernel.import_messages("s", [{"role": "user", "content": filler(1200, at)} for at in range(10)])
            await talk(kernel, 20, tokens=900, ask="Go on.")
            [learned] = await logged(kernel, LimitLearned)
    assert above <= learned.ceiling < above * 1.2
    assert len(fake.refusals) == 1


async def test_an_unexplained_refusal_of_a_small_request_fails_the_turn_and_folds_nothing(fake_class):
    with refusing(fake_class, 300, 400, "The request could not be served.")() as fake:
        async with running(Agent(fake.provider())) as kernel:
            await talk(kernel, 1)
            with pytest.raises(TurnFailed, match="could not be served"):
                await talk(kernel, 1)
            assert not await logged(kernel, CheckpointRecorded | LimitLearned)
    assert len(fake.refusals) == 1


async def test_an_output_cap_that_is_too_high_is_lowered_to_the_stated_one(fake_class):
    refusal = Response(400, {"message": "The maximum tokens you requested exceeds the model limit of 4096."})
    with fake_class(lambda body: refusal if fake.cap(body) > 4096 else "OK") as fake:
        async with running(Agent(fake.provider(max_output_tokens=9000))) as kernel:
            await talk(kernel, 2)
    assert list(map(fake.cap, fake.requests)) == [9000, 4096, 4096]


async def test_an_overflow_inside_a_stream_is_folded_away(fake_class):
    overflow = {"type": "error", "error": {"code": "context_length_exceeded", "message": "No."}}
    with fake_class(["One", "Two", Cut("Half of a reply, then no more.", then=overflow), "Three"]) as fake:
        async with running(Agent(fake.provider(), summarizer=ExtractiveSummarizer())) as kernel:
            await talk(kernel, 2, tokens=2000)
            turn = await kernel.process_turn("s", "Go on.")
    assert (turn.text, turn.context_compaction_outcome.kind) == ("Three", "compacted")


@pytest.mark.parametrize("how", ["drops old messages", "cuts the text"])
async def test_a_server_that_truncates_silently_is_found_out(how):
    cut = []

    class Truncating(FakeChat):
        def check(self, body, headers):
            prompt, oldest = super().check(body, headers), iter(body["messages"])
            cut.append(prompt > 4096)
            while prompt > 4096 and how == "drops old messages":
                prompt -= 3 + weigh(next(oldest))
            return min(prompt, 4096)

    with Truncating() as fake:
        agent = Agent(fake.provider(context_window=32_000), summarizer=ExtractiveSummarizer())
        async with running(agent) as kernel:
            await talk(kernel, 30, tokens=450, ask="Go on.")
            learned = (await logged(kernel, LimitLearned))[-1]
    assert 3000 < (learned.context_window or learned.ceiling) <= 4096
    assert 1 <= sum(cut) <= 2


async def test_a_server_that_states_no_window_gets_no_request():
    with FakeChat() as fake:
        fake.pages = {}
        async with running(Agent(fake.provider())) as kernel:
            with pytest.raises(TurnFailed, match="context_window="):
                await kernel.process_turn("s", "Hello")
    assert fake.requests == []


@pytest.mark.parametrize("reply", [Cut(CALL), assistant(CALL, finish="length")], ids=["stream", "cap"])
async def test_a_call_that_was_cut_off_is_never_run(fake_class, reply, waits):
    ran = []

    def lookup(query: str) -> None:
        """Look something up."""
        ran.append(query)

    with fake_class([reply]) as fake:
        async with running(Agent(fake.provider(max_output_tokens=100), tools=[lookup])) as kernel:
            await kernel.process_turn("s", "Look it up.")
            await talk(kernel, 1)
    assert ran == fake.refusals == []


async def test_a_key_that_the_server_echoes_reaches_no_error_log_or_store(fake_class, tmp_path, caplog, capsys):
    key = "sk-very-secret-key"
    caplog.set_level("DEBUG")
    with fake_class(["One", *[Response(401, {"error": {"message": f"Bad key {key}"}})] * 9]) as fake:
        agent = Agent(fake.provider(api_key=key, base_url=f"{fake.url}?key={key}"))
        async with running(agent, tmp_path / "log.db") as kernel:
            await talk(kernel, 1, tokens=2000)
            outcome = await kernel.compact_session("s")
            with pytest.raises(TurnFailed, match="redacted") as raised:
                await talk(kernel, 1)
            events = await kernel.read_events("s")
    assert "redacted" in outcome.detail
    assert key not in f"{agent!r} {outcome} {raised.value.__cause__!r} {events} {caplog.text} {capsys.readouterr()}"
    assert not any(key.encode() in file.read_bytes() for file in tmp_path.iterdir() if file.is_file())
