"""A real PostgreSQL server that is thrown away afterwards."""

import itertools
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from redea.fleet import trial

PASSWORD = "pw-4f9a1c7e2b"
_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}


class Postgres(trial.Postgres):
    """Use it in a `with` block. Only benchmarks need `durable`, which syncs the disk."""

    def __init__(self, *, durable=False):
        folder = Path(tempfile.mkdtemp(prefix="redea-postgres-"))
        (folder / "password").write_text(PASSWORD)
        super().__init__(folder)
        self._durable = durable
        self._names = (f"store{number}" for number in itertools.count())

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def _command(self):
        return [*super()._command(), f"--fsync={'on' if self._durable else 'off'}"]

    def standby(self):
        """A hot standby of this server, as it is now."""
        other = Postgres()
        shutil.rmtree(data := other.folder / "data")
        backup = Path(self._program).with_name("pg_basebackup")
        words = [backup, "-d", self.url, "-D", data, "-R", "--no-sync", "--checkpoint=fast"]
        subprocess.run(words, cwd="/", check=True, **self._account)
        return other

    def url_of(self, database):
        return f"{self.url.rpartition('/')[0]}/{database}"

    def sql(self, url, statement, *values):
        import psycopg

        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []

    def new_database(self):
        name = next(self._names)
        self.sql(self.url, f"CREATE DATABASE {name}")
        return self.url_of(name)

    def stop(self, mode="fast"):
        """An `immediate` stop is a crash, from which the next start has to recover."""
        super().stop(_SIGNALS[mode])

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server
