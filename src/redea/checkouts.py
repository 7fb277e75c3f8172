"""Finds the git repository that a folder belongs to, without running git.

The sandbox's stub is sent a copy, so this uses only the standard library of Python 3.9.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple


class Checkout(NamedTuple):
    """A work tree and its git folders."""

    top: str
    own: str  # has this work tree's HEAD and index
    common: str  # has the objects and the refs; the same as `own`, except in a linked work tree


class GitRules(NamedTuple):
    """What git's config says about a checkout's files. `sandbox.git.access` asks git."""

    excludes_file: str = ""  # a real path, or empty for none
    attributes_file: str = ""  # likewise
    line_ends: tuple[tuple[str, str], ...] = ()  # the settings that concern them, with their values


def checkout_of(folder: str, home: str) -> Checkout | None:
    """Return the checkout that holds a folder.

    A repository at or above the home folder holds dotfiles, and no folder below counts as its part.
    """
    top = nearest_top(folder) or folder
    return checkout_at(folder if top in upwards(home) else top)


def nearest_top(folder: str) -> str | None:
    """Return the folder itself, or the nearest above it, that has a `.git` of any kind."""
    return next((path for path in upwards(folder) if os.path.lexists(f"{path}/.git")), None)


def checkout_at(top: str) -> Checkout | None:
    """Return the checkout whose top is this folder.

    A `.git` file can come with a download and point anywhere, so what it points at must point back,
    or at least belong to no other checkout.
    """
    link = f"{top}/.git"
    if os.path.isdir(link) and not os.path.islink(link):
        return Checkout(top, link, link)
    own = os.path.realpath(link) if os.path.isdir(link) else read_pointer(top, ".git")
    if not own or not os.path.isfile(f"{own}/HEAD"):
        return None
    if common := read_pointer(own, "commondir"):
        fits = os.path.dirname(own) == f"{common}/worktrees" and read_pointer(own, "gitdir") == link
    elif tree := work_tree(own):
        fits = tree == top
    else:
        fits = "bare = false" in read_text(f"{own}/config") and os.path.basename(own) != ".git"
    return Checkout(top, own, common or own) if fits else None


def read_pointer(folder: str, name: str) -> str:
    """Return the real path that a file such as `.git` or `commondir` names."""
    target = read_text(f"{folder}/{name}").removeprefix("gitdir: ").strip()
    return os.path.realpath(os.path.join(folder, target)) if target else ""


def work_tree(git_folder: str) -> str:
    """Return the work tree that a git folder's config names, as a submodule's does."""
    named = re.search(r"(?m)^\s*worktree = (.+)$", read_text(f"{git_folder}/config"))
    return os.path.realpath(os.path.join(git_folder, named[1].strip('"'))) if named else ""


def upwards(path: str) -> Iterator[str]:
    """Yield a path, then each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path


def read_text(path: str) -> str:
    """Return the start of a file, or "" if it cannot be read. This never waits on a pipe."""
    try:
        with open(path, "rb", opener=lambda x, flags: os.open(x, flags | os.O_NONBLOCK)) as file:
            return os.fsdecode(file.read(1 << 16) or b"").replace("\0", "")
    except OSError:
        return ""
