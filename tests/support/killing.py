"""Runs `redea`, and kills it just before its Nth change: python killing.py N WORD ...

A change is a statement that writes to SQLite, or the making, moving or removal of a file.
"""

import itertools
import os
import signal
import sqlite3
import subprocess
import sys


def killed(redea, step, *words, statuses=(0,)):
    """Run a command with a kill at this step. Returns False if it ended before that."""
    done = subprocess.run(
        [sys.executable, "-P", __file__, str(step), *map(str, words)],
        cwd=redea.workspace,
        env=redea.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    assert done.returncode in (*statuses, -signal.SIGKILL), done.stderr
    return done.returncode == -signal.SIGKILL


def main():
    from redea.cli.main import main as run

    steps, fatal, connect = itertools.count(1), int(sys.argv.pop(1)), sqlite3.connect
    writes = ("CREATE", "COMMIT", "VACUUM", "PRAGMA user_version =", "PRAGMA incremental_vacuum")

    def step():
        if next(steps) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def traced(*arguments, **options):
        sql = connect(*arguments, **options)
        sql.set_trace_callback(lambda statement: statement.strip().startswith(writes) and step())
        return sql

    changes = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.symlink", "os.chmod"}
    sqlite3.connect = traced
    sys.addaudithook(lambda event, _: event in changes and step())
    run()


if __name__ == "__main__":
    main()
