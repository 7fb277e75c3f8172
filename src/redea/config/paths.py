"""Where redea keeps things on this machine, and whose account it runs under."""

import os
import pwd
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from redea.session.changes import digest_of


class Paths(Struct, frozen=True):
    """The user's folders for redea's settings, data and caches."""

    config: Path
    data: Path
    cache: Path
    home: Path
    scratch: Path | None = None  # on a worker, one session's folder, which replaces the last two

    @property
    def config_file(self) -> Path:
        return self.config / "config.toml"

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
    home = Path(environ.get("HOME") or os.path.expanduser("~"))
    if chosen := environ.get("REDEA_HOME"):
        folder = Path(os.path.realpath(os.path.expanduser(chosen)))
        return Paths(folder, folder, folder / "cache", home)
    if sys.platform == "darwin":
        folder = home / "Library/Application Support/redea"
        return Paths(folder, folder, home / "Library/Caches/redea", home)

    def base(variable: str, default: str) -> Path:
        given = environ.get(variable, "")
        return (Path(given) if os.path.isabs(given) else home / default) / "redea"

    return Paths(
        base("XDG_CONFIG_HOME", ".config"),
        base("XDG_DATA_HOME", ".local/share"),
        base("XDG_CACHE_HOME", ".cache"),
        home,
    )


def local_user() -> str:
    """The name of the account that this process runs as. No variable can change it."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


def _name(workspace: str) -> str:
    return f"{Path(workspace).name[:40]}-{digest_of(os.fsencode(workspace))[:16]}"
