"""Finds the part of an auto-run file that can make a program run. The rest needs no approval.

That part is the whole file, unless its format is known well enough to leave something out.
"""

import json
import re
from typing import Any

from redea.nested import parse_loose_json, without_comments

PACKAGE = "package.json"
# The keys of a package.json that hook managers read.
_HOOK_KEYS = (
    *("lint-staged", "nano-staged", "simple-git-hooks", "simple-pre-commit", "husky", "gitHooks"),
    *("pre-commit", "precommit", "pre-push"),
)
# Nothing runs these, or reads commands from them.
_INERT = r"(.*/)?\.gitignore|(\.husky/)?[^/]+(\.(bak|backup|old|orig|rej|swp)|~)|\.husky/README\.md"
# Settings of VS Code that name no program, argument or variable, and grant nothing.
_PLAIN_SETTING = (
    r"(editor|diffEditor|files|search|explorer|breadcrumbs|emmet|window)\..+"
    r"|workbench\.(color|icon|editor\.|tree\.).*|cSpell\.(words|ignoreWords|ignorePaths|language)"
    r"|(javascript|typescript)\.(preferences|format|suggest|inlayHints|updateImportsOnFileMove)\..+"
    r"|python\.analysis\.typeCheckingMode|eslint\.validate"
)

_Object = dict[str, Any]


def runnable_part(name: str, content: bytes) -> bytes | None:
    """Return what can run in a regular file with this `Match.name`, or None if nothing can."""
    if re.fullmatch(_INERT, name):
        return None
    try:
        if name == PACKAGE:
            found = {key: value for key, value in _package(content).items() if key in _HOOK_KEYS}
        elif name == ".vscode/settings.json":
            found = _other_settings(_with_comments(content))
        elif name.endswith(".code-workspace") and "/" not in name:
            found = _with_comments(content)
            found["settings"] = _other_settings(found.get("settings", {}))
            found = {k: v for k, v in found.items() if v and k not in ("folders", "extensions")}
        else:
            return content
        return json.dumps(found).encode() if found else None
    except ValueError:  # the file's own reader may be more lenient
        return content


def with_hooks_of(source: bytes | None, package: bytes) -> bytes | None:
    """Return a package.json with the hooks of another, or None if either is beyond our parser.

    It is written as npm would, with the indentation that it had.
    """
    try:
        theirs, ours = _package(source or b"{}"), _package(package)
        merged = {
            key: value for key, value in ours.items() if key not in _HOOK_KEYS or key in theirs
        }
        merged |= {key: value for key, value in theirs.items() if key in _HOOK_KEYS}
        if not ours:
            return None
        if source is not None and merged == theirs:
            return source
        indent = found[1].decode() if (found := re.search(rb'\n([ \t]+)"', package)) else None
        text = json.dumps(merged, indent=indent, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return None
    newline = b"\r\n" if b"\r\n" in package else b"\n"
    return text.replace(b"\n", newline) + newline * package.endswith(b"\n")


def _package(content: bytes) -> _Object:
    try:
        found = parse_loose_json(content.decode("utf-8-sig", "replace"))
    except json.JSONDecodeError:  # as in a merge conflict. Node cannot read it either
        return {}
    return found if isinstance(found, dict) else {}


def _with_comments(content: bytes) -> _Object:
    """Parse an object that may have comments and trailing commas."""
    text = without_comments(content.decode("utf-8-sig"))
    return _as_object(parse_loose_json(text.strip() or "{}"))


def _other_settings(settings: object) -> _Object:
    """Return the settings that are not known to be plain, also those for one language."""
    found: _Object = {}
    for key, value in _as_object(settings).items():
        if not re.fullmatch(r"(\[[\w-]+\])+", key):
            if not re.fullmatch(_PLAIN_SETTING, key):
                found[key] = value
        elif inner := _other_settings(value):
            found[key] = inner
    return found


def _as_object(value: object) -> _Object:
    if not isinstance(value, dict):
        raise ValueError("not an object")
    return value
