"""Two uvicorn processes on one store. The benchmark checks what each reader gets, and here its times do not count."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_one_worker_follows_steers_stops_and_takes_over_the_turns_of_another(store, request):
    if store == "postgres":
        request.getfixturevalue("postgres_url")
    command = [sys.executable, "-m", "bench.two_workers", f"--store={store}", "--rounds=2", "--kills=1", "--limit=inf"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, "") and "A worker is killed" in done.stdout
