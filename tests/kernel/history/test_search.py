import json
from datetime import UTC, datetime

import pytest
from msgspec.structs import replace

from foldline.kernel.history.search import catch_up_index, search
from foldline.runtime import TurnStarted
from foldline.runtime.log.events import Rewound
from foldline.runtime.search.terms import key_of
from support.history import asks, says, uses
from support.search import found, log, write

__all__ = ["log"]
pytestmark = pytest.mark.anyio

CHATTER = [says(f"nothing much, number {n}") for n in range(20)]

FINDABLE = {
    "see /srv/app/billing/invoice_v2.py:40": ["/srv/app/billing/invoice_v2.py", "billing/invoice_v2", "invoice"],
    r"saved to C:\temp\notes\report.docx": [r"C:\temp\notes\report.docx", "temp/notes", "report.docx"],
    "call parseHTTPResponse()": ["parseHTTPResponse", "parsehttpresponse", "HTTPResponse", "parse response"],
    "MAX_RETRY_COUNT = 3": ["MAX_RETRY_COUNT", "retry_count", "maxRetryCount"],
    "job 3f2b8c1e-77aa-4c0d-9e21-0b5d6f7a8c90": ["3f2b8c1e-77aa-4c0d-9e21-0b5d6f7a8c90", "3f2b8c1e"],
    "Réunion à Zürich, Hauptstraße": ["zurich", "Zu\u0308rich", "REUNION", "hauptstrasse"],
    "客户要求退款，订单号AB1234已取消": ["退款", "款", "AB1234", "订单号AB1234", "ＡＢ１２３４", "退款的订单"],
    "東京タワーのチケット": ["タワー", "東京", "ﾁｹｯﾄ"],
    "서울에서 회의": ["서울"],
    "จองโรงแรมที่เชียงใหม่": ["โรงแรม"],
    "मुझे हिन्दी पसंद है": ["हिन्दी"],
    "Перевод отправлен": ["перевод"],
    json.dumps({"city": "北京", "log": "first\nsecondline"}): ["北京", "secondline"],
    "\x1b[31mtest_checkout\x1b[0m failed": ["test_checkout"],
    "تم إرسال الطَّلَب أمس": ["الطلب", "أمس إرسال"],
    "ஆர்டர் அனுப்பப்பட்டது": ["ஆர்டர்"],
    "Η παραγγελία ακυρώθηκε": ["ΠΑΡΑΓΓΕΛΙΑ"],
    "shipped 🚀 today": ["🚀"],
    "我的猫叫咪咪": ["谁养了猫"],
    "two refunds were issued": ["refund", '"were issued"'],
}


async def test_paths_identifiers_and_every_script_can_be_found(log):
    await write(log, *map(says, FINDABLE))
    for seq, (text, queries) in enumerate(FINDABLE.items(), 1):
        for query in queries:
            assert (await found(log, query))[:1] == [seq], (text, query)


async def test_any_query_is_just_text(log):
    await write(log, says("cats AND dogs"), says("cats"), says("NEAR(a b) col:x"))
    assert await found(log, "cats AND") == [1, 2]
    assert await found(log, "NEAR(a b") == [3]
    for query in ["", " ", '"', "*", "^", "(", "\0", "\ud800", "\\ud800", "'; DROP TABLE events; --", "zz " * 50_000]:
        assert await found(log, query) == []


async def test_the_phrase_comes_first_then_all_words_then_the_rarest(log):
    await write(log, says("the blue door"), says("a door, the blue one"), says("blue"), *[says("the door")] * 30)
    assert await found(log, "the blue door", 3) == [1, 2, 3]


async def test_an_old_match_is_found_behind_many_that_only_share_its_words(log):
    await write(log, says("the blue door in src/app/main.py"))
    await write(log, *[says(f"door the blue {n}") for n in range(150)], *[says("src app main py")] * 1100)
    assert await found(log, "the blue door", 1) == [1]
    assert await found(log, "app/main.py", 1) == [1]


async def test_a_hit_is_the_passage_around_the_match(log):
    text = "Größe ﬁller " * 5000 + "the Code is 7731 " + "filler " * 5000
    await write(log, *uses("fetch", text))
    for query in ("Code is 7731", "code IS 7731", "7731 code"):
        (hit,) = await search(log, query)
        assert (hit.seq, hit.role) == (2, "tool")
        assert "the Code is 7731" in hit.text
        assert len(hit.text) < 400
        assert text[hit.offset :].startswith(hit.text)


async def test_arguments_are_searched_as_the_tool_received_them(log):
    await write(log, *uses("write", rows=[{"body": 'one\nsay "héllo"'}]))
    (hit,) = await search(log, 'say "héllo"')
    assert 'one\nsay "héllo"' in hit.text


async def test_earlier_recalls_are_not_found_again(log):
    await write(log, asks("the code is KX_9"), *uses("search_history", "KX_9", query="KX_9"))
    await write(log, *uses("read_history", "the code is KX_9"))
    assert await found(log, "KX_9") == [1]


async def test_what_the_user_said_comes_first_and_repeats_last(log):
    await write(log, asks("use KX_9"), says("KX_9 was refused"), *[says("KX_9 pending")] * 10)
    assert await found(log, "KX_9", 3) == [1, 12, 2]


async def test_a_search_reads_no_more_of_a_longer_log(log):
    read, rows = log.store.read, []

    async def counting(*arguments, **options):
        rows.extend(page := await read(*arguments, **options))
        return page

    log.store.read = counting
    costs = []
    for size in (400, 1600):
        await write(log, *[says(f"common words {n}") for n in range(size)])
        await catch_up_index(log)
        rows.clear()
        await search(log, "words common")
        await search(log, "common absent")
        costs.append(len(rows))
    assert 0 < costs[1] <= costs[0]


