"""Learns a session's secrets so that they can be redacted, and restores them in tools' arguments.

A mark only becomes its value again where that gives nothing away. So each value has an origin. One
that came out of the sandbox, or that the user typed, may go into any call. One that a tool outside
the sandbox returned may only go back there. Those of redea's own environment go nowhere.

Values are never stored. The log has only their labels and the files that they came from, and a
resumed session reads those again.
"""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from redea.config.declarations import BUILTIN_TOOLS
from redea.engine.access.secret_commits import CommitGuard
from redea.engine.log import Log
from redea.engine.services import Services
from redea.engine.workspaces.places import Files
from redea.files import decode
from redea.journal.contract import events
from redea.project.secret_files import MAX_FILE_BYTES, Listing, SecretFiles, search
from redea.redaction.finding import secrets_in_file, usually_holds_secrets
from redea.redaction.known import stands_in_place
from redea.redaction.marks import ANY_ORIGIN, LIKE_A_MARK, MARK, Marks, fingerprint_of
from redea.redaction.redactor import Redactor
from redea.redaction.shapes import Reach, Secret, is_random, named_secret
from redea.sandbox.contract import FileError, Sandbox
from redea.sandbox.paths import moved
from redea.sandbox.settings import ADD_DIRS, READ
from redea.session.changes import Displaced, Labelled, SecretsIn
from redea.session.events import Event, FilesChanged, Learned
from redea.settings.declare import Settings
from redea.tools.contract import Forbidden, Quote

_MAX_NAMED_PATHS = 256
_MAX_LEARNED_BY_FORM = 2000


