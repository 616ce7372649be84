"""What depends on the clock, on one that moves only when it is told to."""

import anyio
import pytest

from foldline.runtime import CompactionFailed, CompactionPolicy
from support.model import SUMMARY, Gate, Model, broken, call, chatter, idle, kernel_for, logged, words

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


def trickling(clock, minutes):
    async def summarize(span):
        for _ in range(minutes):
            clock.jump(60)
            await anyio.wait_all_tasks_blocked()
            span.progress()
        return SUMMARY

    return summarize


@pytest.mark.parametrize(("deadline", "reason"), [(None, None), (300, "deadline")])
async def test_a_summarizer_that_makes_progress_is_given_up_only_at_a_deadline_that_is_set(
    mock_clock, deadline, reason
):
    policy = CompactionPolicy(deadline=deadline)
    async with kernel_for(Model(), summarizer=trickling(mock_clock, 30), policy=policy) as kernel:
        await kernel.import_messages("s", chatter(40))
        assert (await kernel.compact_session("s")).reason == reason


@pytest.mark.parametrize(("minutes", "degraded"), [(6, False), (10**6, True)])
async def test_a_turn_that_cannot_be_sent_waits_ten_minutes_at_most(mock_clock, minutes, degraded):
    async with kernel_for(Model(window=4000), summarizer=trickling(mock_clock, minutes)) as kernel:
        await kernel.import_messages("s", chatter(40))
        assert (await kernel.process_turn("s", "Go")).status == "completed"
        assert (await kernel.read_context("s")).checkpoint.degraded == degraded
        assert mock_clock.current_time() <= 660


async def test_a_turn_that_can_be_sent_goes_on_after_three_minutes_and_the_fold_still_lands(mock_clock):
    async with kernel_for(model := Model(window=4000), summarizer=trickling(mock_clock, 6)) as kernel:
        await kernel.import_messages("s", chatter(23))
        await kernel.process_turn("s", "Go")
        await idle(kernel)
        assert "<checkpoint>" not in model.last and not (await kernel.read_context("s")).checkpoint.degraded
