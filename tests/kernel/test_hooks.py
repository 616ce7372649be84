"""Hooks see each input, model call and tool call before anything of it is logged."""

import asyncio

import anyio
import pytest

from foldline.kernel import Agent, Blocked, Hooks, InvalidCall, ModelSummarizer, ToolContext, TurnFailed, tool
from foldline.runtime import AssistantMessage, ProviderError, TextDelta, TextReset, ToolResult, UsageRecorded
from support.model import Gate, Model, call, chatter, kernel_for, logged, read

pytestmark = pytest.mark.anyio

SECRET = "ann@example.com"


def scrubbed(message):
    return message.map_text(lambda text: text.replace(SECRET, "[email]"))


class Scrub(Hooks):
    async def on_input(self, context, text):
        return text.replace(SECRET, "[email]")

    async def around_model(self, context, request, call):
        return scrubbed(await call())

    async def around_tool(self, context, tool_call, call):
        return scrubbed(await call())


class Holding(Scrub):
    hold_deltas = True


async def streamed(kernel):
    async with kernel.stream_turn("s", "Go") as stream:
        return [update async for update in stream if isinstance(update, TextDelta | TextReset)]


async def test_what_a_hook_takes_out_never_reaches_the_store(tmp_path):
    def find():
        return f"It is {SECRET}."

    def fail():
        raise KeyError(SECRET)

    model = Model([[call("find", "1"), call("fail", "2"), call("ask", "3")], f"Write to {SECRET}."])
    ask = tool(lambda: None, name="ask", external=True)
    async with kernel_for(model, find, fail, ask, hooks=[Scrub()], store=tmp_path / "db") as kernel:
        await kernel.pin("s", f"Copy {SECRET}.")
        await kernel.steer("s", f"Not {SECRET}!")
        await kernel.process_turn("s", f"I am {SECRET}.")
        await kernel.submit_result("s", "3", {"to": SECRET})
        assert (await kernel.resume_turn("s")).text == "Write to [email]."
        assert model.last.count("[email]") == 6
        assert not any(SECRET.encode() in file.read_bytes() for file in tmp_path.glob("db*") if file.is_file())


async def test_hooks_nest_in_the_order_given_and_are_told_of_the_turn():
    order = []

    class Named(Hooks):
        def __init__(self, name):
            self.name = name

        async def on_input(self, context, text):
            return f"{text} {self.name}"

        async def around_tool(self, context, tool_call, call):
            order.append((self.name, context.session_id, context.turn_id, context.deps, tool_call.name))
            return f"{self.name}({(await call()).text})"

    model = Model([call("read", tokens=0)])
    async with kernel_for(model, read, hooks=[Named("a"), Named("b")]) as kernel:
        await kernel.process_turn("s", "Go", turn_id="t", deps=7)
    assert order == [("a", "s", "t", 7, "read"), ("b", "s", "t", 7, "read")]
    assert [message.text for message in model.asked[-1].messages[::2]] == ["Go a b", "a(b())"]


async def test_a_blocked_input_is_raised_and_leaves_no_trace():
    class Guard(Hooks):
        async def on_input(self, context, text):
            if text != "Fine":
                raise Blocked("Not that.")
            return text

    async with kernel_for(Model(), hooks=[Guard()]) as kernel:
        await kernel.process_turn("s", "Fine")
        before = await kernel.read_events("s")
        for attempt in kernel.process_turn, kernel.start_turn, kernel.steer, kernel.pin:
            with pytest.raises(Blocked) as refusal:
                await attempt("s", "Bad")
            assert refusal.value.reason == "Not that."
        assert await kernel.read_events("s") == before


async def test_a_blocked_call_is_not_run_and_the_model_hears_why():
    class Guard(Hooks):
        async def around_tool(self, context, tool_call, call):
            raise Blocked("Ask first.")

    ran = []
    async with kernel_for(Model([call("erase")]), tool(lambda: ran.append(1), name="erase"), hooks=[Guard()]) as kernel:
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        [result] = await logged(kernel, ToolResult)
    assert (result.text, result.is_error, ran) == ("Ask first.", True, [])


async def test_a_blocked_reply_fails_the_turn_and_only_its_usage_is_logged():
    class Guard(Hooks):
        async def around_model(self, context, request, call):
            await call()
            raise Blocked("Rude.")

    async with kernel_for(Model([SECRET]), hooks=[Guard()]) as kernel:
        with pytest.raises(TurnFailed, match="Rude") as failure:
            await kernel.process_turn("s", "Go")
        assert isinstance(failure.value.__cause__, Blocked) and failure.value.turn.usage.output_tokens > 0
        assert SECRET not in str(await kernel.read_events("s"))


@pytest.mark.parametrize("method", ["on_input", "around_model", "around_tool"])
async def test_a_hook_that_forgets_to_return_fails_the_turn(method):
    async def forgetful(self, context, *arguments):
        if callable(arguments[-1]):
            await arguments[-1]()

    hook = type("Forgetful", (Hooks,), {method: forgetful})()
    async with kernel_for(Model([call("read", tokens=5)]), read, hooks=[hook]) as kernel:
        with pytest.raises(TurnFailed, match="must return"):
            await kernel.process_turn("s", "Go")


async def test_a_hook_cannot_blank_a_message():
    class Blank(Hooks):
        async def on_input(self, context, text):
            return " "

    async with kernel_for(Model(), hooks=[Blank()]) as kernel:
        with pytest.raises(InvalidCall, match="Blocked"):
            await kernel.process_turn("s", "Go")


