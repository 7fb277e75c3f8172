"""Finds the ignore files that apply in each folder of a workspace. `redea.globs` matches them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from redea.checkouts import checkout_at
from redea.globs import IgnoreFile, is_ignored, parse_ignore_file
from redea.workspace.disk import FOLDER_FLAGS, MB, opened_folder, read_content, read_rules
from redea.workspace.paths import join

GITIGNORE = ".gitignore"


class IgnoreRules(NamedTuple):
    """The ignore files that apply in one folder."""

    files: tuple[IgnoreFile, ...] = ()  # strongest first
    everything: bool = False  # the folder itself is ignored

    def ignores(self, path: str, is_folder: bool) -> bool:
        return self.everything or is_ignored(self.files, path, is_folder)

    def with_file(self, folder: str, content: bytes, prefix: str = "") -> "IgnoreRules":
        """Add the ignore file of `folder`. For one above the root, `prefix` leads to the root."""
        if self.everything or not content:
            return self
        return IgnoreRules((parse_ignore_file(content, join(folder, ""), prefix), *self.files))


IGNORE_EVERYTHING = IgnoreRules(everything=True)


class IgnoreFiles:
    """Reads the ignore files of a workspace, or of a copy of it."""

    def __init__(self, workspace: str, excludes_file: str) -> None:
        """`excludes_file` is the user's own ignore file, which applies in every repository."""
        self._workspace, self._users = workspace, read_rules(excludes_file)
        self.above = self._rules_above()

    def rules_in(
        self, outer: IgnoreRules, folder: str, descriptor: int, content: bytes | None = None
    ) -> IgnoreRules:
        """Return an open folder's rules, given its parent's. `content` replaces its .gitignore."""
        if outer.everything:
            return outer
        if os.access(".git", os.F_OK, dir_fd=descriptor):  # an outer repository's rules end here
            excludes = _read_excludes(Path(self._workspace, folder), descriptor)
            outer = IgnoreRules().with_file(folder, self._users).with_file(folder, excludes)
        return outer.with_file(folder, _read(descriptor, GITIGNORE) if content is None else content)

    def _rules_above(self) -> IgnoreRules:
        """Return the rules of a repository that holds the workspace, unless they ignore it."""
        above = list(Path(self._workspace).parents)
        top = next((n for n, folder in enumerate(above) if os.path.lexists(folder / ".git")), -1)
        rules = IgnoreRules()
        for folder in reversed(above[: top + 1]):
            prefix = f"{Path(self._workspace).relative_to(folder)}/"
            folders_to_root = [str(step) for step in Path(prefix, "x").parents][:-1]
            with contextlib.suppress(OSError), opened_folder(str(folder), "") as descriptor:
                of_repository = [self._users, _read_excludes(folder, descriptor)]
                contents = of_repository if folder == above[top] else []
                for content in (*contents, _read(descriptor, GITIGNORE)):
                    alone = IgnoreRules().with_file("", content)
                    if not any(alone.ignores(step, True) for step in folders_to_root):
                        rules = rules.with_file("", content, prefix)
        return rules


def _read(folder: int, name: str) -> bytes:
    try:
        return read_content(folder, name, MB) or b""
    except OSError:
        return b""


def _read_excludes(top: Path, descriptor: int) -> bytes:
    """Return a checkout's info/exclude, reached without following a link in its git folder."""
    checkout = checkout_at(str(top))
    # A copy has a `.git` folder of its own, but shares one that is elsewhere.
    is_elsewhere = checkout and checkout.common != f"{top}/.git"
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        for name in (checkout.common if checkout and is_elsewhere else ".git", "info"):
            descriptor = os.open(name, FOLDER_FLAGS, dir_fd=descriptor)
            stack.callback(os.close, descriptor)
        return _read(descriptor, "exclude")
    return b""