async def test_a_question_finds_other_forms_of_its_words_and_ignores_how_it_is_put(log):
    await write(log, says("I painted two sunrises in those days"), *CHATTER, says("When did you do that to the cat?"))
    assert await found(log, "When did you paint the sunrise?") == [1]
    assert await found(log, "which day") == [1]
    assert await found(log, "did you do that") == [22]


async def test_the_answer_to_a_matching_question_is_found_with_it(log):
    await write(log, *CHATTER, says("Which city do you live in?"), asks("Porto."), *CHATTER)
    assert await found(log, "the user's city") == [21, 22]
    assert await found(log, "city") == [21]


async def test_a_message_counts_for_more_among_others_on_the_subject(log):
    await write(log, says("about the lease"), says("it ends in March"), *CHATTER, says("it ends in April"))
    ranked = await found(log, "when does the lease end")
    assert ranked.index(2) < ranked.index(23)


async def test_a_long_message_does_not_win_by_having_the_words_far_apart(log):
    padding = "lorem ipsum " * 300
    await write(log, says("the invoice is overdue"), *CHATTER, says(f"{padding} overdue {padding} invoice, invoice"))
    assert await found(log, "overdue invoices") == [1, 22]


async def test_a_short_message_is_found_behind_hundreds_of_long_ones_with_its_words(log):
    padding = "lorem ipsum " * 70
    await write(log, says("overdue: the invoice"), *[says(f"overdue {padding} invoice {n}") for n in range(300)])
    await write(log, *[says("nothing")] * 300)
    assert await found(log, "invoices overdue", 1) == [1]


async def test_an_old_phrase_is_found_behind_thousands_with_its_words_in_another_order(log):
    await write(log, says("a blue door"), *[says(f"door blue {n}") for n in range(3000)])
    assert await found(log, "blue door", 1) == [1]


async def test_common_words_find_the_one_old_message_that_has_them_together(log):
    await write(
        log, says("the door was blue"), *[says("blue sky"), says("-"), says("-"), says("a door"), *CHATTER[:2]] * 400
    )
    assert await found(log, "blue doors", 1) == [1]


async def test_copies_of_one_message_do_not_crowd_out_another(log):
    text = "the KX_9 build failed " + "again and " * 30
    await write(log, says("KX_9 was a build that nobody " + "wanted " * 90), *CHATTER, *[says(text)] * 70)
    assert await found(log, "KX_9", 2) == [91, 1]
    assert (await found(log, "failed builds", 2))[1] == 1


async def test_a_label_that_looks_like_a_stop_word_still_counts(log):
    await write(log, says("plan A was dropped"), *CHATTER, says("plan B was dropped"), *CHATTER)
    assert await found(log, "who dropped plan A?") == [1, 22]


async def test_a_phrase_is_found_across_a_line_break(log):
    await write(log, says("do not\n    deploy on Friday"), asks("Friday: deploy, do not wait on it"))
    assert await found(log, "do not deploy on Friday") == [1, 2]


async def test_a_huge_message_is_one_hit_and_every_part_of_it_can_be_found(log):
    text = " ".join(f"row{n} said hello" for n in range(9000))
    await write(log, says("hello there"), *uses("dump", text))
    assert await found(log, "hello") == [3, 1]
    for at in (0, 31_990, 32_990, 63_990, len(text) - 60):
        phrase = " ".join(text[at : at + 60].split()[1:-1])
        hit = (await search(log, phrase))[0]
        assert phrase in hit.text
        assert text[hit.offset :].startswith(hit.text)


async def test_a_word_that_only_shares_a_key_is_no_hit(log):
    assert key_of("plumless") == key_of("buckeroo")
    await write(log, says("plumless"))
    assert await found(log, "buckeroo") == []


async def test_a_limit_may_be_zero_or_more_than_there_is(log):
    assert await found(log, "nothing") == []
    await write(log, *CHATTER * 20)
    assert await found(log, "nothing", 0) == []
    for query in "nothing", "numbers of nothing":
        assert sorted(await found(log, query, 10**20)) == list(range(1, 401))
    with pytest.raises(ValueError, match="0 or more"):
        await found(log, "nothing", -1)


async def test_a_hit_gives_its_date_and_speaker(log):
    named = replace(asks("KX_1"), at=1_700_000_000_000, extra={"name": "Ann\nLee"})
    await write(log, named, *uses("fetch", "KX_2"), replace(says("KX_3"), at=2**62, extra={"name": 7}))
    hits = [(await search(log, f"KX_{n}"))[0] for n in (1, 2, 3)]
    assert [hit.speaker for hit in hits] == ["user Ann Lee", "tool fetch", "assistant"]
    assert [hit.date for hit in hits] == [datetime(2023, 11, 14, 22, 13, 20, tzinfo=UTC), None, None]


async def test_what_was_rewound_is_found_only_on_request_and_crowds_nothing_out(log):
    await write(log, says("plan A"), TurnStarted(), *[asks(f"plan B{n}") for n in range(300)])
    assert await found(log, "plan", 1) == [302]
    await write(log, Rewound(first=2), says("plan C"))
    assert await found(log, "plan") == [304, 1]
    assert sorted(await found(log, "which plans")) == [1, 304]
    assert await found(log, "B7") == []
    assert await found(log, "B7", include_rewound=True) == [10]