async def test_readers_end_up_with_the_reply_that_the_hook_returned():
    async with kernel_for(Model([SECRET, "Plain"]), hooks=[Scrub()]) as kernel:
        assert await streamed(kernel) == [TextDelta(SECRET), TextReset(), TextDelta("[email]")]
        assert await streamed(kernel) == [TextDelta("Plain")]


async def test_held_deltas_reach_readers_only_as_the_hook_passed_them():
    async with kernel_for(Model([f"To {SECRET}"]), hooks=[Holding()]) as kernel:
        assert await streamed(kernel) == [TextDelta("To [email]")]


async def test_a_stop_logs_no_text_that_a_hook_has_not_seen():
    async def slow(request):
        model.emit(TextDelta(SECRET))
        await anyio.sleep_forever()

    async with kernel_for(model := Model(slow), hooks=[Scrub()]) as kernel:
        async with kernel.stream_turn("s", "Go") as stream:
            async for update in stream:
                if isinstance(update, TextDelta):
                    await kernel.stop("s")
        assert stream.turn.status == "stopped" and not await logged(kernel, AssistantMessage)


async def test_a_hook_may_ask_twice_or_never_and_all_usage_is_counted():
    class Picky(Hooks):
        async def around_model(self, context, request, call):
            with pytest.raises(AttributeError):
                request.messages.append(None)
            if request.messages[-1].text == "Cached":
                return "From the cache."
            await call()
            return await call()

    async with kernel_for(model := Model(["One.", "Two."]), hooks=[Picky()]) as kernel:
        twice, never = await kernel.process_turn("s", "Go"), await kernel.process_turn("s", "Cached")
        [discarded], [reply, _] = await logged(kernel, UsageRecorded), await logged(kernel, AssistantMessage)
    assert (twice.text, never.text, len(model.asked)) == ("Two.", "From the cache.", 2)
    assert twice.usage == discarded.usage + reply.usage and never.usage.total_tokens == 0


@pytest.mark.parametrize("own_summarizer", [False, True])
async def test_a_refusal_passes_through_a_hook_and_the_summary_says_what_it_is_for(own_summarizer):
    class Watch(Hooks):
        async def around_model(self, context, request, call):
            purposes.append(request.purpose)
            return await call()

    purposes, summarizer = [], ModelSummarizer(Model(name="other")) if own_summarizer else None
    model = Model([ProviderError("Too long.", "context")])
    async with kernel_for(model, hooks=[Watch()], summarizer=summarizer) as kernel:
        await kernel.import_messages("s", chatter(30))
        assert (await kernel.process_turn("s", "Go")).status == "completed"
    assert (purposes[0], set(purposes[1:-1]), purposes[-1]) == ("turn", {"summary"}, "turn")


def test_a_class_in_place_of_a_hook_is_named():
    with pytest.raises(TypeError, match="the class Scrub"):
        Agent(Model(), hooks=[Scrub])


async def test_a_parents_hooks_are_in_force_in_its_sub_agents_sessions():
    scout = Agent(Model([call("find")]), tools=[tool(lambda: SECRET, name="find")], name="scout")
    async with kernel_for(Model([call("scout", task="Find it")]), scout, hooks=[Scrub()]) as kernel:
        await kernel.process_turn("s", "Go")
    assert scout.provider.asked[-1].messages[-1].text == "[email]"


async def test_steering_a_sub_agent_passes_its_parents_hooks():
    async def steer(context: ToolContext):
        await context.kernel.steer(context.session_id, SECRET)

    scout = Agent(Model([call("steer")]), tools=[steer], name="scout")
    async with kernel_for(Model([call("scout", task="Go")]), scout, hooks=[Scrub()]) as kernel:
        await kernel.process_turn("s", "Go")
    assert scout.provider.asked[-1].messages[-1].text == "[email]"


async def within_timeout(call):
    async with asyncio.timeout(0.01):
        return await call()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("limited", [within_timeout, lambda call: asyncio.wait_for(call(), 0.01)])
async def test_a_hook_can_time_a_tool_out_in_asyncios_own_ways(limited):
    class Impatient(Hooks):
        async def around_tool(self, context, tool_call, call):
            try:
                return await limited(call)
            except TimeoutError:
                return "Too slow."

    async with kernel_for(model := Model([call("wait")]), Gate().tool, hooks=[Impatient()]) as kernel:
        await kernel.process_turn("s", "Go")
    assert model.last.endswith("Too slow.")


async def test_steering_between_turns_passes_the_hooks_of_the_agent_that_it_names():
    async with kernel_for(Model()) as kernel:
        guarded = Agent(Model(), hooks=[Scrub()])
        await kernel.pin("s", SECRET, agent=guarded)
        await kernel.steer("s", SECRET, agent=guarded)
        assert SECRET not in str(await kernel.read_events("s"))


async def test_a_hook_can_keep_an_external_call_from_being_handed_out():
    class Guard(Hooks):
        async def around_tool(self, context, tool_call, call):
            if "secret" in tool_call.arguments:
                raise Blocked("Not that file.")
            seen.append((result := await call()).text)
            return result

    seen, model = [], Model([[call("open", "1", path="secret"), call("open", "2", path="notes")]])
    async with kernel_for(
        model, tool(lambda path: None, name="open", external=True), hooks=[Scrub(), Guard()]
    ) as kernel:
        [asked] = (await kernel.process_turn("s", "Go")).pending_results
        await kernel.submit_result("s", asked.call_id, "Opened.")
        await kernel.resume_turn("s")
    assert [message.text for message in model.asked[-1].messages[2:]] == ["Not that file.", "Opened."]
    assert (asked.arguments, seen) == ({"path": "notes"}, ["Opened."])
