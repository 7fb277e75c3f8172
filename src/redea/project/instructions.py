"""Finds the instructions for the model: the user's own, and those above and in the workspace."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec import Struct

from redea.context.prompt import Instructions
from redea.files import decode
from redea.globs import compile_glob
from redea.project.items import Item
from redea.project.markdown import (
    MAX_FILE_BYTES,
    LeftOut,
    files_named,
    is_markdown,
    markdown_below,
    parse_document,
    read_markdown,
)
from redea.project.root import project_folders

_MAX_IMPORT_DEPTH = 5
_MAX_FILES = 200
_CODE = r"(?ms)^ *(```|~~~).*?^ *\1|`[^`\n]*`"
_IMPORT = r"(?<!\S)@((?:[^\s\\]|\\ )+)"
_FOREIGN_NAMES = ("AGENTS.override.md", "CLAUDE.md", ".claude/CLAUDE.md", "CLAUDE.local.md")


class ScopedRule(Struct, frozen=True):
    """Instructions that apply once the model touches a matching path."""

    folder: str
    globs: tuple[re.Pattern[str], ...]
    instructions: Instructions

    def matches(self, path: str) -> bool:
        inside = path.removeprefix(f"{self.folder}/")
        return any(glob.fullmatch(inside) for glob in self.globs)


class FoundInstructions:
    """The instructions that hold in a workspace, outermost first.

    They are read outside the sandbox and sent to the provider. So a project's links and imports
    must lead to Markdown files of the project, and to none that `may_read` refuses.
    """

    def __init__(
        self,
        workspace: str,
        config: Path,
        home: Path,
        *,
        foreign: bool = True,
        may_read: Callable[[str], bool] = lambda path: True,
    ) -> None:
        self.always: list[Instructions] = []
        self.scoped: list[ScopedRule] = []
        self.items: list[Item] = []
        self.warnings: list[str] = []
        self._workspace, self._home = workspace, home
        self._foreign, self._may_read = foreign, may_read
        self._root = project_folders(workspace, home)[-1]
        self._seen: dict[str, str] = {}  # the text of each file that was read, by its real path
        for path in self._in_folder(config):
            self._add(path, None)
        if foreign:
            self._add(home / ".codex/AGENTS.md", None)
            self._add(home / ".claude/CLAUDE.md", None)
        self._add_rules(home, workspace, None)
        for folder in (*reversed(Path(workspace).parents), Path(workspace)):
            within = min(str(folder), self._root, key=len)  # the root, or this folder if higher
            for path in self._in_folder(folder):
                self._add(path, within)
            self._add_rules(folder, str(folder), within)

    def for_path(self, path: str) -> list[Instructions]:
        """Return what a path adds to `always`: its rules, and the files of the folders above it."""
        folder, touched = Path(self._workspace), Path(os.path.normpath(path))
        found = [rule.instructions for rule in self.scoped if rule.matches(str(touched))]
        for part in touched.relative_to(folder).parts if touched.is_relative_to(folder) else ():
            folder /= part
            seen = dict(self._seen)
            for file in self._in_folder(folder):
                found += self._read(file, self._root, seen)
        return found

    def _in_folder(self, folder: Path) -> Iterator[Path]:
        for name in ("AGENTS.md", *_FOREIGN_NAMES) if self._foreign else ("AGENTS.md",):
            path = folder / name
            yield from files_named(path.parent, path.name)

    def _add(self, path: Path, within: str | None) -> None:
        self.always += self._read(path, within, self._seen)

    def _add_rules(self, owner: Path, base: str, within: str | None) -> None:
        """Add Claude Code's rule files. The `paths` in their front matter start at `base`."""
        for path in markdown_below(owner / ".claude/rules") if self._foreign else ():
            if not (found := self._read(path, within, self._seen)):
                continue
            document = parse_document(found[0].text)
            found[0] = Instructions(found[0].path, document.body)
            if patterns := _globs(document.value("paths")):
                self.scoped += (ScopedRule(base, patterns, one) for one in found)
            else:
                self.always += found

    def _read(
        self, path: Path, within: str | None, seen: dict[str, str], depth: int = 0
    ) -> list[Instructions]:
        """Return a file and then those that it imports, without any that were read before.

        Links and imports must stay `within` that folder. It is None for the user's own files.
        """
        if (real := os.path.realpath(path)) in seen or not os.path.isfile(real):
            return []
        seen[real] = ""
        try:
            text = self._text(path, within, is_import=depth > 0, count=len(seen))
        except LeftOut as reason:
            self.items.append(Item(str(path), "instructions", "not supported", str(reason)))
            if is_markdown(path):  # any other `@path` may be only a mention of the file
                self.warnings.append(f"{path} was left out: {reason}.")
            return []
        self.items.append(Item(str(path), "instructions"))
        has_own_words = re.sub(_IMPORT, "", text).strip() and text not in seen.values()
        found = [Instructions(str(path), text)] if has_own_words else []
        seen[real] = text
        if depth == _MAX_IMPORT_DEPTH:
            return found
        for name in re.findall(_IMPORT, re.sub(_CODE, "", text)):
            name = name.replace("\\ ", " ").partition("#")[0].rstrip(".,;:)")
            target = self._home / name[2:] if name.startswith("~/") else path.parent / name
            is_personal = name.startswith("~/.claude/")
            place = str(self._home / ".claude") if within and is_personal else within
            found += self._read(Path(os.path.normpath(target)), place, seen, depth + 1)
        return found

    def _text(self, path: Path, within: str | None, *, is_import: bool, count: int) -> str:
        if count > _MAX_FILES:
            raise LeftOut(f"there are over {_MAX_FILES} files of instructions")
        if is_import and not is_markdown(path):
            raise LeftOut("only Markdown files are imported. The model can read others itself")
        if is_import and within and not path.is_relative_to(within):
            raise LeftOut("it is imported from outside the project")
        if within and not self._may_read(os.path.realpath(path)):
            raise LeftOut("it is hidden, or a rule restricts reading it")
        owners = 0, os.getuid(), os.stat(self._workspace).st_uid
        if within and path.stat().st_uid not in owners:
            raise LeftOut("it belongs to another user")
        if len(data := read_markdown(path, within)) > MAX_FILE_BYTES:
            limit = f"Only the first {MAX_FILE_BYTES // 1024} KB of {path} are used."
            self.warnings.append(f"{limit} Shorten it.")
            start = decode(data[:MAX_FILE_BYTES]).strip()
            return f"{start}\n[The file goes on. Read it for the rest.]"
        return decode(data).strip()


def _globs(value: object) -> tuple[re.Pattern[str], ...]:
    """Compile the `paths` of a rule. If one is malformed, the rule applies everywhere."""
    texts = value if isinstance(value, list) else re.findall(r"(?:\{[^}]*\}|[^,])+", str(value))
    names = (str(text).strip(" \"'[]\n-").removeprefix("./").rstrip("/") for text in texts)
    try:
        return tuple(compile_glob(x) for name in names if name for x in (name, f"{name}/**"))
    except re.error:
        return ()
