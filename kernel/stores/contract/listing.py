"""Checks of metadata, statuses and the list of sessions."""

from __future__ import annotations

from itertools import product

import anyio

from foldline.kernel.stores.base import SessionInfo, Store

from .harness import accepted, bodies_of, chained, check, expect, extend, ids_of, info_of, log_status


@check
async def sessions_are_listed_by_code_point_whatever_their_ids(store: Store, other: Store) -> None:
    widest = "".join(chr(0x20000 + n * 37) for n in range(512))
    names = ["a", "A", "a ", "a/b", "é", "e\u0301", "\uffee", "01", "1", "NULL", "'; --", '{"\\%_,}', widest]
    for name in names:
        await extend(store, name, name.encode(), b"{}")
    listed: list[str] = []
    while page := await other.sessions(listed[-1] if listed else "", 5):
        expect([(info.events, info.updated_at > 1e9) for info in page], [(2, True)] * min(len(page), 5))
        listed += [info.session_id for info in page]
    expect(listed, sorted(names))
    expect([(await bodies_of(store, name))[0].decode() for name in names], names)


@check
async def an_append_sets_the_status_and_only_the_first_sets_the_parent(store: Store, other: Store) -> None:
    expect(await store.info("s"), None)
    await log_status(store, "s", None, "parent")
    info = await info_of(other, "s")
    expect(info, SessionInfo("s", 1, info.updated_at, "", {}, "parent"))
    stale = await log_status(store, "s", "running", "another")
    await log_status(store, "s", None)
    expect(await accepted(store.append("s", stale, chained(stale, [b"{}"]), (), "failed")), False)
    info = await info_of(other, "s")
    expect((info.events, info.status, info.parent), (3, "running", "parent"))
    await log_status(store, "s", "")
    expect(await other.sessions("", 10, statuses=[""], subagents=True), [await info_of(store, "s")])


@check
async def metadata_is_merged_and_leaves_the_rest_as_it_is(store: Store, other: Store) -> None:
    expect(await store.set_metadata("s", {"user": "u"}), False)
    expect(await store.info("s"), None)
    head = await extend(store, "s", b"{}")
    before = await info_of(store, "s")
    expect(before.metadata, {})
    longest = "".join(chr(0x20000 + n * 7) for n in range(4096))
    odd = {"'; --": '{"\\%_,}\n', "$.a": "", "1": "01", "null": "null", longest[:128]: longest}
    expect(await store.set_metadata("s", {"user": "u", "title": "old", "draft": "yes", **odd}), True)
    expect(await other.set_metadata("s", {"title": "new", "draft": None, "absent": None}), True)
    expect(await other.set_metadata("s", {}), True)
    after = await info_of(store, "s")
    expect(after.metadata, {"user": "u", "title": "new", **odd})
    expect((after.updated_at, await store.head("s")), (before.updated_at, head))
    for where in odd, *({name: value} for name, value in odd.items()):
        expect(await store.sessions("", 10, where=where, order="recent"), [after])
    for where in {"title": "old"}, {"draft": "yes"}, {"1": "1"}, {"absent": ""}, {"user": "U"}:
        expect(await ids_of(store, where=where) + await ids_of(store, where=where, order="recent"), [])


@check
async def racing_changes_to_metadata_are_all_kept(store: Store, other: Store) -> None:
    await extend(store, "s", b"{}")
    async with anyio.create_task_group() as group:
        for n in range(10):
            group.start_soon((store, other)[n % 2].set_metadata, "s", {f"key{n}": "set", "shared": str(n)})
            group.start_soon(log_status, (other, store)[n % 2], "s" if n == 5 else f"s{n}", "completed")
    info = await info_of(store, "s")
    expect(len(info.metadata), 11)
    expect(await other.sessions("", 10, where=info.metadata, statuses=["completed"], order="recent"), [info])


@check
async def every_filter_holds_in_both_orders(store: Store, other: Store) -> None:
    for n in range(18):
        name = f"s{n * 7 % 18:02}"
        await log_status(store, name, "running", "parent" if n % 5 == 0 else "")
        await store.set_metadata(name, {"user": f"u{n % 2}", "team": f"t{n % 3}"})
    for n in range(0, 18, 2):
        await log_status(store, f"s{n * 5 % 17:02}", ("completed", "failed")[n % 4 // 2])
    by_id = [await info_of(store, f"s{n:02}") for n in range(18)]
    by_recency = sorted(by_id, key=lambda info: (info.updated_at, info.session_id), reverse=True)
    filters: list[dict[str, str]] = [{}, {"user": "u1"}, {"user": "u0", "team": "t1"}, {"user": "t1"}]
    for where, statuses, subagents in product(filters, [(), ["running"], ["failed", "completed"]], [False, True]):
        for order, everything in ("id", by_id), ("recent", by_recency):
            wanted = [
                info.session_id
                for info in everything
                if where.items() <= info.metadata.items()
                and (not statuses or info.status in statuses)
                and (subagents or not info.parent)
            ]
            expect(await ids_of(other, where=where, statuses=statuses, order=order, subagents=subagents), wanted)
    expect(await other.sessions("", 0, order="recent"), [])


@check
async def a_page_of_recent_sessions_follows_one_that_has_changed_or_gone(store: Store, other: Store) -> None:
    for name in "cadb":
        await log_status(store, name, "completed")
    first = await other.sessions("", 2, order="recent")
    expect([info.session_id for info in first], ["b", "d"])
    rest = [await info_of(store, name) for name in "ac"]
    expect(await other.sessions("d", 10, order="recent"), rest)
    await log_status(store, "d", "running")
    expect(await ids_of(other, order="recent"), ["d", "b", "a", "c"])
    expect(await other.sessions(first[-1], 10, order="recent"), rest)
    await store.delete("d")
    expect(await other.sessions(first[-1], 10, order="recent"), rest)
    expect(await other.sessions("d", 10, order="recent"), [])
