"""Checks of deleting and rewriting."""

from __future__ import annotations

from foldline.kernel.stores.base import EMPTY, Head, Rewrite, SessionInfo, Store

from .harness import accepted, bodies_of, chained, check, expect, extend, ids_of, info_of, log_status, sha256


@check
async def a_deleted_session_starts_afresh_and_its_neighbours_are_untouched(store: Store, other: Store) -> None:
    for name in "s/child", "s":
        head = await extend(store, name, b"1", b"2", label="label")
        await store.write_index(name, head, None, {0: b"root"})
    await other.delete("s")
    expect(await accepted(store.append("s", head, chained(head, [b"3"]))), False)
    expect([info.session_id for info in await store.sessions("", 10)], ["s/child"])
    await extend(store, "s", b"new", b"new")
    expect(await bodies_of(store, "s"), [b"new", b"new"])
    expect([await store.read_index(name, [0]) for name in ("s", "s/child")], [{}, {0: b"root"}])
    expect([await store.locate(name, "label", 2, 10) for name in ("s", "s/child")], [[], [2, 1]])


@check
async def several_sessions_are_deleted_at_once_with_all_that_they_have(store: Store, other: Store) -> None:
    for name in "abc":
        head = await extend(store, name, b"1", blob=b"all" if name == "c" else b"a and b")
        await store.set_metadata(name, {"user": "u"})
        await store.write_index(name, head, None, {0: b"root"})
    await store.delete()
    await store.delete("a", "absent", "b", "a")
    expect([await other.info("a"), await other.read_blob(sha256(b"a and b"))], [None, None])
    await extend(store, "a", b"1")
    expect([await other.read_index(name, [0]) for name in "abc"], [{}, {}, {0: b"root"}])
    expect([await ids_of(other, where={"user": "u"}, order=order) for order in ("id", "recent")], [["c"], ["c"]])
    expect(await ids_of(other, order="recent"), ["a", "c"])


@check
async def a_rewrite_replaces_rows_and_empties_the_index(store: Store, other: Store) -> None:
    kept = await log_status(store, "s", "completed", "parent")
    old = await extend(store, "s", b"secret", b"3", label="old", blob=b"picture")
    lone = await extend(store, "t", b"secret")
    for name, head in ("s", old), ("t", lone):
        await store.set_metadata(name, {"title": "secret", "user": "u"})
        await store.write_index(name, head, None, {0: b"secret", 9: b"secret"})
    rows = chained(kept, [b"clean", b"3", b"redacted"], "new")
    await store.rewrite([Rewrite("s", old, rows, {"title": "clean"}), Rewrite("t", lone, chained(EMPTY, [b"clean"]))])
    expect(await other.read("s", 1, 10), chained(EMPTY, [b"{}"]) + rows)
    expect([await other.head("s"), await bodies_of(other, "t")], [Head(4, rows[-1].digest), [b"clean"]])
    expect([await other.locate("s", label, 10, 10) for label in ("old", "new")], [[], [4, 3, 2]])
    expect([await other.read_index(name, [0, 9]) for name in "st"], [{}, {}])
    expect(await other.read_blob(sha256(b"picture")), b"picture")
    info = await info_of(other, "s")
    expect(info, SessionInfo("s", 4, info.updated_at, "completed", {"title": "clean"}, "parent"))
    expect(await ids_of(other, where={"title": "secret"}, order="recent", subagents=True), ["t"])
    expect(await accepted(store.append("s", old, chained(old, [b"late"]))), False)
    expect((await extend(other, "s", b"5")).count, 5)


@check
async def a_rewrite_with_one_stale_head_changes_no_session(store: Store, other: Store) -> None:
    first, stale = await extend(store, "a", b"1"), await extend(store, "b", b"1")
    await extend(other, "b", b"2")
    await store.write_index("a", first, None, {0: b"root"})
    rows = chained(EMPTY, [b"changed"])
    for wrong in Rewrite("b", stale, rows), Rewrite("absent", stale, rows):
        expect(await accepted(store.rewrite([Rewrite("a", first, rows, {"title": "changed"}), wrong])), False)
    expect([await bodies_of(other, name) for name in ("a", "b", "absent")], [[b"1"], [b"1", b"2"], []])
    expect([(await info_of(other, "a")).metadata, await other.read_index("a", [0])], [{}, {0: b"root"}])
