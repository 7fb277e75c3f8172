"""The fleet under faults and under load: python -m benchmarks.fleet [chaos partitions takeover …]

It starts PostgreSQL and Temporal itself, and everything shares this machine.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psycopg

from benchmarks.engine import trial
from benchmarks.hosts import Hosts, is_alone
from tests.support import chaos as storm
from tests.support.cli import bash, say, until
from tests.support.fleet import Fleet

THINKING = 0.2
SLOTS = 4
STEPS = 60


def chaos():
    with trial() as redea:
        faults = itertools.cycle(storm.FAULTS)
        tally = storm.run(Fleet(redea), 200, 4, faults, every=6, pace=1, outage=60)
    print("chaos:", ", ".join(f"{name} {number}" for name, number in tally.items()))


def partitions():
    """Needs root. It runs itself again in a network namespace, as the host of the services."""
    if not is_alone():
        subprocess.run(
            ["unshare", "--net", sys.executable, "-m", __spec__.name, "partitions"], check=True
        )
        return
    with trial() as redea:
        hosts, fleet = Hosts(redea.stack), Fleet(redea)
        with (fleet.postgres.folder / "data/pg_hba.conf").open("a") as rules:
            rules.write("host all all 10.9.0.0/16 scram-sha-256\n")
        fleet.postgres.process.send_signal(signal.SIGHUP)
        faults = itertools.cycle(storm.PARTITIONS)
        tally = storm.run(fleet, 200, 3, faults, every=2, pace=2, hosts=hosts)
    print("partitions:", ", ".join(f"{name} {number}" for name, number in tally.items()))


def takeover():
    """From a signal to the successor's first request, with an idle worker standing by."""
    with trial() as redea:
        fleet, outside = Fleet(redea), storm.Outside(redea.stack)
        fleet.serve({"-": [bash(outside.touch("hold/it")), say("Done.")]})
        fleet.worker(*outside.allowed)
        for fault in ("kill", "pause"):
            delays = []
            for number in range(3):
                session, before = f"{fault}-{number}", outside.hits["hold/it"]
                fleet.worker(*outside.allowed)
                fleet.submit(session)
                until(lambda before=before: outside.hits["hold/it"] > before)
                victim, began = fleet.owner(session), time.time()
                with fleet.paused(victim) if fault == "pause" else contextlib.nullcontext():
                    if fault == "kill":
                        victim.kill()
                    redea("wait", session)
                    victim.kill()
                delays.append(redea.turns[-1].arrived - began)
            print(f"takeover after a {fault}:", ", ".join(f"{delay:.1f} s" for delay in delays))


def _tree(pid):
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                yield from _tree(child)


def _cpu(*pids):
    """The seconds that these processes and all below them have used."""
    ticks = 0
    for pid in (below for top in pids for below in _tree(top)):
        with contextlib.suppress(OSError):
            ticks += sum(
                map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[11:15])
            )
    return ticks / os.sysconf("SC_CLK_TCK")


def _memory(*pids):
    """Megabytes, with shared pages divided."""
    total = 0
    for pid in (below for top in pids for below in _tree(top)):
        with contextlib.suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0])
    return total / 1000


def _sample(fleet, sql):
    wal, size, writes = sql.execute(
        "SELECT pg_current_wal_lsn() - '0/0', pg_database_size(current_database()),"
        " pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
    ).fetchone()
    return {
        "steps": len(fleet.redea.model.requests),
        "seconds": time.monotonic(),
        "commits": writes,
        "WAL KB": float(wal) / 1000,
        "stored KB": size / 1000,
        "PostgreSQL ms": _cpu(fleet.postgres.process.pid) * 1000,
        "Temporal ms": _cpu(fleet.temporal.process.pid) * 1000,
        "worker ms": _cpu(*(worker.pid for worker in fleet.workers)) * 1000,
    }


def _load(workers, slots):
    """Counted while every slot is busy."""
    with trial() as redea:
        fleet, names = Fleet(redea), [f"task-{number:03}" for number in range(workers * slots)]
        script = [{**bash("echo step {i}"), "repeat": STEPS * 4}, say("Done.")]
        fleet.serve({"task": script}, before_reply=lambda record: time.sleep(THINKING))
        redea.model.log_bodies = False
        pids = [fleet.worker(slots=slots).pid for _ in range(workers)]
        idle = _memory(*pids)
        fleet.submit(*names)
        for name in names:
            fleet.await_event(name, "tool_result", 3)
        with psycopg.connect(fleet.postgres.url, autocommit=True) as sql:
            before = _sample(fleet, sql)
            time.sleep(STEPS * THINKING)
            after = _sample(fleet, sql)
            query = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
            (connections,) = sql.execute(query).fetchone()
        used = {name: after[name] - before[name] for name in before}
        steps, seconds = used.pop("steps"), used.pop("seconds")
        costs = ", ".join(f"{value / steps:.2f} {name}" for name, value in used.items())
        print(
            f"{workers} x {slots} slots: {steps / seconds:.1f} steps a second. A step: {costs}. "
            f"{idle / workers:.0f} MB a worker, {(_memory(*pids) - idle) / len(names):.1f} MB a "
            f"session, {connections} connections."
        )


def scale():
    for workers in (1, 2, 4):
        _load(workers, SLOTS)
    _load(2, 32)


def churn():
    """What placing a task costs, with tasks of one reply."""
    with trial() as redea:
        fleet, names = Fleet(redea), [f"task-{number:03}" for number in range(100)]
        fleet.serve({"task": [say("Done.")]})
        for _ in range(2):
            fleet.worker()
        with psycopg.connect(fleet.postgres.url, autocommit=True) as sql:
            before = _sample(fleet, sql)
            fleet.submit(*names)
            redea("wait", *names)
            after = _sample(fleet, sql)
        costs = ", ".join(f"{(after[k] - before[k]) / len(names):.2f} {k}" for k in before)
        print(f"A task of one reply: {costs}")


if __name__ == "__main__":
    for check in sys.argv[1:] or ["chaos", "partitions", "takeover", "scale", "churn"]:
        globals()[check]()
