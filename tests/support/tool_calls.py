"""Drives a `Tool` by hand, as the engine would."""

import itertools
from types import SimpleNamespace

from redea.redaction.redactor import Redactor
from redea.session.changes import Stored
from redea.settings.declare import Settings
from redea.tools.contract import Refused
from redea.tools.processes import Jobs, Output
from tests.redaction.samples import named

_keys = itertools.count()


class Session:
    """The `Context` of one call after another."""

    session = "s"

    def __init__(self, workspace, *, ext=None, secrets=None, sandbox=None):
        self.workspace = self.cwd = str(workspace)
        self.settings = Settings({"ext": ext or {}})
        self.redactor = Redactor(named(**secrets or {}))
        self.sandbox, self.jobs = sandbox, Jobs(dict, lambda *_: None)
        self.state, self.progressed = {}, []
        self.progress = self.progressed.append
        self.begin()

    def begin(self):
        self.key = f"key{next(_keys)}"
        output = Output(self.redactor, SimpleNamespace(append=len, replace=len), len)
        self.output = lambda: output

    def restore(self, text):
        if "[redacted:" in text:
            raise Refused("It knows no marks.")
        return text

    def on_host(self, path):
        return path

    def stored(self, scope):
        return self.state.get(scope, {})

    def commit(self, facts):
        for fact in facts:
            if isinstance(fact, Stored):
                kept = {k: v for k, v in self.stored(fact.scope).items() if k not in fact.removed}
                self.state[fact.scope] = kept | fact.values

    async def call(self, tool, /, **arguments):
        self.begin()
        self.action = await tool.plan(self, arguments)
        outcome = await self.action.run()
        self.commit(outcome.facts)
        return outcome
