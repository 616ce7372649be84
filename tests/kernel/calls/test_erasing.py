"""Redaction and deletion: all or nothing, and nothing left behind."""

import json

import pytest

from foldline.kernel import Agent, ExtractiveSummarizer, NotFound, RuntimeKernel, SessionBusy, StoreError, tool
from foldline.kernel.session import core
from foldline.kernel.stores import open_store
from foldline.runtime import AssistantMessage, CheckpointRecorded, Opaque, Text, Thinking, ToolCall, ToolResult
from support.model import SUMMARY, Gate, Model, call, chatter, idle, kernel_for, logged, words
from support.stores import *  # noqa: F403

pytestmark = pytest.mark.anyio

SECRET = 'Zoë "Quillfeather"/xq_7731'
PIECES = "Quillfeather", "xq_7731"


def lookup(name: str):
    return {"name": name, "bio": words(500)}


def leaky_agent(summarizer=None):
    scout = Agent(Model([f"Found {SECRET}."]), name="scout")
    reply = [
        Thinking(f"Look {SECRET} up.", data='{"signature":"sealed-state"}'),
        Opaque("scripted", '{"encrypted":"sealed-state"}'),
        Text(SECRET[:9]),
        Text(SECRET[9:]),
        call("lookup", "1", name=SECRET),
        call("scout", "2", task=f"Find {SECRET}"),
        ToolCall("3", "lookup", f"not JSON {SECRET}"),
        call("search_history", "4", query=SECRET),
    ]
    return Agent(Model([reply], summary=f"{SUMMARY} {SECRET}"), tools=[lookup, scout], summarizer=summarizer)


@pytest.mark.parametrize("summarizer", [None, ExtractiveSummarizer()], ids=["model", "extractive"])
async def test_the_text_leaves_everything_and_no_old_hash_remains(summarizer, spec, tmp_path):
    agent = leaky_agent(summarizer)
    async with RuntimeKernel(agent, store=spec) as one, RuntimeKernel(agent, store=spec) as two:
        await one.import_messages("s", chatter(20))
        turn = await one.process_turn("s", f"I am {SECRET}. {words(900)}")
        await one.set_metadata("s", {"title": f"About {SECRET}"})
        await one.compact_session("s")
        await one.import_messages("s", chatter(20))
        await one.compact_session("s")
        assert await one.search_history("s", "Quillfeather")
        old, usage, audit = (
            await logged(one, CheckpointRecorded),
            await one.read_usage("s"),
            await one.verify_session("s"),
        )

        redaction = await two.redact("s", SECRET)

        assert redaction.events >= 7 and redaction.forks == ()
        sessions = await one.list_sessions(subagents=True)
        left = str([sessions, *[await one.read_events(info.session_id) for info in sessions]])
        traces = [*PIECES, "sealed-state", audit.digest]
        traces += [text for fold in old for text in (fold.checkpoint.checkpoint_id, fold.checkpoint.source_digest)]
        assert [trace for trace in traces if trace in left] == []
        stored = b"".join(file.read_bytes() for file in tmp_path.glob("sessions.db*") if file.is_file())
        assert not any(trace in stored for trace in (*map(str.encode, traces), bytes.fromhex(audit.digest)))
        assert [(await one.verify_session(info.session_id)).redactions for info in sessions] == [1, 1]
        assert await one.search_history("s", "Quillfeather") == []
        assert await one.read_usage("s") == usage and (await one.read_turn("s", turn.turn_id)).usage == turn.usage
        reply = next(reply for reply in await logged(one, AssistantMessage) if reply.calls)
        assert json.loads(reply.calls[0].arguments) == {"name": "[redacted]"}
        await one.process_turn("s", "Go on")
        assert "[redacted]" in agent.provider.last and not any(piece in agent.provider.last for piece in PIECES)
        assert (await two.redact("s", SECRET)).events == 0


async def test_a_number_in_a_call_is_erased_and_the_call_stays_json():
    async with kernel_for(Model([call("lookup", name=4111111111111111)]), lookup) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.redact("s", "4111111111111111")
        assert "4111" not in str(await kernel.read_events("s"))
        assert (await logged(kernel, AssistantMessage))[0].calls[0].arguments == '{"name":"[redacted]"}'


@pytest.mark.parametrize("text", ["request", "completed", "tool", "red", "text", "scripted", "search_history"])
async def test_a_text_that_is_also_a_word_of_the_format_damages_nothing(text):
    async with kernel_for(Model([call("lookup", name=text)]), lookup) as kernel:
        await kernel.process_turn("s", f"Say {text}", turn_id=text)
        await kernel.compact_session("s")
        await kernel.redact("s", text)
        await kernel.verify_session("s")
        assert (await kernel.read_turn("s", text)).status == "completed"
        assert (await kernel.process_turn("s", "Go on")).status == "completed"
        assert text not in (await logged(kernel, ToolResult))[0].text


async def test_the_forks_that_still_hold_the_text_are_named(spec):
    async with kernel_for(Model(), store=spec) as kernel:
        await kernel.process_turn("s", "Hello")
        await kernel.fork_session("s", "before")
        await kernel.process_turn("s", SECRET)
        await kernel.fork_session("s", "after")
        await kernel.fork_session("after", "later")
        await kernel.delete_session("after")
        assert (await kernel.redact("s", SECRET)).forks == ("later",)
        assert (await kernel.redact("later", SECRET)).forks == ()
        with pytest.raises(ValueError, match="3 characters"):
            await kernel.redact("s", " a ")
        with pytest.raises(NotFound):
            await kernel.redact("nobody", SECRET)


