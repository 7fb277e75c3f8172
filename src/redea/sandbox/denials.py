"""Explains what the sandbox denied, with a remedy that works as typed."""

import json
import os
import re
import shlex

from redea.sandbox.contract import Grant
from redea.sandbox.layout import Layout
from redea.sandbox.paths import within_any
from redea.sandbox.settings import ENV, HIDE, NETWORK_ALLOW, READ
from redea.sandbox.stub import zones
from redea.settings.declare import Setting, Settings

_ERROR_TEXT = (
    r"(?i)(?P<write>read-only file system|EROFS|resource busy|EBUSY)"
    r"|(?P<either>permission denied|not permitted|EACCES|EPERM)"
    r"|no such file|not found|ENOENT|does not (?:exist|appear to be)"
    r"|can(?:no|')t (?:open|cd|find|create)"
)
_PATH = r"""(?<!\w)['"`\u2018]([^'"`\u2019]+)['"\u2019]|([^\s'"`\u2018\u2019:,;()=]+)"""
_HOME = r"^(~|.*/redea-[0-9a-f]{12}/home)(?=/)"  # the second is the private home without mounts
_TOO_WIDE = ("/", "/tmp", "/var/tmp", "/private/tmp", "/private/var/tmp")  # for anyone to grant
_UNRESOLVED = r"(?i)could not resolve host|failure in name resolution|EAI_AGAIN"
_SEARCHED_CHARS = 20_000  # at the end of the output
_TRACKED_ADVICE = (
    "Git tracks it and cannot check it from here, so name the files to add, commit or stash. "
    "If the file is unchanged, the user can end this by running `git status` outside the sandbox."
)


def denial(layout: Layout, settings: Settings, path: str, *, writing: bool) -> str:
    """Return the message for a path that may not be read, or written."""
    zone = zones.zone(layout.zones, path)
    if zone == zones.HIDDEN:
        real = layout.original_of(path)  # a copy lies in redea's own folder
        if within_any(real, layout.secrets):
            return f"{path} is hidden by the setting {HIDE.key}. Only the user can change that."
        if within_any(real, layout.private):
            return f"{path} belongs to redea itself, and is always hidden from the sandbox."
        return (
            f"{path} may hold credentials, so the sandbox hides it. The user can show it with "
            f"{grant(settings, READ, real)}, or pass a token with {grant(settings, ENV, 'NAME')}."
        )
    if writing and layout.read_only:
        return (
            f"{path} cannot be changed in read-only mode or while planning. "
            "The user can allow it with --mode auto, or by approving the plan."
        )
    if zone == zones.PROTECTED or path in layout.pinned:
        return (
            f"{path} is read-only in the sandbox, because it decides what runs outside it. "
            "To change it, ask the user, or run the one command with `outside`."
        )
    if zone == zones.WRITE:
        return (
            f"{path} may be new in a folder that holds hidden files. Without namespaces, a program "
            "that is made there can be run only from the next command on, so run it again."
        )
    folder = _nearest_folder(path)
    if writing and folder in _TOO_WIDE:
        return f"{path} is not writable in the sandbox. Use the workspace or $TMPDIR."
    add = f"--add-dir {shlex.quote(folder)}"
    if writing:
        return f"{path} is not writable in the sandbox. The user can allow it with {add}."
    return (
        f"{path} is outside the sandbox. The user can make it readable with "
        f"{grant(settings, READ, path)}, or writable with {add}."
    )


def explain(layout: Layout, settings: Settings, output: str) -> str | None:
    """Find a denial in a command's error messages, and return its explanation.

    The messages only suggest paths. Each is checked against the layout, so a file that is simply
    missing is not blamed on the sandbox.
    """
    output = output[-_SEARCHED_CHARS:]
    for line in reversed(output.splitlines()):
        kinds = {match.lastgroup for match in re.finditer(_ERROR_TEXT, line)}
        words = [quoted or bare for quoted, bare in re.findall(_PATH, line[:2000])] if kinds else []
        for word in reversed(words):
            path = _as_path(layout, word.rstrip("."))
            if path and (found := _find_denied(layout, path, kinds)):
                reason = denial(layout, settings, found[0], writing=found[1])
                by_git = found[0] in layout.tracked and line.startswith(("error:", "fatal:"))
                return f"{reason} {_TRACKED_ADVICE}" if by_git else reason
    return _explain_copy(layout, output) or _explain_network(settings, output)


