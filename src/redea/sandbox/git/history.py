"""Asks which files a repository has, and in which versions. A *tip* is the commit at a ref."""

import hashlib
import os
from collections.abc import Iterable, Mapping

from redea.checkouts import nearest_top
from redea.sandbox.git.program import query, split_entries

INDEX = ":0"  # the revision by which git names its index
_MAX_TIPS = 500
_PATHS_PER_COMMAND = 500
# Prints an id for each line of its input, or else the line, a space and "missing".
_LOOK_UP = ["cat-file", "--batch-check=%(objectname)"]


def tips(folder: str, environ: Mapping[str, str]) -> list[str]:
    """Return what HEAD and the refs point at, in the repository that holds a folder."""
    if not nearest_top(folder):
        return []
    return list(set(query(folder, ["show-ref", "--head", "--hash"], environ).split()))


def tracked(paths: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    """Return what git tracks at or below these paths, each in the checkout nearest to it."""
    found = []
    for top, asked in _by_checkout(paths).items():
        for start in range(0, len(asked), _PATHS_PER_COMMAND):
            batch = asked[start : start + _PATHS_PER_COMMAND]
            listing = query(top, ["--literal-pathspecs", "ls-files", "-z", "--", *batch], environ)
            found += [os.path.join(top, name) for name in split_entries(listing)]
    return [path for path in found if path == os.path.normpath(path)]  # an index can be forged


def in_any_tip(paths: list[str], commits: list[str], environ: Mapping[str, str]) -> set[str]:
    """Return those of a checkout's paths that its index has, or any of these commits."""
    if not (commits and (top := nearest_top(os.path.dirname(paths[0])))):
        return set()
    return {path for path, _ in _find_files(top, paths, [INDEX, *commits[:_MAX_TIPS]], environ)}


def has_version(
    folder: str, commits: list[str], path: str, content: bytes, environ: Mapping[str, str]
) -> bool:
    """Return whether these commits, or their ancestors, have a file with this content.

    They are of the repository that holds `folder`. The file may be in another work tree of it.
    """
    if not (commits and (top := nearest_top(os.path.dirname(path)))):
        return False
    blobs, name = _blob_ids(content, len(commits[0])), os.path.relpath(path, top)
    # A command can write grafts and replacements, which would add its commits to the history.
    no_grafts = {**environ, "GIT_GRAFT_FILE": os.devnull}

    def lists_the_blob(words: list[str], lines: Iterable[str]) -> bool:
        listing = query(folder, ["--no-replace-objects", *words], no_grafts, lines)
        return not blobs.isdisjoint(listing.split("\n"))

    at_tips = [f"{commit}:{name}" for commit in commits if name.isprintable()]
    walk = ["rev-list", "--stdin", "--objects", "--no-object-names", "--missing=allow-any"]
    walk += ["--full-history", "--", f":(top,literal){name}"]
    # The quick questions come first, since a long history takes seconds.
    return lists_the_blob(_LOOK_UP, blobs) and (
        lists_the_blob(_LOOK_UP, at_tips) or lists_the_blob(walk, commits)
    )


def holders(files: Mapping[str, bytes], environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Return, by path, the revisions that have each file with this content.

    The candidates are the branches, by their full names, a detached HEAD, and INDEX.
    """
    found: dict[str, list[str]] = {path: [] for path in files}
    for top, paths in _by_checkout(filter(str.isprintable, files)).items():
        revisions = query(top, ["show-ref", "--heads"], environ).split()[1::2]
        if not query(top, ["symbolic-ref", "-q", "HEAD"], environ):
            revisions.append("HEAD")
        for (path, revision), blob in _find_files(top, paths, [*revisions, INDEX], environ).items():
            if blob in _blob_ids(files[path], len(blob)):
                found[path].append(revision)
    return found


def _by_checkout(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by the top of the checkout above each. Those in no checkout are left out."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        if top := nearest_top(os.path.dirname(path)):
            groups.setdefault(top, []).append(path)
    return groups


def _find_files(
    top: str, paths: list[str], revisions: list[str], environ: Mapping[str, str]
) -> dict[tuple[str, str], str]:
    """Return the object's id for each pair of a path and a revision that has the path."""
    pairs = [(path, revision) for path in paths for revision in revisions]
    names = (f"{revision}:{os.path.relpath(path, top)}" for path, revision in pairs)
    answers = query(top, _LOOK_UP, environ, names).removesuffix("\n").split("\n")
    return {pair: one for pair, one in zip(pairs, answers, strict=False) if one and " " not in one}


def _blob_ids(content: bytes, length: int) -> set[str]:
    """Return the ids of this length that git may give a file, with or without its CRLFs."""
    algorithm = "sha1" if length == 40 else "sha256"
    return {
        hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest()
        for data in (content, content.replace(b"\r\n", b"\n"))
    }
