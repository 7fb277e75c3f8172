import json
import shutil
import tarfile

import pytest

from tests.support.cli import until
from tests.support.released import FIXTURES, SCRIPTS, recorded_folder


class Store:
    """A copy of a store that the release wrote, which `redea` now uses as its own."""

    def __init__(self, redea, name, request):
        self.redea, self.name = redea, name
        self._files = redea.root / "released"
        with tarfile.open(FIXTURES / f"{name}.tar.xz") as tar:
            tar.extraction_filter = lambda member, _: member
            tar.extractall(self._files)
        (self._files / "home").rename(redea.home)
        self.printed = json.loads((self._files / "printed.json").read_text())
        if (dump := self._files / "postgres.sql").exists():
            postgres = request.getfixturevalue("postgres")
            self.url = redea.env["REDEA_STORE"] = postgres.new_database()
            postgres.sql(self.url, dump.read_bytes())
            # A server that has just started gives a dead owner some seconds to come back.
            until(lambda: self.statuses()["crashed"] == "crashed", pause=0.5)

    def enter(self, name):
        """Put a session's files back at their recorded path, and work there."""
        folder = self.redea.stack.enter_context(recorded_folder(name))
        shutil.copytree(self._files / "folders" / name, folder, symlinks=True, dirs_exist_ok=True)
        self.redea.workspace = folder / "work"

    def resume_elsewhere(self, name):
        """Resume a session on a copy of its files at another path."""
        self.redea.workspace = self._files / "folders" / name / "work"
        return self.resume(name, "-C", ".")

    def resume(self, name, *flags):
        """Returns the answer, once the old requests and the new ones have been replayed."""
        done = self.redea("resume", name, *flags, *self.redea.serve(SCRIPTS))
        assert [r.error for r in self.redea.model.requests if r.status != 200] == []
        checks = json.loads(self.redea("replay", name, "--json").stdout)
        assert {check["verdict"] for check in checks} == {"matches"}
        return done.stdout.strip()

    def statuses(self):
        rows = json.loads(self.redea("sessions", "--all", "--json").stdout)
        return {row["id"]: row["status"] for row in rows}


@pytest.fixture(params=["sqlite-1", pytest.param("postgres-1", marks=pytest.mark.system)])
def store(redea, request):
    return Store(redea, request.param, request)
