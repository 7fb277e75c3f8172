"""Copies the bulky files that a call is about to destroy, and names what cannot be copied."""

import os
import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from redea.workspace.contract import Threat
from redea.workspace.disk import MB
from redea.workspace.held import LARGEST_COPY, Holder
from redea.workspace.paths import split, way_to
from redea.workspace.recording.scanner import Scanner

_COPIED_ON_SUSPICION = 256 * MB  # most programs only read the files that they are given
# Any script may open one of these, and it is changed in place.
_DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")


def protect(
    scanner: Scanner, holder: Holder, workspace: str, threats: Collection[Threat]
) -> list[str]:
    """Return the paths that these threats would destroy for good, after copying all that can be."""
    named, overwritten, removed, cleaned = (
        _matcher([threat.path for threat in threats if threat.kind == kind])
        for kind in ("names", "overwrites", "removes", "cleans")
    )

    def is_removed(path: str) -> bool:
        way = [f"{workspace}/{step}" for step in way_to(path)] + [workspace]
        if any(map(removed, way)):
            return True
        is_untracked = (version := scanner.version(path)) and not version.ignored
        return bool(any(map(cleaned, way)) and is_untracked and not scanner.git.tracks(path))

    unprotected = holder.linked | holder.unheld
    rewritten = {path for path in unprotected if overwritten(f"{workspace}/{path}")}
    doomed = rewritten | set(filter(is_removed, holder.unheld))
    at_risk = _copy(holder, scanner.root, doomed, LARGEST_COPY)
    for path in at_risk:  # our hard link would not save it, and `gzip` would refuse the file
        holder.unlink(path)
    # These may well come to no harm, so failing to copy one is no reason to ask the user.
    suspects = {path for path in unprotected - doomed if named(f"{workspace}/{path}")}
    for script in (threat.path for threat in threats if threat.kind == "runs"):
        suspects.update(path for path in unprotected - doomed if split(path)[1] in script)
        for database in (
            path for path in unprotected - doomed - suspects if path.endswith(_DATABASES)
        ):
            _copy(holder, scanner.root, [database], _COPIED_ON_SUSPICION)
    _copy(holder, scanner.root, suspects, _COPIED_ON_SUSPICION)
    for path in scanner.omissions.oversized:
        inside = (x.path for x in threats if x.kind == "removes")
        if is_removed(path) or any(x.startswith(f"{workspace}/{path}/") for x in inside):
            at_risk.append(path)
    return sorted(at_risk)


def _copy(holder: Holder, root: str, paths: Collection[str], most: int) -> list[str]:
    """Copy these files, unless they add up to more than `most`. Returns those not copied."""
    present = [path for path in paths if os.path.lexists(f"{root}/{path}")]
    if sum(os.lstat(f"{root}/{path}").st_size for path in present) > most:
        return present
    return [path for path in present if not holder.copy(path)]


def _matcher(patterns: list[str]) -> Callable[[str], bool]:
    """Return a test for these paths, in each of which `*` stands for any part of a name."""

    def matches(path: str) -> bool:
        return any(path.count("/") == x.count("/") and fnmatchcase(path, x) for x in globs)

    globs = [re.sub(r"[?[]", r"[\g<0>]", pattern) for pattern in patterns]
    return matches
