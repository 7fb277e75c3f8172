"""Where a worker keeps each session's files.

The path is the same on every worker, because the model has seen it and the prompt holds it.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import time
from pathlib import Path

import msgspec

from redea.config.declarations import FLEET_FOLDER
from redea.errors import UsageError
from redea.files import read_regular
from redea.journal.contract import Store
from redea.session.events import Erased, Placed
from redea.settings.declare import Settings
from redea.workspace.disk import remove_folder

_STAMP = "stamp"
_NAME = "[0-9a-f]" * 16
_KEPT_FOR = 86400.0
_YOUNG = 60.0  # a folder is made before it can be locked


def open_root(settings: Settings) -> Path:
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


class Stamp(msgspec.Struct):
    """Lies in a folder that is kept for its session's return."""

    store: str
    session: str
    seq: int
    version: str


def _read_stamp(folder: Path) -> Stamp | None:
    try:
        return msgspec.json.decode(read_regular(folder / _STAMP, 4096) or b"", type=Stamp)
    except (OSError, msgspec.DecodeError):
        return None


class Folder:
    """One session's, locked while it is driven."""

    def __init__(self, root: Path, identity: str, version: str) -> None:
        """Files that were left at this `version` are as the journal has them, and are kept."""
        self.path = root / hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.workspace = self.path / "repo"
        self.is_whole = (stamp := _read_stamp(self.path)) is not None and stamp.version == version
        if self.is_whole:
            (self.path / _STAMP).unlink()
        else:
            # A paused worker of this machine may have a command in it, which moves along with it.
            _set_aside(self.path)
            self.path.mkdir(mode=0o700)
        self._lock = os.open(self.path, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_SH)

    def close(self, stamp: Stamp | None) -> None:
        """Keep the files for the session's next run, or without a stamp remove them."""
        try:
            if os.path.samestat(os.fstat(self._lock), self.path.stat()):
                if stamp:
                    (self.path / _STAMP).write_bytes(msgspec.json.encode(stamp))
                elif aside := _set_aside(self.path):
                    remove_folder(aside)
        except OSError:
            pass  # the next sweep has it
        finally:
            os.close(self._lock)


def _set_aside(folder: Path) -> Path | None:
    try:
        return folder.rename(f"{folder}.{os.urandom(4).hex()}")
    except FileNotFoundError:
        return None


async def release_outdated(root: Path, store: Store) -> None:
    """Leave to the sweep the files of sessions that were purged, or have gone on elsewhere."""
    for folder in root.glob(_NAME):
        if (stamp := _read_stamp(folder)) and stamp.store == store.name:
            since = await store.read(stamp.session, stamp.seq - 1, 50)
            outdated = not since or any(isinstance(e, Placed | Erased) for e in since[1:])
            if outdated and _read_stamp(folder) == stamp:
                (folder / _STAMP).unlink(missing_ok=True)


def sweep(root: Path) -> None:
    """Remove what dead workers left, and what sessions have not come back for."""
    for folder in [*root.glob(_NAME), *root.glob(f"{_NAME}.{'[0-9a-f]' * 8}")]:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            awaited = not folder.suffix and (folder / _STAMP).exists()
            if time.time() - folder.stat().st_mtime < (_KEPT_FOR if awaited else _YOUNG):
                continue
            if aside := folder if folder.suffix else _set_aside(folder):
                remove_folder(aside)
