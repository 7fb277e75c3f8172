"""A task's files on a worker: a git checkout, with the session's commits and changes applied.

Its path is the same on every worker, because the prompt holds it and the provider's cache needs
that.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

import msgspec

from redea.config.declarations import FLEET_FOLDER
from redea.engine.log import Log
from redea.engine.services import Services
from redea.engine.workspaces.places import Files, Workspace
from redea.engine.workspaces.rebuilding import FileHistory, rebuild
from redea.errors import UsageError
from redea.files import read_regular
from redea.fleet.commits import push_commit, restore_commits
from redea.fleet.mirrors import Mirrors
from redea.journal.contract import Store
from redea.session.events import Erased, Placed
from redea.settings.declare import Settings
from redea.workspace.disk import remove_folder, run_in_thread
from redea.workspace.paths import decode_path

_STAMP = "stamp"
_TRACKED = "tracked"  # a file that lists the commit's paths
_NAME = "[0-9a-f]" * 16
_KEPT_FOR = 86400.0  # seconds
_MIN_AGE = 60.0  # seconds; a folder is made before it can be locked


class Checkout(Workspace):
    """The workspace of a task. It is kept for a day if the task may come back to this worker."""

    def __init__(
        self,
        services: Services,
        mirrors: Mirrors,
        root: Path,
        worker: str,
        unless_stopped: Callable[[Awaitable[None]], Awaitable[None]],
    ) -> None:
        """`unless_stopped` awaits the slow work of checking out, or raises to abandon it."""
        self._services, self._store, self._mirrors = services, services.store, mirrors
        self._root, self._worker, self._unless_stopped = root, worker, unless_stopped
        self._folder: _Folder

    @contextlib.asynccontextmanager
    async def open(self, log: Log) -> AsyncIterator[Files]:
        assert log.ledger.task
        identity = hashlib.sha256(f"{log.state.nonce} {log.session}".encode()).hexdigest()
        stamp = _read_stamp(place := self._root / identity[:16])
        is_kept = stamp is not None and stamp.version == _files_version(log)
        log.record(Placed(self._worker, is_kept))
        await log.commit()
        self._folder = folder = _Folder(place, is_kept=is_kept)
        try:
            past = await FileHistory.read(self._store, log.session)
            if not folder.is_whole:
                await self._unless_stopped(self._rebuild(log, past))
            # A task's patch is its only result. So the commit's files, and those already changed,
            # stay recorded even if the task adds them to an ignore file.
            tracked = os.fsdecode((folder.path / _TRACKED).read_bytes()).split("\0")[:-1]
            changed = [
                decode_path(p) for p, last in past.versions.items() if not (last and last.ignored)
            ]
            path = str(folder.workspace)
            yield Files(
                path,
                path,
                path,
                always_recorded=[*tracked, *changed],
                scratch=folder.path,
                packages=str(self._services.paths.packages(log.ledger.task.repo)),
                push=partial(push_commit, self._services, self._mirrors, log),
            )
        finally:
            await self._close(log)

    async def _rebuild(self, log: Log, past: FileHistory) -> None:
        task, folder = log.ledger.task, self._folder
        assert task is not None
        tracked = await self._mirrors.check_out(task, folder.workspace)
        (folder.path / _TRACKED).write_bytes(tracked)
        lost = await restore_commits(self._services, log, folder.workspace, past)
        await rebuild(log, self._store, str(folder.workspace), past, lost)
        folder.is_whole = True

    async def _close(self, log: Log) -> None:
        keep = False
        try:
            # An unfinished task may come back here, where its packages and builds are.
            # A finished one may have left a part of its result that was too large to record.
            if self._folder.is_whole and (ended := log.state.ended):
                keep = ended.outcome != "done"
                keep = keep or bool((await FileHistory.read(self._store, log.session)).unstored)
        finally:
            stamp = _Stamp(self._store.name, log.session, log.ledger.seq, _files_version(log))
            await (run_in_thread(self._folder.close, stamp) if keep else self.discard())

    async def discard(self) -> None:
        await run_in_thread(self._folder.close, None)


def _files_version(log: Log) -> str:
    """Changes whenever the files may have changed elsewhere: on another worker, or in a rewind."""
    return f"{log.ledger.placement} {log.ledger.file_change_count}"


def open_root(settings: Settings) -> Path:
    """The folder that holds all of a worker's checkouts, which only its user may change."""
    root = Path(settings[FLEET_FOLDER] or f"/var/tmp/redea-{os.getuid()}")
    remedy = f"Set {FLEET_FOLDER.key} to a new folder."
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        info = root.stat() if settings[FLEET_FOLDER] else root.lstat()
    except OSError as error:
        raise UsageError(f"Cannot make {root}: {error.strerror}. {remedy}") from None
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o022:
        raise UsageError(f"{root} is not a folder that this user alone can change. {remedy}")
    return root.resolve()


class _Stamp(msgspec.Struct):
    """A file that marks a folder as kept for its session's return."""

    store: str
    session: str
    seq: int
    version: str


def _read_stamp(folder: Path) -> _Stamp | None:
    try:
        return msgspec.json.decode(read_regular(folder / _STAMP, 4096) or b"", type=_Stamp)
    except (OSError, msgspec.DecodeError):
        return None


class _Folder:
    """One session's folder, which is locked while a worker uses it."""

    def __init__(self, path: Path, *, is_kept: bool) -> None:
        """Reuse the folder if it was kept with the session's present files, or make it anew."""
        self.path, self.workspace = path, path / "repo"
        self.is_whole = is_kept  # it has all of the session's files
        if is_kept:
            (self.path / _STAMP).unlink()
        else:
            # A frozen worker of this machine may still have a command in the old folder. Renaming
            # the folder keeps that command away from the new files.
            _set_aside(self.path)
            self.path.mkdir(mode=0o700)
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def close(self, stamp: _Stamp | None) -> None:
        """Keep the files for the session's next run, or without a stamp remove them."""
        try:
            if os.path.samestat(os.fstat(self._lock), self.path.stat()):
                if stamp:
                    (self.path / _STAMP).write_bytes(msgspec.json.encode(stamp))
                elif aside := _set_aside(self.path):
                    remove_folder(aside)
        except OSError:
            pass  # `remove_stale` removes it later
        finally:
            os.close(self._lock)


def _set_aside(folder: Path) -> Path | None:
    """Rename a folder, so that its path is free at once and it can be removed later."""
    try:
        return folder.rename(f"{folder}.{os.urandom(4).hex()}")
    except FileNotFoundError:
        return None


async def release_outdated(root: Path, store: Store) -> None:
    """Unmark the kept folders of sessions that were purged, or have gone on elsewhere."""
    for folder in root.glob(_NAME):
        if (stamp := _read_stamp(folder)) and stamp.store == store.name:
            since = await store.read(stamp.session, stamp.seq - 1, 50)
            outdated = not since or any(isinstance(e, Placed | Erased) for e in since[1:])
            if outdated and _read_stamp(folder) == stamp:
                (folder / _STAMP).unlink(missing_ok=True)


def remove_stale(root: Path) -> None:
    """Remove what dead workers left, and what sessions have not come back for."""
    for folder in [*root.glob(_NAME), *root.glob(f"{_NAME}.{'[0-9a-f]' * 8}")]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            awaited = not folder.suffix and (folder / _STAMP).exists()
            if time.time() - folder.stat().st_mtime < (_KEPT_FOR if awaited else _MIN_AGE):
                continue
            if aside := folder if folder.suffix else _set_aside(folder):
                remove_folder(aside)
