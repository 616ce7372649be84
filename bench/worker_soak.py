"""Four workers share sessions while one is killed, one is paused and PostgreSQL restarts. Then the logs are audited."""

import os
import random
import signal
import time

from . import soak

WORKERS = 4
LANES = 4  # Turns that each worker has in flight.
MEDDLING = "stop", "steer", "rewind", "redact"


def worker_soak(rig, arguments):
    chance = random.Random(arguments.seed)
    # A turn with an id and one without take different paths into a session.
    turns = [
        (f"s{chance.randrange(arguments.sessions)}", f"request {n:06}", chance.choice([f"turn-{n}", None]))
        for n in range(arguments.turns)
    ]
    workers = [rig.start(arguments.seed + n, "send", turns[n::WORKERS], LANES) for n in range(WORKERS)]
    sessions = sorted({session for session, _, _ in turns})
    meddler = rig.start(arguments.seed, "meddle", sessions, arguments.meddle) if arguments.meddle else None

    def reach(share):
        while len(rig.notes()["sent"]) < share * len(turns) and any(worker.is_alive() for worker in workers):
            time.sleep(0.005)

    def restart_server():
        if rig.cluster:
            rig.cluster.crash()
            rig.cluster.start()
            rig.facts["server crashes"] += 1

    reach(0.2)
    rig.facts["workers killed"] += workers[0].is_alive()
    soak.end(workers[0])
    sent = {text for (text,) in rig.notes()["sent"]}
    answered = {text for _, text, _ in rig.notes()["answered"]}
    left = [turn for turn in turns[::WORKERS] if turn[1] not in (answered if turn[2] else sent)]
    workers[0] = rig.start(arguments.seed + WORKERS, "send", left, LANES)

    reach(0.4)
    restart_server()

    reach(0.6)
    if paused := next((worker for worker in workers if any(worker.busy) and worker.is_alive()), None):
        os.kill(paused.pid, signal.SIGSTOP)
        time.sleep(arguments.pause * 0.75)
        restart_server()  # This frees the paused worker's sessions, so it wakes as a stale owner.
        time.sleep(arguments.pause * 0.25)
        os.kill(paused.pid, signal.SIGCONT)
        rig.facts["workers paused"] += 1

    for worker in workers:
        rig.finish(worker)
    if meddler:
        rig.folder.with_name("finished").touch()
        rig.finish(meddler)
    rig.facts["turns sent"] = len({text for (text,) in rig.notes()["sent"]})
    rig.facts.update(f"calls that raised {kind}" for (kind,) in rig.notes()["refused"])


if __name__ == "__main__":
    parser = soak.options(__doc__)
    parser.add_argument("--turns", type=int, default=2000)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--pause", type=float, default=8, help="seconds")
    parser.add_argument(
        "--meddle", nargs="*", choices=MEDDLING, default=MEDDLING, help="what a fifth process keeps doing"
    )
    checks = "turn", "doubled", "interleaved", "steer", "rewind", "redact", "corrupt", "invalid", "unlogged", "error"
    soak.run(worker_soak, parser.parse_args(), checks)
