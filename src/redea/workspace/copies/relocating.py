"""Makes a plain copy work at a path of its own, where it would otherwise lead back to its source.

An editable install names the source's folder, so the copy's tests would test the source's code.
"""

import contextlib
import os
import re
import stat
import subprocess

from redea.checkouts import Checkout
from redea.workspace.copies.copying import copy_paths, skip_unreachable, walk
from redea.workspace.disk import MB, opened_folder, run_in_thread
from redea.workspace.paths import split

_PACKAGES = frozenset(("node_modules", "site-packages"))
# The scripts of installed packages, and the files that say where editable ones are.
_NAMES_A_PATH = re.compile(
    r"/(\.?bin/[^/]+|site-packages/([^/]+\.(pth|egg-link)|_[^/]*editable[^/]*\.py"
    r"|[^/]+\.dist-info/direct_url\.json))$"
)


def relocate(root: str, old: str) -> None:
    """In installed packages, replace the path `old` with the root's."""
    pattern = re.compile(re.escape(os.fsencode(old)) + rb"(?![^/\s\"':])")

    def moved(data: bytes) -> bytes:
        return pattern.sub(lambda _: os.fsencode(root), data)

    for path, info in walk(root, "", _is_git):
        above, name = split(path)
        is_link = stat.S_ISLNK(info.st_mode) and not _PACKAGES.isdisjoint(above.split("/"))
        if not (is_link or (_NAMES_A_PATH.search(path) and _is_installed(root, path, info))):
            continue
        with skip_unreachable(), opened_folder(root, above) as folder:
            if is_link:
                if pattern.match(target := os.readlink(os.fsencode(name), dir_fd=folder)):
                    os.unlink(name, dir_fd=folder)
                    os.symlink(moved(target), name, dir_fd=folder)
                continue
            with open(os.open(name, os.O_RDWR | os.O_NOFOLLOW, dir_fd=folder), "r+b") as file:
                if b"\0" not in (data := file.read()) and pattern.search(data):
                    file.seek(0)
                    file.write(moved(data))
                    file.truncate()


def _is_git(path: str) -> bool:
    return split(path)[1] == ".git"


def _is_installed(root: str, path: str, info: os.stat_result) -> bool:
    if not (stat.S_ISREG(info.st_mode) and info.st_size <= MB):
        return False
    environment, folder = split(split(path)[0])
    return folder != "bin" or os.path.exists(f"{root}/{environment}/pyvenv.cfg")


async def give_own_repository(root: str, checkout: Checkout, git_path: str) -> None:
    """Replace the `.git` file of a linked work tree or a submodule with a repository like it."""

    def is_left_out(path: str) -> bool:  # other work trees, and the links between them
        return path in ("worktrees", "commondir", "gitdir", "index.lock")

    def is_not_shared(path: str) -> bool:
        return is_left_out(path) or path in ("index", "logs/HEAD") or path.endswith("_HEAD")

    os.unlink(folder := f"{root}/.git")
    os.mkdir(folder)
    if checkout.common != checkout.own:
        await copy_paths(checkout.common, folder, hides=is_not_shared)
    await copy_paths(checkout.own, folder, hides=is_left_out)
    await run_in_thread(_forget_work_tree, f"{folder}/config", git_path)


def _forget_work_tree(config: str, git_path: str) -> None:
    for words in (["--unset-all", "core.worktree"], ["core.bare", "false"]):
        with contextlib.suppress(OSError):
            command = ["git", "config", "--file", config, *words]
            subprocess.run(command, env={"PATH": git_path}, cwd="/", capture_output=True)
