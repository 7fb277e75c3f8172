"""Runs the real `redea` command, with a home and a workspace of its own, on a scripted model."""

import asyncio
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from redea.config.paths import find_paths
from redea.engine.inspecting import replay
from redea.engine.services import open_store
from redea.journal import contract as journal
from tests.support.scripted_model import ScriptedModel

REDEA = [sys.executable, "-m", "redea"]
APIS = {"anthropic": "", "openai": "/v1", "openai-chat": "/v1"}
KEY = "dummy-key"


def call(name, **arguments):
    """A reply with one call."""
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


def bash(command, **arguments):
    return call("bash", command=command, **arguments)


def together(*replies):
    """One reply with all the calls of several."""
    return {"tool_calls": [one for reply in replies for one in reply["tool_calls"]]}


def say(text):
    return {"text": text}


def until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return found


def processes_with(marker):
    """The live processes whose command line holds a marker."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if marker.encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


class Redea:
    """Commands act on the session "s" unless they are told otherwise."""

    def __init__(self, root, fork_server=None):
        self.root, self._fork_server = root, fork_server
        self.home, self.workspace = root / "redea-home", root / "workspace"
        self.workspace.mkdir()
        (root / "home").mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}",
            "HOME": str(root / "home"),
            "LANG": "C.UTF-8",
            "REDEA_HOME": str(self.home),
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
        }
        self.stack = contextlib.ExitStack()
        self.model = None

    def serve(self, script, api="anthropic", **options):
        """Start a scripted model, and return the flags that choose it."""
        self.model = self.stack.enter_context(ScriptedModel(script, log_bodies=True, **options))
        return ["--model", f"{api}/scripted", "--base-url", self.model.url + APIS[api]]

    def __call__(self, *words, status=0, stdin=b"", env=None):
        words, env, server = [*map(str, words)], self.env | (env or {}), self._fork_server
        is_plain = REDEA[1:] == ["-m", "redea"] and not stdin and sum(map(len, words)) < 10_000
        if server and is_plain and server.can_run(env):
            done = server.run(words, self.workspace, env)
        else:
            done = subprocess.run(
                [*REDEA, *words], cwd=self.workspace, env=env, input=stdin, capture_output=True
            )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert "\nTraceback" not in f"\n{done.stderr}", done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}: {done.stderr}"
        return done

    def spawn(self, *words):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [*REDEA, *map(str, words)], cwd=self.workspace, env=self.env, text=True, **pipes
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def run(self, script, *flags, api="anthropic", prompt="Do the task.", status=0, **options):
        model = self.serve(script, api, **options)
        return self("run", *model, "--session", "s", *flags, prompt, status=status)

    def start(self, script, *flags, api="anthropic", **options):
        """Like `run`, without waiting."""
        model = self.serve(script, api, **options)
        return self.spawn("run", *model, "--session", "s", *flags, "Do the task.")

    def events(self, kind=None, session="s"):
        """What `redea log --json` prints, without the cost of a process."""
        found = json.loads(msgspec.json.encode(self._collect(journal.events, session)))
        return [event for event in found if kind in (None, event["kind"])]

    def _collect(self, reader, session):
        async def collect():
            store = await open_store(find_paths(self.env), self.env)
            try:
                return [item async for item in reader(store, session)]
            finally:
                await store.close()

        with ThreadPoolExecutor() as pool:  # the test may have a loop of its own
            return pool.submit(asyncio.run, collect()).result()

    def results(self):
        return self.events("tool_result")

    def texts(self):
        return [result["text"] for result in self.results()]

    def statuses(self):
        return [result["status"] for result in self.results()]

    def write(self, name, data):
        path = self.workspace / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    def read(self, name):
        return (self.workspace / name).read_text()

    def stored(self):
        """Every byte that redea has kept, blobs and large events unpacked."""
        files = (path for path in self.home.rglob("*") if path.is_file() and not path.is_symlink())
        raw = [path.read_bytes() for path in files]
        with contextlib.closing(sqlite3.connect(self.home / "journal.db")) as sql:
            blobs = [zlib.decompress(data) for (data,) in sql.execute("SELECT data FROM blobs")]
        return b"".join([*raw, *blobs, json.dumps(self.events()).encode()])

    def await_file(self, name):
        until((self.workspace / name).exists)

    @property
    def turns(self):
        """The accepted requests of the conversation itself."""
        return [r for r in self.model.requests if r.step is not None and r.status == 200]

    def sent(self, index=-1):
        """A request of the conversation, as text."""
        return json.dumps(self.turns[index].body, ensure_ascii=False)

    def assert_healthy(self, *, appended=True):
        """No request was rejected, each call has one result, and the log rebuilds each request."""
        assert [r.error for r in self.model.requests if r.status == 400] == []
        if appended:
            assert all(r.common_prefix_bytes == r.previous_prompt_bytes for r in self.turns)
        events = self.events()
        replies = [event for event in events if event["kind"] == "assistant_message"]
        calls = [b["id"] for reply in replies for b in reply["blocks"] if b["type"] == "call"]
        assert sorted(e["call"] for e in events if e["kind"] == "tool_result") == sorted(calls)
        assert {check.verdict for check in self._collect(replay, "s")} == {"matches"}
