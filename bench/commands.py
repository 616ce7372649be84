"""Times the `foldline` commands, each as a whole process, on one transcript and on one ten times its size."""

from __future__ import annotations

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

from foldline import runtime

COMMANDS = (
    "import s transcript.jsonl",
    "report s -o report.html",
    "compact s",
    "search s order-7",  # This one builds the index.
    "search s order-8",
    "verify s",
    "fork s copy",
    "export s -o export.jsonl",
    "import back export.jsonl",
    "sessions",
    "backup backup.db",
    "redact s order-7",
    "delete s --yes",
)
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)


def write_transcript(path: Path, rounds: int, result_bytes: int) -> None:
    """Rounds of four messages, with no usage. Each result is a stretch of Foldline's own source."""
    source = "".join(file.read_text() for file in sorted(Path(runtime.__file__).parent.glob("*.py")))
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(rounds):
            start = draw.randrange(len(source) - result_bytes)
            function = {"name": "read", "arguments": json.dumps({"path": f"src/module_{number}.py"})}
            for message in (
                {"role": "user", "content": f"Find out why order-{number} failed."},
                {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{number}", "function": function}]},
                {"role": "tool", "tool_call_id": f"c{number}", "content": source[start : start + result_bytes]},
                {"role": "assistant", "content": f"The cause is on line {draw.randrange(400)}."},
            ):
                print(json.dumps(message), file=file)


def run(command: str, folder: Path) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    began = perf_counter()
    arguments = [sys.executable, "-m", "foldline.cli", *command.split()]
    environment = {**os.environ, "FOLDLINE_STORE": str(folder / "sessions.db")}
    with subprocess.Popen(
        arguments, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"foldline {command} failed: {process.communicate()[1]}")
    return perf_counter() - began, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def time_commands(megabytes: float) -> tuple[float, list[tuple[float, float]]]:
    with tempfile.TemporaryDirectory() as name:
        transcript = Path(name, "transcript.jsonl")
        write_transcript(transcript, max(int(megabytes * 1e6 / 5000), 1), 4450)
        return transcript.stat().st_size / 1e6, [run(command, Path(name)) for command in COMMANDS]


def time_page(events: int, chromium: str) -> tuple[float, float]:
    """The report's size in MB, and the seconds from asking for it until its log is drawn."""
    from playwright.sync_api import sync_playwright

    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder = Path(name)
        write_transcript(folder / "transcript.jsonl", events // 4, 4450)
        for command in ("import s transcript.jsonl", "compact s", "report s -o report.html"):
            run(command, folder)
        browser, times = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split()), []
        for _ in range(3):
            with browser.new_page() as page:
                began = perf_counter()
                page.goto((folder / "report.html").as_uri())
                page.locator("#events .event").first.wait_for()
                times.append(perf_counter() - began)
        return (folder / "report.html").stat().st_size / 1e6, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10, help="the smaller transcript (default: 10)")
    parser.add_argument("--events", type=int, default=20_000, help="in the report that Chromium opens; 0 skips that")
    args = parser.parse_args()
    print(f"--help: {statistics.median(run('--help', Path.cwd())[0] for _ in range(11)):.3f} s, the median of 11\n")
    (small_size, small), (large_size, large) = time_commands(args.megabytes), time_commands(args.megabytes * 10)
    print(f"{'seconds':28}{small_size:>7.1f} MB{large_size:>7.1f} MB{'ratio':>8}{'peak MB':>10}")
    for command, (few, _), (many, peak) in zip(COMMANDS, small, large, strict=True):
        print(f"{command:28}{few:>10.2f}{many:>10.2f}{many / few:>8.1f}{peak:>10,.0f}")
    if args.events and (chromium := shutil.which("chromium")):
        size, seconds = time_page(args.events, chromium)
        print(
            f"\nChromium opens a report of {args.events:,} events ({size:.0f} MB) in {seconds:.2f} s, the median of 3"
        )


if __name__ == "__main__":
    main()
