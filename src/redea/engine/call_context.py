"""What a tool is given to do its work: the session's sandbox, state and secrets, for one call."""

import os
from collections.abc import AsyncIterator, Collection, Mapping, Sequence

from msgspec import convert

from redea.engine.log import branch_events
from redea.engine.runtime import Runtime
from redea.inference.contract import Delta
from redea.sandbox.contract import Fingerprint, Sandbox
from redea.sandbox.stub import zones
from redea.sandbox.stub.fingerprint import fingerprints
from redea.session.changes import Shown
from redea.session.events import (
    Event,
)
from redea.session.messages import Json
from redea.tools.contract import (
    Quote,
)
from redea.tools.processes import Output

PROGRAM = "program"  # the origin of the secrets that the user's own tools and workflows return
HOST = "host"  # and of those that a command outside the sandbox prints
_PROGRESS_LENGTH = 2000  # characters
_PROGRESS_EVERY = 0.05  # seconds


class CallContext:
    """The `Context` that a tool is given for one call.

    `origin` says where its arguments go and its output comes from. See `engine/access/secrets.py`.
    """

    def __init__(self, runtime: Runtime, key: str, call: str = "", origin: str = PROGRAM) -> None:
        state = runtime.log.state
        self._runtime = runtime
        self.key, self.call, self.session = key, call, runtime.log.session
        self.settings, self.jobs, self.origin = runtime.settings, runtime.jobs, origin
        self.redactor, self.on_host = runtime.secrets.redactor_for(origin), runtime.files.on_host
        self.restored: list[str] = []  # the marks whose values were put into the call
        self.named_files: list[str] = []
        self.workspace, self.cwd, self.variables = state.workspace, state.cwd, state.variables
        self.output_budget = runtime.output_budget
        self.vision = state.epoch is not None and state.epoch.profile.get("vision") != "no"
        self.seen: Mapping[str, str] = state.seen
        self.revised: Mapping[str, str] = state.revised
        self.unseen: Collection[str] = state.unseen
        self.shown: Mapping[str, Shown] = state.shown
        self.put_blob, self.get_blob = runtime.log.put_blob, runtime.log.get_blob
        self.shared = runtime.tool_server
        self.output_buffer: Output | None = None
        self._last_progress = 0.0

    @property
    def sandbox(self) -> Sandbox:
        return self._runtime.sandbox

    @property
    def host(self) -> Sandbox:
        return self._runtime.host

    def stored(self, scope: str) -> Json:
        return self._runtime.log.state.stored.get(scope, {})

    def restore(self, text: str, quote: Quote | None = None) -> str:
        text, marks = self._runtime.secrets.restore(text, self.origin, quote)
        self.restored += marks
        return text

    def restore_kept(self, text: str) -> str:
        return self._runtime.secrets.restore(text, self.origin, None)[0]

    def host_fingerprints(self, paths: Sequence[str]) -> list[Fingerprint]:
        private = map(os.path.realpath, self._runtime.services.paths.private)
        readable = dict.fromkeys(["/", self._runtime.files.root], zones.READ)
        zone_map = dict.fromkeys(private, zones.HIDDEN) | readable
        return convert(fingerprints(zone_map, [*map(self.on_host, paths)]), list[Fingerprint])

    def progress(self, text: str) -> None:
        if (now := self._runtime.services.now()) >= self._last_progress + _PROGRESS_EVERY:
            self._last_progress = now
            # More is redacted than is shown, so that the cut does not split a secret.
            text = self.redactor.text(text[-8 * _PROGRESS_LENGTH :])[-_PROGRESS_LENGTH:]
            self._runtime.log.observer.delta(Delta("status", text, self.call))

    def output(self) -> Output:
        if self.output_buffer is None:
            spool = self._runtime.services.store.spools.open(self.key)
            self.output_buffer = Output(self.redactor, spool, self._show)
        return self.output_buffer

    def _show(self, tail: bytes) -> None:
        # The output of a background job is not shown once its call has ended.
        if not self.call or self._runtime.log.state.open_call(self.call):
            self._runtime.log.observer.delta(
                Delta("output", tail.decode(errors="replace"), self.call)
            )

    def events(self, after: int) -> AsyncIterator[Event]:
        log = self._runtime.log
        return branch_events(
            self._runtime.services.store, log.session, log.ledger, log.ledger.seq, after
        )

    def readable(self, path: str) -> bool:
        return self._runtime.permissions.judge_files("read", reads=(path,)).decision == "allow"
