"""No request that a provider refuses, in whatever words, strands its session."""

import pytest

from foldline.kernel import Agent, TurnFailed
from foldline.runtime import Media, ProviderError
from support.model import Model, call, kernel_for, shown

pytestmark = pytest.mark.anyio

REFUSAL = ProviderError("Invalid input.", status=400)
GOOD, BAD = Media("image/png", b"good"), Media("image/png", b"bad", "scan.png")


def files(request):
    return [part.data for message in request.messages for part in message.parts if isinstance(part, Media)]


async def test_only_the_attachment_that_was_refused_is_withheld_and_only_from_that_provider(tmp_path):
    model, other = Model(lambda request: REFUSAL if b"bad" in files(request) else "OK"), Model(name="other")
    async with kernel_for(model, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", ["One", GOOD])
        await kernel.process_turn("s", ["Two", BAD])
    async with kernel_for(model, store=tmp_path / "db") as kernel:
        await kernel.process_turn("s", "Three")
        await kernel.process_turn("s", "Four", agent=Agent(other))
    assert [files(request) for request in model.asked] == [[b"good"], [b"good", b"bad"], [b"good"], [b"good"]]
    assert "scan.png, not shown, because the provider refused it" in model.last
    assert files(other.asked[0]) == [b"good", b"bad"]


async def test_what_was_withheld_on_a_wrong_guess_is_shown_again():
    async with kernel_for(model := Model(lambda request: REFUSAL)) as kernel:
        with pytest.raises(TurnFailed, match="Invalid input"):
            await kernel.process_turn("s", ["Look", GOOD])
        model.script = lambda request: "OK"
        await kernel.resume_turn("s")
    assert files(model.asked[-1]) == [b"good"]


@pytest.mark.parametrize("source", ["request", "result"])
async def test_a_text_that_a_filter_refuses_fails_its_own_turn_and_no_later_one(source):
    def fetch():
        return "FORBIDDEN"

    def filtered(request):
        if "FORBIDDEN" in shown(request):
            return REFUSAL
        return call("fetch") if request.messages[-1].text == "Fetch" else "OK"

    async with kernel_for(model := Model(filtered), fetch) as kernel:
        await kernel.process_turn("s", "Hello")
        with pytest.raises(TurnFailed):
            await kernel.process_turn("s", "FORBIDDEN" if source == "request" else "Fetch")
        for prompt in "Something else", "And more":
            assert (await kernel.process_turn("s", prompt)).status == "completed"
        assert "FORBIDDEN" in str(await kernel.export_messages("s"))
    assert all(text in model.last for text in ("Hello", "Something else", "because the provider refused it"))
