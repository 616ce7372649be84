"""The checks that every store must pass. They need no test framework, and fit any:

@pytest.mark.anyio
@pytest.mark.parametrize("check", CHECKS)
async def test_my_store(check, tmp_path):
    await run_check(check, lambda: MyStore(tmp_path))
"""

from . import erasing, forks, index, listing, log, ownership, signals  # noqa: F401  Each adds to CHECKS.
from .harness import CHECKS, chained, extend, opened, run_check

__all__ = ["CHECKS", "chained", "extend", "opened", "run_check"]