def grant(settings: Settings, setting: Setting[tuple[str, ...]], *more: str) -> str:
    """Return the flag that adds values to a list setting and keeps those that it has."""
    values = json.dumps([*settings[setting], *more], ensure_ascii=False)
    return "--set " + shlex.quote(f"{setting.key}={values}")


def describe_grant(settings: Settings, needed: Grant) -> str:
    """Say what a command lacked, how the user can give it, and what that gives away."""
    if not needed.key:
        return f"{needed.cause} Without namespaces only a command with `outside` can use it."
    setting = next(one for one in (ENV, READ, NETWORK_ALLOW) if one.key == needed.key)
    flag = grant(settings, setting, *needed.values)
    return f"{needed.cause} The user can allow it with {flag}. {needed.exposes}"


def misplaced_files(layout: Layout, new_in_home: list[str]) -> list[str]:
    """Return a note on the new files in the private home that were meant for the real one.

    Programs may keep their state there, so a dot file counts only if the user has one of that name.
    """
    meant = [
        f"~/{name}"
        for name in new_in_home
        if name.isprintable()
        and (not name.startswith(".") or os.path.isfile(f"{layout.home}/{name}"))
    ]
    note = (
        f"{', '.join(meant)} went to the sandbox's temporary home, and not to the user's. "
        "To write outside the workspace, ask the user for --add-dir FOLDER."
    )
    return [note] if meant else []


def is_shadowed(layout: Layout, path: str) -> bool:
    """Return whether the user has something at a path that the private /tmp covers."""
    own = layout.capabilities.can_mount and layout.zone(path) == zones.TEMPORARY
    return own and path not in layout.zones and os.path.lexists(path)


def _nearest_folder(path: str) -> str:
    while path != "/" and not os.path.isdir(path):
        path = zones.parent(path)
    return path


def _explain_copy(layout: Layout, output: str) -> str | None:
    """Explain what an overlay refuses. Without privileges, it cannot rename its old folders."""
    if layout.namespace and re.search(r"cross-device link|EXDEV", output):
        return (
            "In this copy of the files, a folder that was there at the start can only be moved by "
            "copying. Plain `mv` does that; then `git add` both paths."
        )
    return None


def _explain_network(settings: Settings, output: str) -> str | None:
    """Explain a connection that bypassed the proxy. The proxy explains its own refusals."""
    if not re.search(_UNRESOLVED, output):
        return None
    return (
        f"The sandbox knows only the host names in {NETWORK_ALLOW.key}. The user can add "
        f"one with {grant(settings, NETWORK_ALLOW, 'HOST:PORT')}."
    )


def _as_path(layout: Layout, word: str) -> str | None:
    """Return the resolved path that a word of an error message names, if it looks like one."""
    if not word or word.startswith("//") or not word.isprintable():
        return None
    word = re.sub(_HOME, lambda _: layout.home, word)
    path = os.path.realpath(os.path.join(layout.workspace, word))
    named = "/" in word or os.path.lexists(path) or ("." in word and " " not in word)
    return path if named else None


def _find_denied(layout: Layout, path: str, kinds: set[str | None]) -> tuple[str, bool] | None:
    """Return the path that the sandbox denied, and whether for writing.

    `kinds` are the groups of `_ERROR_TEXT` that matched, with None for "not found".
    """
    zone, exists, folder = layout.zone(path), os.path.lexists(path), zones.parent(path)
    refused, can_mount = bool(kinds - {None}), layout.capabilities.can_mount
    if zone == zones.HIDDEN:
        return (path, False) if refused or os.path.lexists(layout.original_of(path)) else None
    if zone == zones.WRITE:
        hiding = not can_mount and any(map(os.path.lexists, layout.nested_hidden))
        return (path, True) if refused and (path in layout.pinned or hiding) else None
    if zone in (zones.READ, zones.PROTECTED):
        # With mounts a write says "read-only", so "permission denied" is the file's own mode.
        by_sandbox = refused and not can_mount and not path.startswith("/proc/")
        return (path, True) if "write" in kinds or by_sandbox else None
    if zone == zones.TEMPORARY and not can_mount:
        return None
    # What is left is not visible inside. So the host's own files show what the command missed.
    if exists and "write" not in kinds and path not in layout.zones:
        return path, False
    if refused and (zone == zones.OUTSIDE or folder in layout.temporary_parents):
        return path, True
    inside = folder in ("/", layout.home) or any(
        zones.within(place, folder) for place in layout.zones
    )
    return (folder, False) if not inside and os.path.isdir(folder) else None
