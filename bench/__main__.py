"""Time turns against a mock model server. Print a table, and write results.json and latency.svg.

Each measurement has a fresh process, server and store, and the targets take turns, in alternating order.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.tables import chart, tables
from bench.transcripts import write_script

DRIVERS = Path(__file__).parent / "drivers"
FLOOR = "floor:httpx,asyncio,full,thread"
VARIANTS = ["foldline:responses", "foldline:anthropic", "foldline:trio"]
PEERS = ["strands", "openai_agents", "pydantic_ai:warm", "langgraph"]
OTHER = "foldline:other"
FLEET = ["fleet", "--sizes=1000", "--window=200000"]
SCENARIOS = {
    "latency": ["latency", "--turns=30", "--seconds=2"],
    "throughput": ["throughput", "--sessions=100", "--turns=10"],
    "crowd": ["throughput", "--sessions=1000", "--turns=10"],
    "fleet": [*FLEET, "--sessions=150", "--turns=2"],
    "cold": [*FLEET, "--sessions=900", "--turns=1"],
    "transcripts": ["transcripts", "--sessions=50", "--window=32000"],
    "startup": ["startup"],
    "stall": ["stall"],
}


def python_for(driver, venvs):
    """Each peer is installed apart, from its pins, on the Python that runs Foldline."""
    pins, home = DRIVERS / "requirements" / f"{driver}.txt", venvs / driver
    if not pins.exists():
        return sys.executable
    if not (home / "installed").exists():
        subprocess.run(["uv", "venv", "--quiet", "--clear", "--python", sys.executable, home], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "--compile-bytecode", "--python", home, "-r", pins], check=True)
        (home / "installed").touch()
    return home / "bin" / "python"


def measure(target, scenario, out, other_python):
    driver, _, variant = target.partition(":")
    python = other_python if target == OTHER else python_for(driver, out / "venvs")
    command = [python, DRIVERS / f"driver_{driver}.py", *SCENARIOS[scenario], "--script", out / "script.json"]
    with ExitStack() as stack:
        environment = dict(os.environ)
        if variant == "postgres":
            from tests.support.postgres import Cluster

            environment["BENCH_DATABASE"] = stack.enter_context(Cluster()).url
        store = stack.enter_context(tempfile.TemporaryDirectory(dir=out))  # The system's own may be in memory.
        mock = subprocess.Popen([sys.executable, DRIVERS / "mock_server.py"], stdout=subprocess.PIPE, text=True)
        stack.enter_context(mock)
        stack.callback(mock.terminate)
        command += ["--port", mock.stdout.readline().strip(), "--store", store, "--variant", variant or "default"]
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{target} failed in {scenario}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    if problems := result.get("errors") or result["refused_hosts"]:
        print(f"{target} had {len(problems)} errors in {scenario}, such as {problems[0]}", file=sys.stderr)
    return result


def applies(scenario, target, turn):
    """`crowd` is about Foldline alone, and `stall` mostly sleeps."""
    if scenario == "stall":
        return target == "foldline" and turn == 0
    if scenario in ("fleet", "cold", "transcripts"):  # Each takes a peer minutes, and has thousands of samples.
        return turn == 0 and (target in ("foldline", OTHER) or target in PEERS)
    if scenario == "startup":
        return not target.startswith(("floor", "foldline:"))
    return scenario != "crowd" or target in ("foldline", "foldline:trio", "foldline:postgres")


def main():
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--peers", action="store_true", help="add the four peers and the floor; it needs uv")
    parser.add_argument("--postgres", action="store_true", help="add PostgreSQL; it needs the server's programs")
    parser.add_argument("--targets", nargs="+", metavar="DRIVER[:VARIANT]", help="these targets instead")
    parser.add_argument("--against", metavar="PYTHON", help="add another installation of Foldline, by its Python")
    parser.add_argument("--transcripts", nargs="+", type=Path, default=[], help="those that `transcripts` plays")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    options = parser.parse_args()
    targets = options.targets or ["foldline", *VARIANTS, *["foldline:postgres"] * options.postgres]
    targets += [OTHER] * bool(options.against) + [FLOOR, *PEERS] * options.peers
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    write_script(options.transcripts, out / "script.json")

    results = {scenario: {} for scenario in options.scenarios if options.transcripts or scenario != "transcripts"}
    for turn in range(options.rounds):
        print(f"Round {turn + 1} of {options.rounds}", file=sys.stderr)
        for scenario, runs in results.items():
            for target in targets[:: -1 if turn % 2 else 1]:
                if applies(scenario, target, turn):
                    runs.setdefault(target, []).append(measure(target, scenario, out, options.against))
    machine = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    (out / "results.json").write_text(json.dumps({"machine": machine, "results": results}))
    print(machine, *tables(results), sep="\n\n")
    if "latency" in results:
        chart(results["latency"], out / "latency.svg")


if __name__ == "__main__":
    main()
