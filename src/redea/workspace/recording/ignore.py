"""Finds the ignore files that apply in each folder of a workspace. `redea.globs` matches them."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from redea.globs import IgnoreFile, is_ignored, parse_ignore_file
from redea.workspace.disk import FOLDER_FLAGS, MB, opened_folder, read_content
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


def rules_in(
    outer: IgnoreRules, folder: str, descriptor: int, content: bytes | None = None
) -> IgnoreRules:
    """Return the rules in an open folder, given its parent's. `content` replaces its .gitignore."""
    if outer.everything:
        return outer
    if os.access(".git", os.F_OK, dir_fd=descriptor):  # an outer repository's rules end here
        outer = IgnoreRules().with_file(folder, _read_excludes(descriptor))
    return outer.with_file(folder, _read(descriptor, GITIGNORE) if content is None else content)


def rules_above(root: str) -> IgnoreRules:
    """Return the rules of a repository that holds the root, apart from files that ignore it all."""
    above = list(Path(root).parents)
    top = next((n for n, folder in enumerate(above) if os.path.lexists(folder / ".git")), -1)
    rules = IgnoreRules()
    for folder in reversed(above[: top + 1]):
        prefix = f"{Path(root).relative_to(folder)}/"
        folders_to_root = [str(step) for step in Path(prefix, "x").parents][:-1]
        with contextlib.suppress(OSError), opened_folder(str(folder), "") as descriptor:
            for content in (_read_excludes(descriptor), _read(descriptor, GITIGNORE)):
                alone = IgnoreRules().with_file("", content)
                if not any(alone.ignores(step, True) for step in folders_to_root):
                    rules = rules.with_file("", content, prefix)
    return rules


def _read(folder: int, name: str) -> bytes:
    try:
        return read_content(folder, name, MB) or b""
    except OSError:
        return b""


def _read_excludes(folder: int) -> bytes:
    """Return the content of .git/info/exclude, reached without following a link."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        for name in (".git", "info"):
            folder = os.open(name, FOLDER_FLAGS, dir_fd=folder)
            stack.callback(os.close, folder)
        return _read(folder, "exclude")
    return b""
