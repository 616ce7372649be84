"""Kill a worker process at random moments, then audit the store against all that the workers were told and did."""

import random
import time

from . import soak
from .soak_worker import PHASES

SESSIONS = 3  # At work in each process.
KILLS_PER_SESSION = 25


def kill_soak(rig, arguments):
    chance, used = random.Random(arguments.seed), {}
    for kill in range(arguments.kills):
        sessions = [f"s{kill // KILLS_PER_SESSION}-{n}" for n in range(SESSIONS)]
        used |= dict.fromkeys(sessions)
        worker = rig.start(chance.getrandbits(32), "keep_busy", sessions, 10_000)
        _wait(worker, range(len(PHASES)))
        time.sleep(chance.uniform(0, 0.08))
        if kill % 3 == 0:
            rig.visit()
            time.sleep(chance.uniform(0, 0.04))
        _wait(worker, [kill % len(PHASES)])  # Left to chance, few kills would meet a fold.
        time.sleep(chance.choice([0, chance.uniform(0, 0.003)]))
        if not worker.is_alive():
            rig.finish(worker)
        soak.end(worker)
        rig.facts["kills"] += 1
        rig.facts.update({f"  while {phase}": int(count > 0) for phase, count in zip(PHASES, worker.busy, strict=True)})
    rig.finish(rig.start(arguments.seed, "keep_busy", list(used), 3))
    rig.facts["events acknowledged"] = len(rig.notes()["event"])


def _wait(worker, phases):
    deadline = time.monotonic() + 10
    while not any(worker.busy[phase] for phase in phases) and time.monotonic() < deadline:
        time.sleep(0.0003)


if __name__ == "__main__":
    parser = soak.options(__doc__)
    parser.add_argument("--kills", type=int, default=500)
    checks = "event", "turn", "fork", "corrupt", "invalid", "twice", "unlogged", "error"
    soak.run(kill_soak, parser.parse_args(), checks)
