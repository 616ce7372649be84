import pytest

from foldline.kernel.stores import SQLiteStore, open_store
from foldline.kernel.stores.contract import CHECKS, run_check

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("check", CHECKS)
async def test_a_shared_store_keeps_the_contract(check, spec):
    await run_check(check, lambda: open_store(spec))


@pytest.mark.parametrize("check", CHECKS)
async def test_the_store_in_memory_keeps_the_contract(check):
    store = open_store(":memory:")
    await run_check(check, lambda: store)


class Unfenced(SQLiteStore):
    async def append(self, session_id, expected, rows, *rest):
        if await self.head(session_id) == expected:
            await super().append(session_id, expected, rows, *rest)


class Generous(SQLiteStore):
    async def own(self, session_id):
        return True


class Hoarding(SQLiteStore):
    async def delete(self, *session_ids):
        pass


@pytest.mark.parametrize("faulty", [Unfenced, Generous, Hoarding])
async def test_the_contract_catches_a_faulty_store(faulty):
    with pytest.raises(AssertionError, match="The store gave"):
        for check in CHECKS:
            store = faulty(":memory:")
            await run_check(check, lambda store=store: store)
