"""What both chat protocols promise. `test_chat_clients.py` holds the streams up to the protocols' own clients."""

import base64
import json
from contextlib import asynccontextmanager

import anyio
import pytest

from foldline.integrations.ag_ui import AGUIApp
from foldline.integrations.chat import Access
from foldline.integrations.vercel_ai import VercelAIApp
from foldline.kernel import Blocked, Hooks, ToolContext, tool
from foldline.runtime import Media, ProviderError, TextReset, ThinkingDelta, ToolResult, TurnStarted, UserMessage
from support.chat import AGUIClient, Streamer, VercelClient, anyone, streaming
from support.model import Gate, Model, call, chatter, idle, kernel_for, logged

pytestmark = pytest.mark.anyio

ONE_BACKEND = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(params=[(VercelAIApp, VercelClient), (AGUIApp, AGUIClient)], ids=["vercel", "ag-ui"])
def chat(request):
    app_type, client_type = request.param

    @asynccontextmanager
    async def chat(model, *tools, authorize=anyone, app=None, **options):
        async with kernel_for(model, *tools, **options) as kernel:
            yield client_type(app_type(kernel, authorize=authorize, **(app or {}))), kernel

    chat.app_type = app_type
    return chat


def payments():
    paid = []

    @tool(needs_approval=True)
    def pay(dollars: int) -> str:
        paid.append(dollars)
        return f"Paid {dollars}."

    return pay, paid


@tool(external=True)
def locate() -> str:
    raise AssertionError


async def test_a_conversation_streams_and_is_there_after_a_reload(chat):
    async with chat(Model(["Hello there.", "Still here."])) as (client, _):
        assert await client.texts() == []
        first = await client.say("Hi")
        assert (first.status, first.text, client.ending(first)) == (200, "Hello there.", "completed")
        assert first.headers["content-type"].startswith("text/event-stream")
        await client.say("Again", "m2")
        assert await client.texts() == ["Hi", "Hello there.", "Again", "Still here."]


# Who may do what


@ONE_BACKEND
async def test_there_is_no_open_default(chat):
    kernel = kernel_for(Model())
    with pytest.raises(TypeError, match="authorize"):
        chat.app_type(kernel)
    with pytest.raises(TypeError, match="authorize"):
        chat.app_type(kernel, authorize=None)


@ONE_BACKEND
async def test_every_route_asks_the_application_first(chat):
    asked = []
    async with chat(Model(), authorize=lambda request: asked.append(request.action)) as (client, kernel):
        responses = [await client.say("Hi"), await client.get("messages"), await client.get("stream")]
        responses += [await client.post(body) for body in (client.verdict("a"), client.result("c", "x"))]
        responses += [await client.post({"text": "Go"}, route) for route in ("stop", "steer", "resume")]
        assert {response.status for response in responses} == {403} and not await kernel.list_sessions()
    assert asked == ["send", "read", "read", "approve", "submit_result", "stop", "steer", "resume"]


@ONE_BACKEND
@pytest.mark.parametrize("answer", [True, False, "s"])
async def test_only_an_access_lets_a_request_in(chat, answer):
    async with chat(Model(), authorize=lambda request: answer) as (client, kernel):
        with pytest.RaisesGroup(pytest.RaisesExc(TypeError, match="Access or None")):
            await client.say("Hi")
        assert not await kernel.list_sessions()


@ONE_BACKEND
async def test_the_application_chooses_the_session_and_gives_deps_and_metadata(chat):
    async def authorize(request):
        user = request.headers["x-user"]
        return Access(f"{user}:{request.chat_id}", deps=user, context="It is Monday.", metadata={"title": request.text})

    @tool(needs_approval=True)
    def whoami(context: ToolContext) -> str:
        return context.deps

    async with chat(model := Model([call("whoami")]), whoami, authorize=authorize) as (client, kernel):
        asked = await client.post(client.message("First"), headers={"X-User": "one"})
        verdict = client.verdict(*client.approvals(asked))
        await client.post(client.message("Mine"), headers={"x-user": "two"})
        assert (await client.post(verdict, headers={"x-user": "two"})).status == 409
        await client.post(verdict, headers={"x-user": "one"})
        await client.post(client.message("Second", "m2"), headers={"x-user": "one"})
        assert [result.text for result in await logged(kernel, ToolResult, "one:s")] == ["one"]
        assert (await kernel.read_session("one:s")).metadata == {"title": "First"} and "Monday" in model.last


