"""Finds AGENTS.md and CLAUDE.md files: the user's own, and those above and in the workspace."""

import os
from pathlib import Path

from redea.context.prompt import Instructions
from redea.files import decode, read_regular

MAX_FILE_BYTES = 65_536
_NAMES = ("AGENTS.md", "CLAUDE.md")


class LeftOut(Exception):
    """A file is not used. The message gives the reason."""


def find_instructions(workspace: str, config: Path) -> tuple[list[Instructions], list[str]]:
    """Return the files, outermost first, and warnings about those cut or left out."""
    found, warnings = [], []
    for folder in dict.fromkeys([config, *reversed(Path(workspace).parents), Path(workspace)]):
        if not (paths := files_named(folder, *_NAMES)):
            continue
        path, *others = paths
        warnings += [
            f"{other} was left out, since {path.name} is beside it. Join the two."
            for other in others
            if other.name not in _NAMES and not other.samefile(path)
        ]
        try:
            if folder != config and (objection := _reason_to_leave_out(path, workspace)):
                warnings.append(f"{path} was left out: {objection}.")
                continue
            data = read_regular(path, MAX_FILE_BYTES + 1) or b""
        except OSError as error:
            warnings.append(f"{path} was left out: {error.strerror}.")
            continue
        if len(data) > MAX_FILE_BYTES:
            warnings.append(
                f"Only the first {MAX_FILE_BYTES // 1024} KB of {path} are used. Shorten it."
            )
        if text := decode(data[:MAX_FILE_BYTES]).strip():
            found.append(Instructions(str(path), text))
    return found, warnings


def files_named(folder: Path, *names: str) -> list[Path]:
    """Return a folder's files of these names, and then those that spell one in another case.

    Such a file works on the system of a colleague that ignores case. The usual spellings are tried,
    since a folder can be too large to list at each call.
    """
    spellings = (str, str.lower, str.capitalize, str.upper)
    candidates = (spell(name) for spell in spellings for name in names)
    return [folder / name for name in candidates if os.path.isfile(f"{folder}/{name}")]


def is_markdown(path: Path) -> bool:
    return path.suffix.lower() == ".md"


def _reason_to_leave_out(path: Path, workspace: str) -> str | None:
    # These are read outside the sandbox and sent to the provider, so a link must not reach a key.
    target = path.resolve()
    if path.is_symlink() and not (target.is_relative_to(path.parent) and is_markdown(target)):
        return "it is a link to something other than a Markdown file in or below its folder"
    if target.stat().st_uid not in (0, os.getuid(), os.stat(workspace).st_uid):
        return "it belongs to another user"
    return None


def nested_instructions(workspace: str, path: str) -> list[Instructions]:
    """Return the files in the folders from below the workspace down to `path`, in order."""
    folder, touched = Path(workspace), Path(os.path.normpath(os.path.join(workspace, path)))
    if not touched.is_relative_to(folder):
        return []
    found = []
    for part in touched.relative_to(folder).parts:
        folder /= part
        if (file := next(iter(files_named(folder, *_NAMES)), None)) is None:
            continue
        try:
            data = read_markdown(file, workspace)
        except LeftOut:
            continue
        if text := decode(data[:MAX_FILE_BYTES]).strip():
            cut = (
                "\n[The file goes on. Read it for the rest.]" if len(data) > MAX_FILE_BYTES else ""
            )
            found.append(Instructions(str(file), text + cut))
    return found


def read_markdown(path: Path, within: str | None) -> bytes:
    """Read up to one byte over the limit. With `within`, links must stay in that folder."""
    # These are read outside the sandbox and sent to the provider, so a link must not reach a key.
    target = Path(os.path.realpath(path))
    if within and not (target.is_relative_to(os.path.realpath(within)) and is_markdown(target)):
        raise LeftOut("it is a link to something other than a Markdown file in the project")
    try:
        return read_regular(target, MAX_FILE_BYTES + 1) or b""
    except OSError as error:
        raise LeftOut(error.strerror) from None
