"""A real fleet on loopback. Each worker has a home of its own, and only workers have keys."""

import asyncio
import contextlib
import io
import json
import shutil
import signal
import subprocess
import tarfile
import tempfile
import threading
from pathlib import Path

import msgspec

from redea.config.paths import find_paths
from redea.engine.services import open_store
from redea.fleet.trial import Postgres, Temporal
from redea.journal import contract as journal
from tests.support.cli import REDEA, until
from tests.support.git_server import PASSWORD, git_server

NO_LOGIN, READER = {"GIT_CONFIG_GLOBAL": "/dev/null"}, {"GIT_USER": "reader"}  # for a worker
_GIT = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org"]


class Fleet:
    """The workspace of `redea` is the repository that tasks are submitted for."""

    def __init__(self, redea):
        self.redea, self.repo, stack = redea, redea.workspace, redea.stack
        # Not under the test's folder, which PostgreSQL's account may not enter.
        data = Path(tempfile.mkdtemp(prefix="redea-fleet-"))
        data.chmod(0o711)
        stack.callback(shutil.rmtree, data, ignore_errors=True)
        self.postgres, self.temporal = Postgres(data / "postgres"), Temporal(data / "temporal")
        for service in (self.postgres, self.temporal):
            stack.callback(service.stop, signal.SIGQUIT if service is self.postgres else 9)
            service.start()
        self.folder, self.flags, self.workers = redea.root / "fleet", [], []
        self.source = ["--repo", "."]
        self.keys = {name: redea.env.pop(name) for name in list(redea.env) if "KEY" in name}
        redea.env["REDEA_STORE"] = self.postgres.url
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.store = self.call(open_store(find_paths(redea.env), redea.env))
        stack.callback(lambda: self.call(self.store.close()))
        self.git("init", "-q", "-b", "main")
        self.commit({"notes.txt": "first\n", ".gitignore": "build/\n"})

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def git(self, *words, cwd=None, data=None):
        done = subprocess.run(
            [*_GIT, *words], cwd=cwd or self.repo, env=self.redea.env, input=data,
            stdout=subprocess.PIPE, text=True, check=True,
        )  # fmt: skip
        return done.stdout.strip()

    def commit(self, files):
        for name, data in files.items():
            self.redea.write(name, data)
        self.git("add", "-A")
        self.git("commit", "-qm", "A change")
        return self.git("rev-parse", "HEAD")

    def serve(self, scripts, **options):
        """Workers that start from now on use this model."""
        self.flags = self.redea.serve(scripts, **options)

    def serve_git(self):
        """From now on, tasks name a copy of the repository on a server that wants a password."""
        root = self.redea.root / "server"
        root.mkdir()
        port = self.redea.stack.enter_context(git_server(root))
        self.origin, self.url = root / "private.git", f"http://127.0.0.1:{port}/private.git"
        self.git("clone", "-q", "--bare", ".", str(self.origin))
        self.git("config", "core.logAllRefUpdates", "always", cwd=self.origin)
        helper = f"!f() {{ echo username=${{GIT_USER:-ada}}; echo password={PASSWORD}; }}; f"
        (root / "login").write_text(f'[credential]\nhelper = "{helper}"\n')
        self.keys["GIT_CONFIG_GLOBAL"] = str(root / "login")
        self.source = ["--repo", self.url, "--ref", self.git("rev-parse", "HEAD")]

    def branch(self, session):
        """The files on a task's branch."""
        words = ["git", "-C", self.origin, "archive", f"redea/{session}"]
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(words))) as tree:
            return {x.name: tree.extractfile(x).read().decode() for x in tree if x.isfile()}

    def pushes(self, session):
        """How often the server has moved a task's branch."""
        return len((self.origin / "logs/refs/heads/redea" / session).read_text().splitlines())

    def worker(self, *flags, slots=4, ready=True, env=None, through=()):
        home = self.redea.root / f"worker-{len(self.workers)}"
        home.mkdir()
        own = ["--slots", str(slots), "--set", f"fleet.engine={self.temporal.address}"]
        own += ["-C", str(self.folder)]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [*through, *REDEA, "worker", *self.flags, *own, *map(str, flags)],
                env=self.redea.env | self.keys | {"REDEA_HOME": str(home)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        self.redea.stack.enter_context(process)
        self.redea.stack.callback(process.kill)
        process.said = (home / "log").read_text
        self.workers.append(process)
        if ready:
            until(lambda: "Ready" in process.said() or process.poll() is not None)
            assert process.poll() is None, process.said()
        return process

    def submit(self, *names, flags=(), **fields):
        """A task for each name, which is also its prompt and so chooses its script."""
        self.submit_all([{"session": name, "prompt": name, **fields} for name in names], *flags)

    def submit_all(self, tasks, *flags):
        lines = "".join(json.dumps(task) + "\n" for task in tasks)
        return self.redea("submit", *self.source, *flags, "--tasks", "-", stdin=lines.encode())

    def events(self, session, kind=None):
        async def collect():
            return [event async for event in journal.events(self.store, session)]

        found = json.loads(msgspec.json.encode(self.call(collect())))
        return [event for event in found if kind in (None, event["kind"])]

    def await_event(self, session, kind, count=1):
        return until(lambda: self.events(session, kind)[count - 1 :], pause=0.1)[0]

    def owner(self, session):
        """The process that took it last."""
        name = self.events(session, "placed")[-1]["worker"]
        return next(worker for worker in self.workers if f"process {worker.pid} " in name)

    def told(self, script):
        """The last request of a script's conversation, as text."""
        turns = [turn for turn in self.redea.turns if turn.script == script]
        return json.dumps(turns[-1].body, ensure_ascii=False)

    def patched(self, patch):
        """The files of a fresh clone with a patch applied."""
        with tempfile.TemporaryDirectory() as clone:
            self.git("clone", "-q", str(self.repo), clone)
            self.git("apply", "--allow-empty", cwd=clone, data=patch)
            paths = [p for p in Path(clone).rglob("*") if p.is_file() and ".git" not in p.parts]
            return {str(path.relative_to(clone)): path.read_text() for path in paths}

    def result(self, session):
        return self.patched(self.redea("diff", session).stdout)

    def assert_healthy(self):
        assert [r.error for r in self.redea.model.requests if r.status == 400] == []
        for worker in self.workers:
            assert "Traceback" not in worker.said(), worker.said()

    @contextlib.contextmanager
    def paused(self, worker):
        worker.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            worker.send_signal(signal.SIGCONT)
