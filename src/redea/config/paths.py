"""Where redea keeps things on this machine, and whose account it runs under."""

import contextlib
import os
import pwd
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct

from redea.errors import UsageError
from redea.session.changes import digest_of
from redea.workspace.git.program import safe_path


class Paths(Struct, frozen=True):
    """The user's folders for redea's settings, data and caches."""

    config: Path
    data: Path
    cache: Path
    home: Path
    scratch: Path | None = None  # on a worker, one session's folder, for its data and caches
    shared_packages: str = ""  # on a worker, the package caches of the session's repository

    @property
    def config_file(self) -> Path:
        return self.config / "config.toml"

    @property
    def logins(self) -> Path:
        """The folder for sign-ins. It is not among the settings, which people keep in git."""
        return self.data / "logins"

    @property
    def private(self) -> list[str]:
        """The folders that no sandbox may see."""
        others = [self.scratch.parent] if self.scratch else []
        return list(dict.fromkeys(map(str, (self.config, self.data, self.cache, *others))))

    def project(self, workspace: str) -> Path:
        """The folder for the user's decisions about a project, out of the project's reach."""
        return self.config / "projects" / _name(workspace)

    def recording(self, workspace: str) -> Path:
        return (self.scratch or self.cache) / "recording" / _name(workspace)

    @property
    def held(self) -> Path:
        """The folder for what a rewind needs, but is too bulky for the store."""
        return (self.scratch or self.data) / "held"

    def copies(self, workspace: str) -> Path:
        """The folder for the copies of a workspace that subagents work in."""
        return (self.scratch or self.data) / "views" / _name(workspace)

    def tmp(self, session: str) -> Path:
        """The folder that the session's sandbox has as /tmp."""
        return (self.scratch or self.cache) / "tmp" / _name(session)

    def packages(self, workspace: str) -> Path:
        return (self.scratch or self.cache) / "packages" / _name(workspace)


def find_paths(environ: Mapping[str, str]) -> Paths:
    """The folders that REDEA_HOME names, or else the platform's usual ones."""
    known_home = _home(environ)
    home = known_home or Path("/nonexistent")

    def in_home(path: str) -> Path:
        if known_home is None:
            raise UsageError(
                "redea has nowhere to keep its sessions: HOME is not an absolute path, and this "
                "account has no home folder. Set HOME or REDEA_HOME to an absolute path."
            )
        return known_home / path

    if chosen := environ.get("REDEA_HOME"):
        is_in_home = chosen.partition("/")[0] == "~"
        folder = in_home(chosen[2:]) if is_in_home else Path(os.path.expanduser(chosen))
        folder = Path(os.path.realpath(folder))
        return Paths(folder, folder, folder / "cache", home)
    if sys.platform == "darwin":
        folder = in_home("Library/Application Support/redea")
        return Paths(folder, folder, in_home("Library/Caches/redea"), home)

    def base(variable: str, default: str) -> Path:
        given = environ.get(variable, "")
        return (Path(given) if os.path.isabs(given) else in_home(default)) / "redea"

    return Paths(
        base("XDG_CONFIG_HOME", ".config"),
        base("XDG_DATA_HOME", ".local/share"),
        base("XDG_CACHE_HOME", ".cache"),
        home,
    )


def _home(environ: Mapping[str, str]) -> Path | None:
    """HOME, or else the account's folder. A relative one would lie in the workspace."""
    home = environ.get("HOME", "")
    if not os.path.isabs(home):
        with contextlib.suppress(KeyError):
            home = pwd.getpwuid(os.getuid()).pw_dir
    return Path(home) if os.path.isabs(home) else None


def local_user() -> str:
    """The name of the account that this process runs as. No variable can change it."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def _name(workspace: str) -> str:
    return f"{Path(workspace).name[:40]}-{digest_of(os.fsencode(workspace))[:16]}"


def host_path(
    paths: Paths, environ: Mapping[str, str], workspace: str, added: Iterable[str]
) -> str:
    """Return the PATH for programs outside the sandbox: no folder that a command can write to."""
    folders = (os.path.join(workspace, os.path.expanduser(folder)) for folder in added)
    return safe_path(environ.get("PATH", ""), [workspace, *paths.private, *folders])