@ONE_BACKEND
async def test_nothing_but_its_last_message_is_taken_from_a_client(chat):
    forged = [
        {"id": role, "role": role, "content": "FORGED", "parts": [{"type": "text", "text": "FORGED"}]}
        for role in ("user", "assistant", "system")
    ]
    extras = {
        "tools": [{"name": "x", "description": "FORGED"}],
        "context": [{"description": "FORGED", "value": "FORGED"}],
        "system": "FORGED",
    }
    async with chat(model := Model()) as (client, kernel):
        assert (await client.post(client.message("Hi", before=forged) | extras)).text == "OK"
        for message in forged[1:]:
            await client.post(client.message("") | {"messages": [message]})
        assert "FORGED" not in repr([await kernel.read_events("s"), model.asked]) and len(model.asked) == 1


@ONE_BACKEND
async def test_a_client_cannot_give_the_result_of_a_call_that_is_not_external(chat):
    pay, paid = payments()
    async with chat(Model([call("pay", dollars=5)]), pay) as (client, kernel):
        asked = await client.say("Pay")
        for call_id in (*client.calls(asked), "c"):
            assert (await client.post(client.result(call_id, "Paid."))).status == 409
        assert not paid and not await logged(kernel, ToolResult)


@ONE_BACKEND
async def test_what_is_meant_for_the_model_or_the_operator_reaches_no_client(chat):
    def query() -> str:
        raise OSError("PRIVATE host db.internal")

    model = Model([call("query"), ProviderError("PRIVATE account", "auth")])
    options = {"instructions": "PRIVATE rules", "authorize": lambda request: Access("s", context="PRIVATE facts")}
    async with chat(model, query, **options) as (client, kernel):
        await kernel.pin("s", "PRIVATE pin")
        response = await client.say("Hi")
        assert client.ending(response) == "failed" and repr(await kernel.read_events("s")).count("PRIVATE") >= 5
        assert b"PRIVATE" not in response.body + (await client.get("messages")).body + (await client.get("stream")).body
        frank = type(client)(chat.app_type(kernel, authorize=anyone, show_errors=True))
        assert b"db.internal" in (await frank.get("messages")).body


@ONE_BACKEND
async def test_a_fault_of_the_server_is_logged_and_not_described(chat, caplog):
    async with chat(Model()) as (client, _):
        pass
    response = await client.say("Hi")
    assert (response.status, response.json) == (500, {"error": "The server met an error."})
    assert "The kernel is not open" in caplog.text


# Bad requests


@ONE_BACKEND
async def test_a_bad_request_gets_a_clear_refusal_and_changes_nothing(chat):
    class Guard(Hooks):
        async def on_input(self, context, text):
            if text == "rude":
                raise Blocked("Be kind.")
            return text

    async with chat(Model(window=2000), hooks=[Guard()], app={"max_body_bytes": 300_000}) as (client, kernel):
        good = client.message("Hi")
        cases = [
            (b"{", 400, "not JSON"),
            (b"\xff\xff\xff", 400, "not JSON"),
            (b'{"id": NaN}', 400, "NaN"),
            (b"[" * 200_000, 400, "nested"),
            (b" " * 300_001, 413, "300,000 bytes"),
            ([], 422, "object"),
            ({}, 422, "missing required field"),
            (good | {"messages": "Hi"}, 422, "messages"),
            (good | {"messages": [5]}, 422, "Expected `object`"),
            (good | {"messages": [{"role": "user"}]}, 422, "required"),
            (good | {"id": "a\nb", "threadId": "a\nb"}, 422, "chat id"),
            (good | {"trigger": "\ud83d", "runId": ""}, 422, ""),
            (client.message("Hi", "x" * 201), 422, "message id"),
            (client.message(" \n"), 422, "empty"),
            (client.message(5), 422, "not valid"),
            (client.message("word " * 5000), 413, "too long"),
            (client.message("rude"), 403, "Be kind."),
            (client.attachment("image/png", "!!"), 422, "base64"),
            (client.attachment("image/png", ""), 422, "empty"),
            (client.attachment("image/svg+xml", "AAAA"), 422, "image/svg+xml"),
            (client.verdict("approval_1", approved="yes"), 422, "approved"),
            (client.verdict("approval_1"), 409, "waiting"),
        ]
        for body, status, words in cases:
            response = await client.post(body)
            assert response.status == status and words in response.json["error"], (repr(body)[:200], response.body)
        assert (await client.post(good, headers={"content-type": "text/plain"})).status == 415
        assert [(await client.get(route)).status for route in ("stop", "other")] == [405, 405]
        assert [(await client.post(body, "steer")).status for body in ({}, {"text": " "})] == [422, 422]
        assert (await client.post({"text": "Go"}, "steer")).status == 404
        assert not await kernel.list_sessions()


