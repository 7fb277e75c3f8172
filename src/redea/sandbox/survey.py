"""Looking round the host's files for what to show and what to hide."""

import os
import re
from collections.abc import Iterator, Mapping

from redea.sandbox import places
from redea.sandbox.contract import SandboxError
from redea.sandbox.settings import HIDE


class Resolver:
    """`os.path.realpath` for one survey, whose hundreds of paths share a few folders."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def resolve(self, path: str) -> str:
        if path not in self._known:
            folder, _, name = path.rpartition("/")
            plain = folder.startswith("/") and name not in ("", ".", "..")
            real = f"{self.resolve(folder).rstrip('/')}/{name}" if plain else path
            settled = plain and not os.path.islink(real)
            self._known[path] = real if settled else os.path.realpath(real)
        return self._known[path]


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def matching(folder: str, pattern: str) -> Iterator[str]:
    """Unlike `glob`, this follows no links, which can go round in circles."""
    from redea.sandbox.stub.ignore import translate

    try:
        regex = translate(f"/{pattern}", braces=True)
    except re.error as error:
        raise SandboxError(f"{HIDE.key} has the bad glob {pattern}: {error.msg}.") from None
    for top, folders, files in os.walk(folder):
        above = os.path.join(top, "").removeprefix(os.path.join(folder, ""))
        names = {name for name in (*folders, *files) if regex.fullmatch(above + name)}
        yield from (os.path.join(top, name) for name in names)
        deeper = "**" in pattern or above.count("/") < pattern.count("/")
        folders[:] = [name for name in folders if deeper and name not in (*names, ".git")]


def is_installation(prefix: str) -> bool:
    """Whether the folder above a `bin` on the path holds its libraries, and is not a project."""
    names = set(listing(prefix))
    libraries = names & {"lib", "libexec", "pyvenv.cfg", "conda-meta"}
    return bool(libraries) and ".git" not in names and os.path.basename(prefix) != ".local"


def named_paths(environ: Mapping[str, str]) -> list[str]:
    """Certificates, toolchains and folders of packages that the user's variables point at."""
    return [
        path.removeprefix("file://")
        for name in places.PATH_VARIABLES
        for path in re.split(r"\s+|:(?!//)", environ.get(name, ""))
        if path.startswith(("/", "file:///"))
    ]


def for_root_only(folder: str, depth: int = 2) -> list[str]:
    """Root owns these, so giving up its capabilities does not keep it from reading them."""
    found = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    continue
                if not entry.stat().st_mode & 0o004:
                    found.append(entry.path)
                elif depth > 1 and entry.is_dir():
                    found += for_root_only(entry.path, depth - 1)
    except OSError:
        pass
    return found