@pytest.mark.parametrize("erase", ["delete", "rewrite"])
async def test_a_failure_in_the_store_erases_nothing_anywhere(erase):
    async def fail(*arguments):
        calls.append(arguments)
        raise StoreError("The disk is full.")

    store, calls = open_store(":memory:"), []
    setattr(store, erase, fail)
    async with RuntimeKernel(leaky_agent(), store=store) as kernel:
        await kernel.process_turn("s", SECRET)
        before = await kernel.list_sessions(subagents=True)
        with pytest.raises(StoreError):
            await (kernel.delete_session("s") if erase == "delete" else kernel.redact("s", SECRET))
        assert await kernel.list_sessions(subagents=True) == before and len(calls) == 1
        assert (await kernel.process_turn("s", "Go on")).status == "completed"


@pytest.mark.parametrize("busy", [0, 1], ids=["parent", "sub-agent"])
async def test_a_refused_delete_removes_nothing(busy, spec, monkeypatch):
    monkeypatch.setattr(core, "BUSY_SECONDS", 0)
    async with RuntimeKernel(leaky_agent(), store=spec) as worker, RuntimeKernel(store=spec) as admin:
        await worker.process_turn("s", "Go")
        sessions = [info.session_id for info in await admin.list_sessions(subagents=True)]
        await worker.start_turn(sessions[busy], "Wait", agent=Agent(Model(Gate())))
        with pytest.raises(SessionBusy):
            await admin.delete_session("s")
        assert len(await admin.list_sessions(subagents=True)) == 2
        await admin.stop(sessions[busy])
        monkeypatch.undo()
        await admin.delete_session("s")
        assert await admin.list_sessions(subagents=True) == []


async def test_an_approved_call_that_held_the_text_does_not_run_with_the_marker_in_its_place():
    async with kernel_for(Model([call("lookup", name=SECRET)]), tool(lookup, needs_approval=True)) as kernel:
        await kernel.approve("s", (await kernel.process_turn("s", "Go")).pending_approvals[0].call_id)
        await kernel.redact("s", SECRET)
        assert (await kernel.resume_turn("s")).status == "completed"
        assert [result.text for result in await logged(kernel, ToolResult)] == ["The call was not run."]


async def test_a_fork_is_told_that_its_sources_sub_agent_holds_the_text():
    scout = Agent(Model([[Thinking(SECRET), "Found."]]), name="scout")
    async with kernel_for(Model([call("scout", task="Go")]), scout) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.fork_session("s", "fork")
        assert (await kernel.redact("fork", SECRET)).forks == ("s",)


async def test_turns_that_are_queued_run_after_a_redaction():
    gate = Gate()
    async with kernel_for(Model([call("wait")]), gate.tool) as kernel:
        await kernel.start_turn("s", SECRET)
        await gate.reached.wait()
        async with kernel.stream_turn("s", "Queued") as stream:
            await kernel.redact("s", SECRET)
            await idle(kernel)
        assert stream.turn.status == "completed"


async def test_a_passage_that_the_model_recalled_from_the_middle_of_a_long_text_goes_too():
    letter = f"Dear all,\n{words(300)}\nthe vault opens with plum-4471\n{words(300, 1)}\nYours"
    async with kernel_for(Model(["Read.", call("search_history", query="vault")]), lookup) as kernel:
        for prompt in letter, "What opens it?":
            await kernel.process_turn("s", prompt)
        assert "plum-4471" in (await logged(kernel, ToolResult))[0].text
        await kernel.redact("s", letter)
        assert "plum-4471" not in str(await kernel.read_events("s"))


@pytest.mark.parametrize(
    ("arguments", "text", "left"),
    [('{"a": "x\\nick"}', "nick", '{"a": "x\\nick"}'), ('{"a": "nick", "a": 1}', "nick", '{"a":1}')],
)
async def test_arguments_stay_json_and_keep_nothing_of_the_text(arguments, text, left):
    async with kernel_for(Model([ToolCall("c", "lookup", arguments)]), lookup) as kernel:
        await kernel.process_turn("s", "Go")
        await kernel.redact("s", text)
        assert (await logged(kernel, AssistantMessage))[0].calls[0].arguments == left


async def test_a_number_among_an_imported_messages_other_keys_is_erased():
    async with kernel_for(Model()) as kernel:
        await kernel.import_messages("s", [{"role": "user", "content": "Hi", "metadata": {"phone": 4155550123}}])
        await kernel.redact("s", "4155550123")
        assert (await kernel.export_messages("s"))[0]["metadata"] == {"phone": "[redacted]"}


@pytest.mark.parametrize(
    "written",
    [
        r"p\u0026s\u002B \u00EB/!",
        r"p&s+ \\u00eb\\/!",
        "p%26s%2b+%C3%AB%2f!",
        "p%2526s%252B%2520%25C3%25AB%252F%2521",
        "p&amp;s&#43; &#xEB;/!",
    ],
)
async def test_the_text_is_found_however_another_program_escaped_it(written):
    async with kernel_for(Model()) as kernel:
        await kernel.process_turn("s", f"<{written}>")
        await kernel.redact("s", "p&s+ ë/!")
        assert (await kernel.export_messages("s"))[0]["content"] == "<[redacted]>"
