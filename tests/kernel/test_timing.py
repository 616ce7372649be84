"""What depends on the clock, on one that moves only when it is told to."""

import pytest

from foldline.runtime import CompactionFailed
from support.model import Gate, Model, broken, call, chatter, idle, kernel_for, logged, words

pytestmark = pytest.mark.trio


@pytest.mark.parametrize(("seconds", "attempts"), [(59, 3), (61, 4)])
async def test_a_failing_summarizer_is_tried_again_a_minute_later_in_the_same_turn(mock_clock, seconds, attempts):
    async def work(pause: int = 0):
        mock_clock.jump(pause)

    steps = [[words(300), call("work")]] * 40
    model = Model([*steps, call("work", pause=seconds), *steps], 4000)
    async with kernel_for(model, work, summarizer=broken) as kernel:
        await kernel.process_turn("s", "Go")
        assert len(await logged(kernel, CompactionFailed)) == attempts


async def test_a_turn_waits_three_minutes_at_most_for_a_summary(mock_clock):
    gate = Gate()
    async with kernel_for(Model(window=4000), summarizer=gate) as kernel:
        await kernel.import_messages("s", chatter(40))
        turn = await kernel.start_turn("s", "Go")
        await gate.reached.wait()
        mock_clock.jump(180)
        await idle(kernel)
        assert (await kernel.read_turn("s", turn.turn_id)).status == "completed"
        assert [failure.reason for failure in await logged(kernel, CompactionFailed)] == ["deadline"]
