"""Checks of forks, and of the blobs that they share."""

from __future__ import annotations

from foldline.kernel.stores.base import EMPTY, Rewrite, SessionInfo, Store

from .harness import accepted, bodies_of, chained, check, expect, extend, info_of, log_status, sha256


@check
async def a_fork_copies_a_prefix_and_goes_its_own_way(store: Store, other: Store) -> None:
    point = await extend(store, "s", b"1", b"2", label="label")
    await extend(store, "s", b"3", label="label")
    await store.fork("s", "fork", point)
    expect(await other.head("fork"), point)
    await extend(other, "fork", b"other")
    expect(await bodies_of(store, "fork"), [b"1", b"2", b"other"])
    expect(await bodies_of(store, "s"), [b"1", b"2", b"3"])
    expect(await store.locate("fork", "label", 3, 10), [2, 1])


@check
async def a_fork_onto_a_session_or_from_a_changed_one_is_refused(store: Store, other: Store) -> None:
    point, taken = await extend(store, "s", b"1"), await extend(store, "taken", b"other")
    for source, new, through in ("s", "taken", point), ("s", "s", point), ("s", "new", taken), ("absent", "new", point):
        expect(await accepted(store.fork(source, new, through)), False)
    expect([await store.head(name) for name in ("s", "taken", "new")], [point, taken, EMPTY])


@check
async def a_blob_lasts_as_long_as_a_session_refers_to_it(store: Store, other: Store) -> None:
    early, late = b"early\0", b"late" * 100_000
    await extend(store, "s", b"1", blob=early)
    point = await extend(store, "s", b"2", blob=early)
    await extend(store, "s", b"3", blob=late)
    expect(await other.read_blob(sha256(late)), late)
    await store.fork("s", "fork", point)
    await store.delete("s")
    expect([await other.read_blob(sha256(blob)) for blob in (early, late)], [early, None])
    expect(await bodies_of(other, "fork"), [b"1", b"2"])
    await store.delete("fork")
    expect(await other.read_blob(sha256(early)), None)


@check
async def a_fork_has_its_sources_metadata_and_neither_its_parent_nor_its_index(store: Store, other: Store) -> None:
    await log_status(store, "s", "running", "parent")
    point = await log_status(store, "s", "running")
    await store.set_metadata("s", {"user": "u"})
    await store.write_index("s", point, None, {0: b"root"})
    await store.fork("s", "fork", point, "completed")
    await store.set_metadata("s", {"user": "another"})
    await extend(store, "fork", b"{}")
    [info] = await other.sessions("", 10, where={"user": "u"}, statuses=["completed"], order="recent")
    expect(info, SessionInfo("fork", 3, info.updated_at, "completed", {"user": "u"}, "", inherited=2))
    expect([await other.read_index("fork", [0]), (await info_of(other, "s")).inherited], [{}, 0])


@check
async def forks_stay_related_through_deletes_and_rewrites(store: Store, other: Store) -> None:
    point = await extend(store, "s", b"1")
    await extend(store, "stranger", b"1")
    expect([await other.relatives(name) for name in ("s", "absent")], [[], []])
    for source, new in ("s", "b"), ("b", "c"), ("s", "a"):
        await store.fork(source, new, point)
    expect(sorted(await other.relatives("s")), ["a", "b", "c"])
    await store.delete("s", "b")
    await store.rewrite([Rewrite("c", point, chained(EMPTY, [b"changed"]))])
    await extend(store, "s", b"1")
    expect([await other.relatives(name) for name in ("a", "c", "s", "stranger")], [["c"], ["a"], [], []])
    expect((await info_of(other, "c")).inherited, 1)
