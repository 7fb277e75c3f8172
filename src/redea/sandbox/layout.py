"""Deciding what the box can see and change."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from redea.sandbox import git, places
from redea.sandbox.contract import SandboxError
from redea.sandbox.settings import ADD_DIRS, HIDE, READ
from redea.sandbox.stub import zones
from redea.sandbox.stub.zones import HIDDEN, HOME, PROTECTED, TEMPORARY, WRITE, within
from redea.sandbox.survey import (
    Resolver,
    for_root_only,
    is_installation,
    listing,
    matching,
    named_paths,
)
from redea.settings.declare import Settings

Tier = Literal["namespaces", "landlock", "command", "none"]
NATIVE = ("namespaces", "landlock")


class Layout:
    """Every path here has its links resolved."""

    def __init__(
        self,
        tier: Tier,
        settings: Settings,
        workspace: str,
        read_only: bool,
        private: Sequence[str],
        cache: str,
        environ: Mapping[str, str],
        namespace: int | None = None,
    ) -> None:
        self.tier, self.read_only, self.namespace = tier, read_only, namespace
        if namespace and tier not in NATIVE:
            raise SandboxError("a mounted view needs the native backend.")
        self.top = f"/proc/{namespace}/root" if namespace else ""  # leads the host to a view
        self._resolve = Resolver().resolve
        self.zones: dict[str, str] = {}
        self.links: dict[str, str] = {}  # other names of the zones, to be made inside
        self.given_home = environ.get("HOME") or os.path.expanduser("~")
        self.home = self._real(self.given_home)
        self.workspace = self._real(workspace)
        if tier != "command" and not os.path.isdir(self.workspace):
            raise SandboxError(f"the workspace {workspace} is not a folder.")
        self.cache = self._resolve(cache) + "/box"
        self.private = [self._resolve(path) for path in (*private, cache)]
        self.secrets = [path for pattern in settings[HIDE] for path in self._matches(pattern)]
        self.protected: list[str] = []
        self.personal: git.Entries = []
        roots = [self.workspace, *(self._folder(path) for path in settings[ADD_DIRS])]
        self._roots = [*roots, self.cache]
        # The host runs git, so not one that a command could have put on the path.
        folders = [path for path in environ.get("PATH", os.defpath).split(":") if path[:1] == "/"]
        safe = [path for path in folders if not self._within_reach(path)]
        self.git_environ = {**environ, "PATH": ":".join(safe or [os.defpath])}
        if tier in NATIVE:
            self._show_system(folders, environ)
        else:
            self.zones["/"] = zones.READ if read_only else WRITE
        readable = [self._real(self._absolute(path)) for path in settings[READ]]
        self._grant(roots, readable)
        self._hide([*roots, *readable])
        self.pinned = self._pins()
        hidden = {*self.secrets, *self.nested} if tier in NATIVE else ()
        self.tracked = git.tracked(filter(os.path.lexists, hidden), self.git_environ)
        # The folders that hold a granted one, where they are part of the box's own /tmp or home.
        above = set(map(zones.parent, roots)) - self.zones.keys()
        self.corridors = sorted(path for path in above if self.zone(path) in (HOME, TEMPORARY))

    def zone(self, path: str) -> str:
        return zones.zone(self.zones, path)

    @property
    def nested(self) -> list[str]:
        """What is hidden inside a writable folder."""
        writable = [path for path, kind in self.zones.items() if kind == WRITE]
        hidden = [path for path, kind in self.zones.items() if kind == HIDDEN]
        return [path for path in hidden if within_any(path, writable)]

    def show(self, paths: Iterable[str]) -> None:
        for path in filter(os.path.exists, paths):
            if self._within_reach(path):
                continue
            real = self._real(path)
            if self.zone(real) in (zones.OUTSIDE, HOME, TEMPORARY) and not within(self.home, real):
                self.zones.setdefault(real, zones.READ)

    def _within_reach(self, path: str) -> bool:
        """Whether a command could have chosen where a path leads, as with `.venv/bin`."""
        steps = [real := self._resolve(path)]
        if real != path:
            steps += map(self._resolve, git.upwards(os.path.abspath(path)))
        return any(within_any(step, self._roots) for step in steps)

    def _real(self, path: str) -> str:
        real = self._resolve(path)
        if real != os.path.abspath(path):
            self.links[os.path.abspath(path)] = real
        return real

    def _absolute(self, path: str) -> str:
        return os.path.join(self.workspace, re.sub("^~(?=/|$)", lambda _: self.home, path))

    def _folder(self, path: str) -> str:
        real = self._real(self._absolute(path))
        if self.tier != "command" and not os.path.isdir(real):
            raise SandboxError(f"{real} is not a folder. Create it, or drop it from --add-dir.")
        return real

    def _matches(self, pattern: str) -> list[str]:
        """A plain path counts before it exists."""
        literal = self._absolute(pattern)
        start = re.sub(r"[^/]*[*?\[{].*", "", pattern, flags=re.DOTALL)
        found = [literal] if os.path.lexists(literal) or start == pattern else []
        if start != pattern:
            inside = matching(self.top + self._absolute(start), pattern[len(start) :].rstrip("/"))
            found += (path.removeprefix(self.top) for path in inside)
        return sorted(set(map(self._resolve, found)))

    def _show_system(self, path: list[str], environ: Mapping[str, str]) -> None:
        if self.tier == "namespaces":
            self.zones.update(dict.fromkeys(("/tmp", "/var/tmp", "/dev/shm"), TEMPORARY))
            possible = os.path.isdir(self.home) or not within_any(self.home, places.SYSTEM)
            if possible and self.home != "/":
                self.zones.setdefault(self.home, HOME)
        self.zones.update({"/proc": zones.READ, "/dev": zones.READ})
        self.show(places.SYSTEM)
        self.show(os.path.join(self.home, name) for name in places.TOOLCHAINS)
        self.show([sys.base_prefix, "/etc/resolv.conf"])
        self.show(filter(is_installation, map(os.path.dirname, path)))
        self.show(path)
        self.show(named_paths(environ))

    def _grant(self, roots: list[str], readable: list[str]) -> None:
        writable = list(roots)
        for root in roots if self.tier != "none" else ():
            repository = git.survey(root, self.home, self.git_environ)
            self.personal = self.personal or repository.personal
            if root == self.workspace:
                self.show(repository.readable)
                writable += repository.writable
            self.protected += repository.protected
            self.protected += [os.path.join(root, name) for name in places.PROJECT_HOOKS]
        self.zones.update({path: zones.READ for path in readable if not within_any(path, roots)})
        # Toolchains in a granted folder are a part of it, unless that folder is all of home.
        for root in writable:
            inner = [path for path in self.zones if within(path, root)]
            for path in () if within(self.home, root) else inner:
                del self.zones[path]
        if within_any(self.home, [*roots, *readable]) and self.zones.get(self.home) == HOME:
            del self.zones[self.home]
        for path in sorted(writable):
            if self.zone(path) != WRITE or path in roots:
                self.zones[path] = zones.READ if self.read_only else WRITE
        if self.tier in NATIVE:
            self.zones[self.cache] = WRITE
            self.protected += [os.path.join(self.home, name) for name in places.HOME_HOOKS]
        self._protect()

    def _protect(self) -> None:
        """Both a link and what it leads to, as for a hook that links to a script in the tree."""
        names = {os.path.abspath(path) for path in self.protected}
        for folder in filter(os.path.isdir, list(names)):
            entries = [os.path.join(folder, name) for name in listing(folder)]
            names.update(filter(os.path.islink, entries))
        real = {self._resolve(name) for name in names}
        real |= {os.path.join(self._resolve(os.path.dirname(name)), os.path.basename(name))
                 for name in names}  # fmt: skip
        self.protected = []
        for path in sorted(real):
            if self.zone(path) == WRITE and path not in self.zones:
                self.zones[path] = PROTECTED
                self.protected.append(path)

    def _hide(self, granted: list[str]) -> None:
        known = [os.path.join(self.home, name) for name in places.CREDENTIALS]
        present = [self._resolve(path) for path in known if os.path.exists(path)]
        credentials = present if self.tier in NATIVE else []
        if self.tier in NATIVE and os.geteuid() == 0:
            credentials += for_root_only("/etc")
        for path in (*self.private, *credentials):
            if path not in granted:
                self.zones[path] = HIDDEN
        for secret in self.secrets:
            if within(self.workspace, secret):
                raise SandboxError(f"{HIDE.key} hides {secret}, and with it the whole workspace.")
            self.zones = {
                path: kind for path, kind in self.zones.items() if not within(path, secret)
            }
            self.zones[secret] = HIDDEN
        self.protected = [path for path in self.protected if self.zone(path) == PROTECTED]

    def _pins(self) -> list[str]:
        """The writable folders above what is protected or hidden, whose renaming would free it."""
        guarded = [path for path, kind in self.zones.items() if kind in (PROTECTED, HIDDEN)]
        above = {folder for path in guarded for folder in git.upwards(zones.parent(path))}
        return sorted(path for path in above - {"/"} if self.zone(zones.parent(path)) == WRITE)


def within_any(path: str, folders: Iterable[str]) -> bool:
    return any(within(path, folder) for folder in folders)
