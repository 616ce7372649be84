import os
import shutil
from pathlib import Path

import anyio
import pytest

from foldline.kernel import RuntimeKernel
from foldline.kernel.stores import SQLiteStore, StoreError
from foldline.kernel.stores.contract import extend, opened
from foldline.kernel.stores.sqlite.backup import back_up
from support.sqlite import files, sql


def test_a_backup_is_one_private_file_that_opens_as_a_store(foldline, imported, orders, tmp_path):
    imported(orders)
    (tmp_path / "safe").mkdir()
    assert foldline("backup", "safe/copy.db").out.startswith("Copied 1 session to safe/copy.db (0.")
    assert [(file.name, file.stat().st_mode & 0o777) for file in (tmp_path / "safe").iterdir()] == [("copy.db", 0o600)]
    assert foldline("export", "s", "--store", "safe/copy.db").out == foldline("export", "s").out


def test_a_file_is_replaced_only_when_asked(foldline, imported, orders, tmp_path):
    imported(orders)
    (tmp_path / "copy.db").write_text("precious")
    assert "--force" in foldline("backup", "copy.db", code=2).err
    assert (tmp_path / "copy.db").read_text() == "precious"
    done = foldline("backup", "copy.db", "--force", "--json").json
    assert done == {"file": "copy.db", "sessions": 1, "bytes": os.path.getsize("copy.db")}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["foldline.db", "--force"], 2, "store's own files"),
        (["foldline.db-wal"], 2, "store's own files"),
        (["absent/copy.db"], 2, "does not exist"),
        ([".", "--force"], 2, "not a file"),
        (["-"], 2, "standard output"),
        (["live.db", "--force"], 2, "in use"),
        (["copy.db", "--store", "absent.db"], 3, "no store"),
        (["copy.db", "--store", "given.json"], 1, "not a Foldline store"),
        (["copy.db", "--store", ":memory:"], 2, "in memory"),
        (["copy.db", "--store", "postgresql://me:hunter2@127.0.0.1/db"], 2, "pg_dump --schema=foldline"),
    ],
)
def test_a_backup_that_cannot_be_made_says_why_and_leaves_nothing(
    foldline, imported, tmp_path, arguments, code, message
):
    imported([{"role": "user", "content": "Hello"}])
    (tmp_path / "live.db-wal").touch()
    before = files(tmp_path)
    said = " ".join(foldline("backup", *arguments, code=code).err.split())
    assert message in said and "hunter2" not in said
    assert files(tmp_path) == before


def test_a_backup_leaves_a_store_of_format_1_as_it_is(foldline):
    shutil.copyfile(Path(__file__).parents[1] / "kernel" / "stored_format_1.sqlite", "foldline.db")
    foldline("backup", "copy.db")
    assert [sql(name, "PRAGMA user_version") for name in ("foldline.db", "copy.db")] == [[(1,)]] * 2
    foldline("verify", "s", "--store", "copy.db")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_backup_is_of_one_moment_though_commits_never_stop(tmp_path):
    async with RuntimeKernel(store=tmp_path / "live.db") as kernel:
        messages = [{"role": "user", "content": "word " * 20}]
        events = await kernel.import_messages("s", messages * 5000)
        commits = []

        def commit_meanwhile():
            commits.append(anyio.from_thread.run(kernel.import_messages, "s", messages, token=token))
            return False

        token = anyio.lowlevel.current_token()
        await anyio.to_thread.run_sync(
            lambda: back_up(tmp_path / "live.db", tmp_path / "copy.db", cancelled=commit_meanwhile)
        )
    async with RuntimeKernel(store=tmp_path / "copy.db") as kernel:
        assert commits and (await kernel.verify_session("s")).events == events


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_cancelled_backup_leaves_the_old_one(tmp_path):
    async with opened(SQLiteStore(tmp_path / "live.db")) as store:
        await extend(store, "s", *[b"{}"] * 5000)
    (tmp_path / "copy.db").write_text("old")
    before = files(tmp_path)
    with pytest.raises(StoreError, match="interrupted"):
        back_up(tmp_path / "live.db", tmp_path / "copy.db", replace=True, cancelled=lambda: True)
    assert files(tmp_path) == before


def test_a_tilde_that_names_no_user_is_part_of_a_file_name(foldline, imported, orders, tmp_path):
    imported(orders)
    foldline("backup", "~copy.db")
    foldline("export", "s", "--store", "~copy.db", "-o", "out.json")
    assert (tmp_path / "~copy.db").is_file()
    assert (tmp_path / "out.json").read_text() == foldline("export", "s").out