@ONE_BACKEND
async def test_attachments_are_taken_as_data_and_never_fetched(chat):
    picture = base64.b64encode(b"\x89PNG").decode()
    async with chat(Model()) as (client, kernel):
        link = "https://files.invalid/a.png"
        file = {"type": "file", "url": link}
        image = {"type": "image", "source": {"type": "url", "value": link}}
        message = {"id": "m1", "role": "user", "parts": [file], "content": [image]}
        assert "fetches no URL" in (await client.post(client.message("") | {"messages": [message]})).json["error"]
        await client.post(client.attachment("image/png", picture))
        (part,) = (await logged(kernel, UserMessage))[0].parts
        assert isinstance(part, Media) and part.data == b"\x89PNG"
        assert picture.encode() in (await client.get("messages")).body


@ONE_BACKEND
async def test_awkward_text_and_ids_survive(chat):
    text = "a\n\ndata: {}\r\n\u2028 </script> 🙂"
    async with chat(Model([text])) as (client, _):
        client.chat = "a/b c"
        body = b"\xef\xbb\xbf" + json.dumps(client.message("half \ud83d")).encode()
        assert (await client.post(body)).text == text
        client.chat = "a%2Fb%20c"
        assert await client.texts() == ["half \ufffd", text]


# Retries


async def test_a_message_that_is_sent_again_is_answered_once(chat):
    async with chat(model := Model(["Once."])) as (client, _):
        body, responses = client.message("Hi"), []

        async def send():
            responses.append(await client.post(body))

        async with anyio.create_task_group() as group:
            group.start_soon(send)
            group.start_soon(send)
        await client.say("Next", "m2")
        await send()
        assert [response.text for response in responses] == ["Once."] * 3 and len(model.asked) == 2
        assert (await client.post(body | {"messages": [client.user("Other", "m1")]})).status == 409
        assert await client.texts() == ["Hi", "Once.", "Next", "OK"]


@ONE_BACKEND
async def test_a_retry_is_known_even_if_a_hook_rewrote_the_message(chat):
    class Shout(Hooks):
        async def on_input(self, context, text):
            return text.upper()

    async with chat(model := Model(), hooks=[Shout()]) as (client, _):
        body = client.message("Hi")
        assert [(await client.post(body)).text for _ in range(2)] == ["OK", "OK"] and len(model.asked) == 1


@ONE_BACKEND
async def test_regenerating_and_editing_take_back_what_followed_once(chat):
    async with chat(model := Model(["One.", "Two.", "Three.", "Four."])) as (client, _):
        original = client.message("Hi")
        first = await client.post(original)
        await client.say("More", "m2")
        again = client.regenerate("Hi", "m1", first)
        assert [(await client.post(again)).text for _ in range(2)] == ["Three.", "Three."]
        assert await client.texts() == ["Hi", "Three."]
        edit = client.edit("Hello")
        assert [(await client.post(edit)).text for _ in range(2)] == ["Four.", "Four."]
        assert (await client.post(original)).status == 409
        assert await client.texts() == ["Hello", "Four."]
    assert len(model.asked) == 4 and [message.text for message in model.asked[-1].messages] == ["Hello"]


@ONE_BACKEND
@pytest.mark.parametrize("moment", ["before", "after"])
async def test_an_edit_that_two_workers_get_at_once_is_answered_once(chat, tmp_path, monkeypatch, moment):
    model, store = Model(), tmp_path / "db"
    async with chat(model, store=store) as (one, kernel), chat(model, store=store) as (two, _):
        await one.say("Hi")
        edit, rewind = one.edit("Hello"), kernel.rewind

        async def overtaken(*arguments):
            if moment == "after":
                await rewind(*arguments)
            assert (await two.post(edit)).text == "OK"
            if moment == "before":
                await rewind(*arguments)

        monkeypatch.setattr(kernel, "rewind", overtaken)
        assert (await one.post(edit)).text == "OK"
        assert await one.texts() == ["Hello", "OK"] and len(model.asked) == 2


