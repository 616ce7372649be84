"""A store written by the first release. If one of these fails, fix the code and leave the file as it is."""

import shutil
from pathlib import Path

import pytest

from foldline.kernel import Agent, RuntimeKernel
from foldline.kernel.stores import open_store
from foldline.kernel.stores.contract import opened
from foldline.providers import ScriptedProvider
from foldline.runtime import AssistantMessage, CheckpointRecorded, Opaque, Thinking, UserMessage
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio

TYPES = """user_message assistant_message tool_result agent_configured limit_learned turn_started turn_ended
history_compact_checkpoint_recorded results_pruned context_compaction_failed_open thinking_dropped approval_requested
approval_answered approved_call_started subagent_started usage_recorded"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def old(tmp_path):
    return shutil.copyfile(Path(__file__).with_name("stored_format_1.sqlite"), tmp_path / "old.db")


async def test_every_type_of_event_reads_back_and_every_session_verifies(old):
    async with opened(open_store(old)) as store:
        sessions = await store.sessions("", 10, subagents=True)
    async with RuntimeKernel(store=old) as kernel:
        assert [info.session_id.partition("-")[0] for info in sessions] == ["fork", "s", "s/agent"]
        for info in sessions:
            assert (await kernel.verify_session(info.session_id)).events == info.events
        events = await kernel.read_events("s")
        first = await kernel.read_turn("s", "t1")
    assert {event.type for event in events} == set(TYPES.split())
    assert (first.status, first.text, first.steps) == ("completed", "It is late, and insured.", 9)
    said = [event for event in events if isinstance(event, UserMessage)]
    assert [message.kind for message in said[:6]] == ["pin", "pin", "unpin", "steer", "context", "request"]
    assert said[5].parts[1].data == b"picture"
    reply = next(event for event in events if isinstance(event, AssistantMessage))
    assert reply.parts[:2] == (Thinking("Look it up.", "shop", '{"signature":"s"}'), Opaque("shop", "{}"))
    native, text = (event.checkpoint for event in events if isinstance(event, CheckpointRecorded))
    assert (native.native.data, text.previous_checkpoint_id) == ('{"state":"opaque"}', "native")
    assert "ORD_7" in [name.text for name in text.ledger.names]


async def test_search_still_finds_things(old):
    async with RuntimeKernel(store=old) as kernel:
        for query in "ORD_3", "東京":
            assert query in (await kernel.search_history("s", query))[0].text


async def test_the_sessions_go_on_from_where_they_were_left(old):
    def refund(order: str) -> str:
        return f"{order} is refunded today."

    provider = ScriptedProvider(lambda request: request.messages[-1].text)
    agent = Agent(provider, tools=[refund])
    async with RuntimeKernel(agent, store=old) as kernel:
        [asked] = (await kernel.read_turn("s", "t3")).pending_approvals
        await kernel.approve("s", asked.call_id)
        assert (await kernel.resume_turn("s", agent=agent)).text == "ORD_2 is refunded today."
        checkpoint, pin, *_ = provider.requests[0].messages
        assert "Refund it." in checkpoint.text and "Answer in English." in pin.text
        for session in "s", "fork":
            assert (await kernel.process_turn(session, "Thanks.")).text == "Thanks."
            await kernel.verify_session(session)


async def test_its_events_are_encoded_as_they_were_in_any_store(old, spec):
    async with RuntimeKernel(store=old) as source, RuntimeKernel(store=spec) as target:
        await target.import_events("s", await source.read_events("s"))
        assert await target.verify_session("s") == await source.verify_session("s")
