"""Time one page of the 20 newest sessions in a small store and in a large one. Exits with 1 if a ratio is over 2."""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import anyio

from foldline.kernel.stores import EMPTY, open_store
from foldline.kernel.stores.contract import chained, opened
from tests.support.postgres import Cluster, scratch_database

PAGE = 20
SMALL = 1000
MOST_RATIO = 2
ROUNDS = 200
WRITERS = 200  # Sessions that are made at once, so that they share commits.

# Each session has both a `user`, who has 50 of them, and a `team`, one of which has nine in ten. What is listed is
# among the oldest where it can be, so that a walk from the newest would have to pass all the others.
LISTINGS = {
    "a user with 50 sessions": {"where": {"user": "u0"}},
    "a user with most sessions": {"where": {"team": "large"}},
    "both of those keys": {"where": {"team": "large", "user": "u0"}},
    "a rare status": {"statuses": ["running"]},
    "a common status": {"statuses": ["completed"]},
    "a rare status, for the user with most": {"where": {"team": "large"}, "statuses": ["running"]},
    "no filter": {},
}


async def fill(store, sessions):
    numbers, rows = iter(range(sessions)), chained(EMPTY, [b"{}"])

    async def write():
        for n in numbers:
            name = f"{n * 2654435761 % 2**32:08x}"  # Real ids are not in order of age.
            await store.append(name, EMPTY, rows, (), "running" if n < 30 else "completed")
            await store.set_metadata(name, {"user": f"u{n // 50}", "team": "large" if n % 10 else "small"})

    async with anyio.create_task_group() as group:
        for _ in range(WRITERS):
            group.start_soon(write)


async def time_page(store, options):
    start = time.perf_counter()
    page = await store.sessions("", PAGE, order="recent", **options)
    seconds = time.perf_counter() - start
    assert len(page) == PAGE
    return seconds


async def measure(kind, sizes):
    """For each listing, the median seconds at each size. The sizes take turns, so that noise meets both alike."""
    async with AsyncExitStack() as stack:
        if kind == "postgres":
            cluster = stack.enter_context(Cluster())
            specs = [stack.enter_context(scratch_database(cluster.url)) for _ in sizes]
        else:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            specs = [folder / f"{n}.db" for n in range(len(sizes))]
        stores = [await stack.enter_async_context(opened(open_store(spec))) for spec in specs]
        for store, size in zip(stores, sizes, strict=True):
            await fill(store, size)
        medians = {}
        for name, options in LISTINGS.items():
            rounds = [[await time_page(store, options) for store in stores] for _ in range(ROUNDS)]
            medians[name] = [statistics.median(times) for times in zip(*rounds, strict=True)]
        return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["sqlite", "postgres"], action="append", help="both, by default")
    parser.add_argument("--sessions", type=int, default=100_000, help="in the large store")
    arguments = parser.parse_args()
    worst = 0
    for kind in arguments.store or ["sqlite", "postgres"]:
        medians = anyio.run(measure, kind, [SMALL, arguments.sessions])
        print(f"{kind:40} {SMALL:>9,} {arguments.sessions:>9,}     ratio")
        for name, (small, large) in medians.items():
            print(f"{name:40} {small * 1000:6.2f} ms {large * 1000:6.2f} ms {large / small:9.2f}", flush=True)
            worst = max(worst, large / small)
    sys.exit(worst > MOST_RATIO)


if __name__ == "__main__":
    main()