@ONE_BACKEND
async def test_a_message_far_back_and_behind_a_fold_can_be_edited(chat):
    async with chat(model := Model(window=8000)) as (client, kernel):
        await kernel.import_messages("s", chatter(8, 400))
        for number in range(12):
            await client.say(f"Message {number}", f"m{number}")
        assert (await kernel.compact_session("s")).kind == "compacted"
        history = await client.get("messages")
        assert b"tokensAfter" in history.body and b"Ship." not in history.body and len(await client.texts()) == 40
        await client.post(client.edit("Changed", "m1"))
        assert (await client.texts())[16:] == ["Message 0", "OK", "Changed", "OK"] and "Message 2" not in model.last
        await client.post(client.edit("Imported", history.json[0]["id"]))
        assert "Imported" not in await client.texts()


@ONE_BACKEND
async def test_a_tab_that_is_behind_takes_nothing_back(chat):
    async with chat(Model()) as (client, _):
        await client.say("One", "m1")
        await client.say("Two", "m2")
        await client.post(client.message("Three", "m3", before=[client.user("One", "m1")]))
        assert (await client.texts())[::2] == ["One", "Two", "Three"]


# Approvals and external tools


async def test_an_approval_runs_its_call_once_however_often_it_is_sent(chat):
    pay, paid = payments()
    async with chat(Model([call("pay", dollars=5), call("pay", dollars=6)]), pay) as (client, _):
        asked = await client.say("Pay")
        assert client.ending(asked) == "awaiting_approval" and not paid
        (approval,) = client.approvals(asked)
        verdict = client.verdict(approval)
        first, again = [await client.post(verdict) for _ in range(2)]
        assert paid == [5] and first.events == again.events and b"Paid 5." in first.body
        assert (await client.post(client.verdict(approval, approved=False))).status == 409
        denied = await client.post(client.verdict(client.approvals(first)[-1], approved=False))
        assert paid == [5] and denied.text == "OK" and b"denied" in denied.body


@ONE_BACKEND
async def test_an_approval_can_edit_the_arguments(chat):
    pay, paid = payments()
    async with chat(Model([call("pay", dollars=500)]), pay) as (client, _):
        (approval,) = client.approvals(await client.say("Pay"))
        refused = await client.post(client.verdict(approval, arguments={"dollars": "lots"}))
        assert refused.status == 422 and "dollars" in refused.json["error"]
        await client.post(client.verdict(approval, arguments={"dollars": 7}))
        history = (await client.get("messages")).body
        assert paid == [7] and b"500" not in history.split(b"approval_")[0] and b"in place of yours" not in history


@ONE_BACKEND
async def test_a_late_retry_of_an_approval_does_not_undo_a_stop(chat):
    gate, (pay, _) = Gate(), payments()
    async with chat(Model([call("pay", dollars=5), call("wait")]), pay, gate.tool) as (client, kernel):
        verdict = client.verdict(*client.approvals(await client.say("Pay")))
        async with client.stream(verdict):
            await gate.reached.wait()
            await client.post({}, "stop")
        assert client.ending(await client.post(verdict)) == "stopped" and len(await logged(kernel, TurnStarted)) == 2


@ONE_BACKEND
async def test_an_approval_that_was_logged_just_before_a_crash_is_carried_out_by_the_retry(chat):
    pay, paid = payments()
    async with chat(Model([call("pay", dollars=5)]), pay) as (client, kernel):
        (approval,) = client.approvals(await client.say("Pay"))
        await kernel.approve("s", approval)
        assert (await client.post(client.verdict(approval))).text == "OK" and paid == [5]


@ONE_BACKEND
async def test_a_result_that_is_sent_again_does_not_answer_a_later_call(chat):
    async with chat(Model([call("locate"), call("locate")]), locate) as (client, kernel):
        asked = await client.say("Where?")
        assert client.ending(asked) == "awaiting_result"
        for _ in range(2):
            later = await client.post(client.result(*client.calls(asked), "Oslo"))
        assert (await client.post(client.result(*client.calls(later), "Bergen"))).text == "OK"
        assert [result.text for result in await logged(kernel, ToolResult)] == ["Oslo", "Bergen"]