class SessionSecrets:
    """The secrets that one session knows. A subagent shares those of the session at the top."""

    def __init__(
        self,
        services: Services,
        log: Log,
        files: Files,
        settings: Callable[[], Settings],
        sandbox: Callable[[], Sandbox],
        parent: "SessionSecrets | None",
    ) -> None:
        self._services, self._log, self._files = services, log, files
        self._settings, self._sandbox, self._parent = settings, sandbox, parent
        self._top: SessionSecrets = parent._top if parent else self
        if parent:
            self._marks: Marks = parent._marks
            self.redactor: Redactor = parent.redactor
        else:
            environ = services.secrets(settings())
            self._marks = Marks(lambda: log.state.labels, self._record_label, environ)
            # How far the others reach depends on the names of files, which `search` finds.
            known = (x if is_random(x.value) else replace(x, reach=Reach.IN_PLACE) for x in environ)
            self.redactor = Redactor(known, self._marks.mark)
        self._secret_files = SecretFiles(files.on_host)
        self.commits = CommitGuard()
        self._listing = Listing()
        self._searched: list[str] | None = None  # the granted paths, at the latest search
        self._learning = asyncio.Lock()
        self._to_read: list[str] = []  # files that have changed since the last `learn`
        self._to_learn: dict[str, Secret] = {}  # values that were just recognised by their form
        self._learned_by_form: set[str] = set()
        self._must_read_sources = bool(log.state.secret_sources)  # as it has been resumed
        log.listeners.append(self._note_changed_files)

    def redactor_for(self, origin: str) -> Redactor:
        """A redactor for text of this origin. What it hides can be put back later."""

        def mark(secret: Secret) -> str:
            self._note_shown(secret, origin)
            return self._marks.mark(secret)

        return self.redactor.with_marker(mark)

    def close(self) -> None:
        self._log.listeners.remove(self._note_changed_files)

    # Learning

    @property
    def _has_sandbox(self) -> bool:
        return self._settings()[BUILTIN_TOOLS] != ()

    @property
    def _granted(self) -> list[str]:
        return [*self._settings()[ADD_DIRS], *self._settings()[READ]]

    async def search(self) -> None:
        """Look through all that the sandbox can read, and hide the secrets of the workspace.

        This needs no sandbox, so that a prompt can be redacted before that has started. Whether a
        value may be put back, or hidden in part, is decided by the next `learn`.
        """
        self._searched = self._granted
        if self._parent:  # it has searched these files, or those that they are a copy of
            return
        workspace, stop = self._files.path, threading.Event()
        hidden = self._services.hidden(self._settings(), self._files.original)
        paths = [f"{workspace}/.env"]
        if self._has_sandbox:
            granted = [os.path.realpath(hidden.absolute(path)) for path in self._granted]
            try:
                self._listing = await self._services.in_thread(search, workspace, granted, stop)
            finally:
                stop.set()
            self._to_read += self._listing.paths
            inside = (path for path in self._listing.paths if path.startswith(f"{workspace}/"))
            paths += (path for path in inside if not hidden.hides(path[len(workspace) + 1 :]))
        self._hide(self._services.secrets(self._settings()), in_parts=False)
        for path, secrets in (await self._read(self._secret_files.changed(paths))).items():
            self._hide(secrets, in_parts=False)
            self._secret_files.forget(path)  # so that `learn` reads it again
            self._to_read.append(path)

    async def learn(self, named: Iterable[str] = (), *, on_host: bool = False) -> None:
        """Learn the secrets of the files that have changed, and of these named ones.

        A file that the sandbox cannot read is passed over, unless a tool `on_host` has named it.
        """
        async with self._learning:
            if self._searched != self._granted:
                await self.search()
            named = set(named)
            changed, self._to_read = self._secret_files.changed([*self._to_read, *named]), []
            try:
                await self._read_changed(changed, named if on_host else set())
            except BaseException:  # such as an interrupt, after which the files are still unread
                for path in changed:
                    self._secret_files.forget(path)
                self._to_read += changed
                raise
            if self._must_read_sources:
                await self._read_sources()
                self._must_read_sources = False
            self.redactor.add(self._to_learn.values(), in_parts=True)
            self._to_learn.clear()

    async def _read(self, paths: list[str]) -> dict[str, list[Secret]]:
        return await self._services.in_thread(self._secret_files.read, paths) if paths else {}

    async def _read_changed(self, paths: list[str], named_on_host: set[str]) -> None:
        """Hide these files' secrets. Calls may use those that the sandbox can read anyway."""
        for path, secrets in (await self._read(paths)).items():
            if not self._has_sandbox:
                self._hide(secrets, in_parts=False)
                continue
            if await self._read_in_sandbox(path) is not None:
                for secret in self._hide(secrets, in_parts=True):
                    self._marks.allow(secret, ANY_ORIGIN)
                continue
            self._secret_files.forget(path)  # a grant may open it later
            if path in named_on_host:
                self._hide(secrets, in_parts=False)

    async def _read_sources(self) -> None:
        """Learn again the secrets whose marks this session was shown before it was resumed.

        The model may since have moved one out of its file, so the recorded versions count too.
        """
        sources, earlier = dict(self._log.state.secret_sources), dict[str, str]()
        async for event in events(self._services.store, self._log.session):
            for change in event.changes if isinstance(event, FilesChanged) and event.ours else ():
                if change.before and (path := f"{self._files.path}/{change.path}") in sources:
                    earlier[change.before.digest] = path
        for digest, path in earlier.items():
            self._learn_source(path, await self._services.store.blob(digest) or b"")
        for path in sources:
            self._learn_source(path, await self._read_in_sandbox(path) or b"")

    async def _read_in_sandbox(self, path: str) -> bytes | None:
        """The file's bytes, which are empty for a huge one. None if the sandbox cannot read it."""
        if self._has_sandbox:
            with contextlib.suppress(FileError):
                entry = await self._sandbox().look(path, limit=MAX_FILE_BYTES)
                return entry.data or b"" if entry.kind == "file" else None
        return None

    def _learn_source(self, path: str, data: bytes) -> None:
        for secret in self._hide(secrets_in_file(path, data), in_parts=True):
            self._marks.allow(secret, ANY_ORIGIN)
        for _, _, secret in self.redactor.find(decode(data)):
            self._note_shown(secret, ANY_ORIGIN)

    def _hide(self, secrets: Iterable[Secret], *, in_parts: bool) -> list[Secret]:
        """Add secrets to the redactor, and return them with the reach that they have here."""
        listing, displaced = self._top._listing, self._top._log.state.displaced
        found = []
        for secret in listing.spare_names(secrets):
            # A call has put it where it looks like an ordinary word, so it is hidden there too.
            if fingerprint_of(secret.value) in displaced and not listing.has_name(secret.value):
                secret = replace(secret, reach=Reach(min(secret.reach + 1, Reach.ANYWHERE)))
            found.append(secret)
        self.redactor.add(found, in_parts=in_parts)
        return found

    def _note_shown(self, secret: Secret, origin: str) -> None:
        self._marks.allow(secret, origin)
        # A token is known by what stands before it, but a later command may print it alone.
        is_new = (
            secret.hashed and origin == ANY_ORIGIN and secret.value not in self._learned_by_form
        )
        if is_new and len(self._learned_by_form) < _MAX_LEARNED_BY_FORM:
            self._learned_by_form.add(secret.value)
            self._to_learn[secret.value] = secret

    def _note_changed_files(self, event: Event) -> None:
        if isinstance(event, FilesChanged):
            paths = [*(change.path for change in event.changes if change.after), *event.ignored]
            self._to_read += filter(
                usually_holds_secrets, (f"{self._files.path}/{x}" for x in paths)
            )

    def _record_label(self, label: str, fingerprint: str) -> None:
        self._log.record(Learned((Labelled(label, fingerprint),)))

    def named_files(self, texts: Iterable[str], cwd: str) -> list[str]:
        """The files that a call may name: those of its arguments' words that are a file's path."""
        words: dict[str, None] = {}
        for text in texts:
            words |= dict.fromkeys(
                [text[:4096], *re.findall(r"""[^\s;|&<>()'"=`]+""", text[:16_384])]
            )
        paths = [os.path.expanduser(word) for word in words if "\0" not in word][:_MAX_NAMED_PATHS]
        on_host = self._files.on_host
        # A command may change to one of the folders that it names.
        folders = [x for path in paths if os.path.isdir(on_host(x := os.path.join(cwd, path)))][:3]
        joined = (
            os.path.normpath(os.path.join(x, path)) for x in (cwd, *folders) for path in paths
        )
        return [path for path in dict.fromkeys(joined) if os.path.isfile(on_host(path))]

    def note_sources(self, paths: Iterable[str]) -> None:
        """Record that these files may hold the secrets that a call was shown, or has written."""
        if new := tuple(path for path in paths if path not in self._log.state.secret_sources):
            self._log.record(Learned((SecretsIn(new),)))
            if parent := self._parent:
                parent.note_sources(moved(x, self._files.path, parent._files.path) for x in new)

    # Putting values back

    def restore(self, text: str, origin: str, quote: Quote | None) -> tuple[str, list[str]]:
        """Return the text with each mark's value in its place, and the marks.

        `origin` is who gets the text. Raises `Forbidden` at a mark whose value it may not get.
        """
        used: list[str] = []

        def value(found: re.Match[str]) -> str:
            if found["literal"]:
                return found[0].replace("literal:", "", 1)
            if (secret := self._secret(found[0], origin)) is None:
                raise Forbidden(
                    f"Nothing ran. {found[0]} is not the mark of a secret that this call may use. "
                    "If a file holds the secret, read that again and copy its mark exactly; or "
                    "else ask the user to put it in a file. To write a mark as plain text, begin "
                    "it with `[literal:redacted:`."
                )
            used.append(found[0])
            self._note_used(secret, in_place=stands_in_place(text, *found.span()))
            return quote(found, secret.value) if quote else secret.value

        return re.sub(LIKE_A_MARK, value, text), used

    def _note_used(self, secret: Secret, *, in_place: bool) -> None:
        """Make sure that a secret is still hidden where a call is about to put it."""
        if secret.hashed:
            self.redactor.add([secret])
            return
        secret, log = named_secret(secret.name, secret.value), self._top._log
        is_weak = secret.reach is not Reach.ANYWHERE
        if is_weak and not in_place and fingerprint_of(secret.value) not in log.state.displaced:
            log.record(Learned((Displaced(fingerprint_of(secret.value)),)))
        if not (is_weak and in_place):
            self._hide([secret], in_parts=False)

    def values(self, marks: Iterable[str]) -> dict[str, str]:
        """The values of those marks that came out of the sandbox, and not from the user."""
        found = {mark: self._marks.secret(mark, [ANY_ORIGIN]) for mark in marks}
        return {mark: secret.value for mark, secret in found.items() if secret}

    def is_from(self, origin: str, mark: str) -> bool:
        """Whether this origin has itself given us the value of a mark."""
        return self._marks.secret(mark, [origin]) is not None

    def _secret(self, mark: str, origin: str) -> Secret | None:
        if not re.fullmatch(MARK, mark):
            return None
        typed = self._services.typed.get(self._top._log.session, {})
        return typed.get(mark) or self._marks.secret(mark, [ANY_ORIGIN, origin])
