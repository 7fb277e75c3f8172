"""Calls the file tools in a real sandbox, without the cost of a process for each test."""

import contextlib
from hashlib import sha256

import msgspec

from redea.policy.judge import Policy, Subject
from redea.redaction.redactor import Redactor
from redea.sandbox.contract import FileError
from redea.session.changes import Changed, Seen, Shown
from redea.settings.declare import Settings
from redea.tools.contract import Outcome, Refused
from tests.support.box import open_box


class Desk:
    """The tools' context. `await desk(TOOL, **arguments)` makes a call."""

    key, output_budget, vision, unseen = "key", 8000, True, ()

    def __init__(self, root, sandbox):
        self.root, self.sandbox = root, sandbox
        self.workspace = self.cwd = str(root)
        self.settings, self.redactor = Settings({"diagnostics.enabled": False}), Redactor()
        self.seen, self.revised, self.shown, self.blobs, self.services = {}, {}, {}, {}, {}

    def readable(self, path):
        policy = Policy(self.settings, "auto", self.workspace)
        return policy.judge(Subject("read", None, (path,), (), self.cwd, True)).decision == "allow"

    def restore(self, text):
        return text.replace("[literal:", "[")

    def put_blob(self, data):
        self.blobs[digest := sha256(data).hexdigest()] = data
        return digest

    async def get_blob(self, blob):
        return self.blobs.get(blob)

    def shared(self, kind):
        if kind not in self.services:
            self.services[kind] = kind(self.sandbox, self.settings)
        return self.services[kind]

    def put(self, name, data):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    async def plan(self, tool, **arguments):
        return await tool.plan(self, msgspec.convert(arguments, tool.arguments))

    async def __call__(self, tool, **arguments):
        try:
            outcome = await (await self.plan(tool, **arguments)).run()
        except (Refused, FileError) as error:
            return Outcome(str(error), "error")
        for fact in outcome.facts:
            match fact:
                case Seen(path, digest) | Changed(path, _, digest):
                    self.seen[path] = digest
                case Shown():
                    self.shown[fact.path] = fact
        return outcome

    async def ok(self, tool, **arguments):
        outcome = await self(tool, **arguments)
        assert outcome.status == "ok", outcome.text
        return outcome.text

    async def refused(self, tool, **arguments):
        outcome = await self(tool, **arguments)
        assert outcome.status == "error", outcome.text
        return outcome.text


@contextlib.asynccontextmanager
async def open_desk(root, settings=None):
    async with open_box(root, settings) as sandbox:
        desk = Desk(root, sandbox)
        try:
            yield desk
        finally:
            for shared in desk.services.values():
                await shared.close()