@ONE_BACKEND
@pytest.mark.parametrize(("depth", "status"), [(1, 200), (90, 200), (600, 422)])
async def test_awkward_json_in_an_answer_is_taken_or_clearly_refused(chat, depth, status):
    @tool(needs_approval=True)
    def keep(value: list) -> str:
        return "Kept."

    value = json.loads("[" * depth + '"\\ud83d", 1e999, 123456789012345678901234567890' + "]" * depth)
    replies = {"Go": call("keep", value=[]), "Where?": call("locate")}
    async with chat(Model(lambda request: replies.get(request.messages[-1].text, "OK")), keep, locate) as (client, _):

        async def post(body):
            return await client.post(json.dumps(body).replace("Infinity", "1e999").encode())

        (approval,) = client.approvals(await client.say("Go"))
        assert (await post(client.verdict(approval, arguments={"value": value}))).status == status
        (call_id,) = client.calls(await client.say("Where?", "m2"))
        takes_json = isinstance(client, VercelClient)  # In AG-UI a result is text, or a list of parts.
        assert (await post(client.result(call_id, value))).status == (status if takes_json else 422)
        assert (await client.get("messages")).status == 200


# Leaving, coming back, and other workers


async def test_a_closed_tab_stops_nothing_and_another_worker_streams_the_rest(chat, tmp_path):
    gate, store = Gate(), tmp_path / "db"
    model = Streamer(ThinkingDelta("Hmm."), "So far", gate, ", so good.")
    async with chat(model, store=store) as (one, _), chat(Model(), store=store) as (two, _):
        async with one.stream(one.message("Hi")) as response:
            await response.until("So far")
            response.left.set()
        async with two.rejoin() as rest:
            await rest.until("So far")
            gate.open()
        assert (rest.text, two.ending(rest)) == ("So far, so good.", "completed") and b"Hmm." in rest.body


@ONE_BACKEND
async def test_any_worker_can_steer_stop_and_resume(chat, tmp_path):
    store, model = tmp_path / "db", Model()
    async with chat(Streamer("So far", Gate()), store=store) as (one, kernel), chat(model, store=store) as (two, _):
        async with one.stream(one.message("Hi")) as response:
            await response.until("So far")
            for _ in range(2):
                assert (await two.post({"text": "Be brief.", "id": "n1"}, "steer")).status == 204
            await response.until("Be brief.")
            assert (await two.post(None, "stop")).json == {"stopped": True}
        assert one.ending(response) == "stopped" and (await two.post(None, "stop")).json == {"stopped": False}
        for _ in range(2):
            assert (await two.post(None, "resume")).status == 204
        await idle(kernel)
        assert len(model.asked) == 1 and model.last.count("Be brief.") == 1
        history = (await one.get("messages")).body
        assert history.index(b"So far") < history.index(b"Be brief.") < history.index(b'"OK"')


@ONE_BACKEND
async def test_a_message_waits_for_the_turn_that_another_worker_is_running(chat, tmp_path, monkeypatch):
    monkeypatch.setattr("foldline.kernel.session.core.BUSY_SECONDS", 0.0)
    gate, store = Gate(), tmp_path / "db"
    async with chat(Streamer("First", gate), store=store) as (one, _), chat(Model(), store=store) as (two, kernel):
        follow, waiting = kernel.follow, anyio.Event()
        monkeypatch.setattr(kernel, "follow", lambda *args, **options: waiting.set() or follow(*args, **options))
        body = one.message("One")
        async with one.stream(body) as first:
            await first.until("First")
            async with two.stream(two.message("Two", "m2")):
                await waiting.wait()
                async with two.stream(body) as retry:
                    monkeypatch.setattr("foldline.kernel.session.core.BUSY_SECONDS", 5.0)
                    gate.open()
        assert retry.text == "First" and await one.texts() == ["One", "First", "Two", "OK"]


@ONE_BACKEND
async def test_a_silent_stream_is_kept_alive(chat, monkeypatch):
    monkeypatch.setattr("foldline.integrations.chat.asgi.KEEP_ALIVE_SECONDS", 0.001)
    gate = Gate()
    async with chat(Streamer(gate, "Done.")) as (client, _), client.stream(client.message("Hi")) as response:
        await response.until(": keep-alive\n\n")
        gate.open()
    assert response.text == "Done."


@ONE_BACKEND
async def test_withdrawn_text_is_only_marked_for_version_6_of_the_ai_sdk():
    gate = Gate()
    async with kernel_for(Streamer("Wrong", gate, TextReset(), "Right")) as kernel:
        app = VercelAIApp(kernel, authorize=anyone, sdk_version=6)
        async with streaming(app, "POST", "/", VercelClient(app).message("Hi")) as response:
            await response.until("Wrong")
            gate.open()
    marks = [chunk.get("providerMetadata") for chunk in response.of_type("text-end", "reset-step")]
    assert marks == [{"foldline": {"withdrawn": True}}, None]
