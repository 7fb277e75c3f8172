"""A real small file system for the store, in a mount namespace that the test makes."""

import os
import subprocess
from pathlib import Path

from tests.support.cli import REDEA


class SmallDisk:
    """Covers a `Redea`'s home with a tmpfs that holds a copy of it. Call it like the `Redea`."""

    def __init__(self, redea, size):
        self._redea = redea
        script = 'cd "$0"; mount -t tmpfs -o size=$1 none "$0"; cp -a . "$0"; echo; exec cat'
        self._holder = redea.stack.enter_context(
            subprocess.Popen(
                ["unshare", "-rm", "sh", "-ec", script, redea.home, str(size)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
        )
        assert self._holder.stdout.readline() == b"\n"
        self.path = Path(f"/proc/{self._holder.pid}/root{redea.home}")

    def run(self, *words, status=0):
        enter = ["nsenter", "-t", self._holder.pid, "-U", "-m", "--preserve-credentials"]
        done = subprocess.run(
            list(map(str, [*enter, "env", "-C", self._redea.workspace, *words])),
            env=self._redea.env | {"TMPDIR": str(self._redea.home)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    def __call__(self, *words, status=0):
        return self.run(*REDEA, *words, status=status)

    @property
    def free(self):
        found = os.statvfs(self.path)
        return found.f_bavail * found.f_frsize

    def fill(self, leaving=0):
        (self.path / "filler").unlink(missing_ok=True)
        (self.path / "filler").write_bytes(bytes(self.free - leaving))

    def make_read_only(self):
        self.run("mount", "-o", "remount,bind,ro", self._redea.home)
