"""Put three frameworks through five faults, with and without Foldline's adapters, and print a table.

It needs uv, and the `ci` group. Without Foldline, each framework is installed apart, from its pins.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.__main__ import DRIVERS, python_for

SCENARIOS = ["overflow", "summary_empty", "summary_500", "stall", "crash"]
TARGETS = [
    *("openai_agents", "adapted:openai_agents"),
    *("pydantic_ai", "pydantic_ai:background", "adapted:pydantic_ai"),
    *("langgraph", "adapted:langgraph"),
]


def measure(target, scenario, out):
    python = python_for(target.partition(":")[0], out / "venvs")
    serve = [sys.executable, DRIVERS / "faulty_server.py"]
    with tempfile.TemporaryDirectory(dir=out) as store, subprocess.Popen(serve, stdout=subprocess.PIPE) as server:
        options = ["--port", server.stdout.readline().strip(), "--store", store]

        def drive(name):
            command = [python, DRIVERS / "faults.py", target, name, *options]
            return subprocess.run(command, capture_output=True, text=True, timeout=300)

        try:
            done = drive(scenario)
            if scenario == "crash" and done.returncode == -signal.SIGKILL:
                done = drive("reopen")
        finally:
            server.terminate()
    if done.returncode:
        sys.exit(f"{target} failed in {scenario}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def cell(scenario, result):
    turns = result["turns"]
    times = [turn["wall_ms"] for turn in turns if "error" not in turn]
    if scenario.startswith("summary") and not result["faulty_summaries"]:
        return "never summarizes"
    facts = [f"{len(times)}/{len(turns)} turns", f"{len(result['missing'])} missing"]
    if times and scenario != "crash":  # After a crash the first turn pays for starting the process.
        facts.append(f"{max(times) / 1000:.1f} s")
    return ", ".join(facts)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.frameworks", description=__doc__)
    parser.add_argument("--targets", nargs="+", default=TARGETS, metavar="DRIVER[:VARIANT]")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--out", type=Path, default=Path("bench-results"))
    options = parser.parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    print("Turns that succeeded, messages that are missing from the store, and the slowest turn.\n")
    print("| | " + " | ".join(options.scenarios) + " |\n" + "|---" * (len(options.scenarios) + 1) + "|")
    results = {}
    for target in options.targets:
        results[target] = {scenario: measure(target, scenario, out) for scenario in options.scenarios}
        print(f"| {target} | " + " | ".join(cell(*each) for each in results[target].items()) + " |", flush=True)
    (out / "frameworks.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
