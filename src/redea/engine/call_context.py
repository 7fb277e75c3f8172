"""The `Context` that one call gets."""

from collections.abc import AsyncIterator, Mapping

from redea.engine.bench import Bench
from redea.engine.folding import branch
from redea.inference.contract import Delta
from redea.sandbox.contract import Sandbox
from redea.session.events import Event
from redea.session.facts import Shown
from redea.session.messages import Json
from redea.tools.processes import Output

_PROGRESS_LENGTH = 2000
_PROGRESS_EVERY = 0.05


class CallContext:
    def __init__(self, bench: Bench, key: str, call: str = "") -> None:
        state = bench.log.state
        self._bench = bench
        self.key, self.call, self.session = key, call, bench.log.session
        self.settings, self.redactor, self.jobs = bench.settings, bench.redactor, bench.jobs
        self.workspace, self.cwd, self.budget = state.workspace, state.cwd, bench.budget
        self.vision = state.epoch is not None and state.epoch.profile.get("vision") != "no"
        self.seen: Mapping[str, str] = state.seen
        self.shown: Mapping[str, Shown] = state.shown
        self.keep, self.fetch, self.service = bench.log.keep, bench.log.fetch, bench.service
        self.printed: Output | None = None
        self._told = 0.0

    @property
    def sandbox(self) -> Sandbox:
        return self._bench.sandbox

    def stored(self, scope: str) -> Json:
        return self._bench.log.state.stored.get(scope, {})

    def on_host(self, path: str) -> str:
        inside = f"{path}/".startswith(f"{self.workspace}/")
        return self._bench.root + path[len(self.workspace) :] if inside else path

    def progress(self, text: str) -> None:
        if (now := self._bench.services.now()) >= self._told + _PROGRESS_EVERY:
            self._told = now
            text = self.redactor.text(text[-8 * _PROGRESS_LENGTH :])[-_PROGRESS_LENGTH:]
            self._bench.log.observer.delta(Delta("status", text, self.call))

    def output(self) -> Output:
        if self.printed is None:
            spool = self._bench.services.store.spool(self.key)
            self.printed = Output(self.redactor, spool, self._show)
        return self.printed

    def _show(self, tail: bytes) -> None:
        # Not for a job, long after its call.
        if not self.call or self._bench.log.state.open_call(self.call):
            self._bench.log.observer.delta(
                Delta("output", tail.decode(errors="replace"), self.call)
            )

    def events(self, after: int) -> AsyncIterator[Event]:
        log = self._bench.log
        return branch(self._bench.services.store, log.session, log.ledger, log.ledger.seq, after)

    def readable(self, path: str) -> bool:
        if ".env" in path:  # a search may reach one that no earlier look found
            self._bench.learn_secrets(also=[path])
        from redea.policy.judge import Subject

        subject = Subject("read", None, (path,), (), self.cwd, harmless=True)
        return self._bench.policy.judge(subject).decision == "allow"
