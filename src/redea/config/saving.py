"""Changes one setting in the user's or the project's file, and keeps its comments and layout."""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from redea.config import trust
from redea.config.loading import REGISTRY, configure, from_layers
from redea.config.paths import Paths
from redea.errors import UsageError
from redea.files import decode, read_settings_file, write_settings_file
from redea.project.root import project_folders
from redea.settings.layers import ALIASES, Layer, Typed, entries, is_list, parse_settings
from redea.text import abridged, one_line
from redea.tools.files.text import Document, document_of


def save_setting(
    paths: Paths,
    environ: Mapping[str, str],
    workspace: str,
    key: str,
    text: str | None,
    *,
    project: bool,
) -> list[str]:
    """Write a value as it was typed, or remove the key if `text` is None. Returns what to say."""
    key, folder = ALIASES.get(key, key), _project_folder(paths, workspace) if project else ""
    path = Path(folder, trust.CONFIG) if project else paths.config_file
    target = Path(os.path.realpath(path))  # a link, as to a folder of dotfiles, stays a link
    if project and not target.is_relative_to(os.path.realpath(folder)):
        raise UsageError(f"{path} leads out of the project, to {target}, so nothing was saved.")
    with _one_save_at_a_time(paths):
        old = read_settings_file(target) or b""
        document = document_of(old) or Document("\0")  # which is no valid TOML either
        if document.encoding.guessed and not f"{key}{text}".isascii():
            raise UsageError(f"{path} is not in UTF-8, so that could be misread. Save it as UTF-8.")
        new = document.rewritten(_changed_file(path, document.text, key, text))
        mode = stat.S_IMODE(target.stat().st_mode) if target.exists() else 0o666
        write_settings_file(target, new, mode)
        if project:
            trust.keep_trust(paths, folder, old, new)
    if text is None:
        return [f"Removed {key} from {path}."]
    notes = [*_dropped(key, old, new), *_why_not_in_force(paths, environ, workspace, key, path)]
    return [f"Saved {key} in {path}.", *notes]


@contextlib.contextmanager
def _one_save_at_a_time(paths: Paths) -> Iterator[None]:
    """Keep another process from writing a file between our reading and our writing of it."""
    paths.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(paths.cache / "saving.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _dropped(key: str, old: bytes, new: bytes) -> list[str]:
    """Name the entries that a list has lost, since its user may have meant to add one."""
    was, now = (_flattened(parse_settings(decode(data))).get(key) for data in (old, new))
    if not (isinstance(was, list) and isinstance(now, list)):
        return []
    lost = ", ".join(abridged([one_line(str(x), 100) for x in was if x not in now], 20))
    return [f"That replaces its list, which no longer has: {lost}."] if lost else []


def _project_folder(paths: Paths, workspace: str) -> str:
    """The nearest folder with a settings file, or else the project's root."""
    folders = project_folders(workspace, paths.home)
    return next((one for one in folders if Path(one, trust.CONFIG).exists()), folders[-1])


def _why_not_in_force(
    paths: Paths, environ: Mapping[str, str], workspace: str, key: str, path: Path
) -> list[str]:
    try:
        found = configure(paths, environ, workspace, {}, ())
    except UsageError as error:  # another file has a mistake
        return [str(error)]
    if ignored := [x for x in found.warnings if str(path) in x]:
        return ignored
    setting = REGISTRY.get(key)
    if setting is None or setting.accumulates or setting.adds:
        return []
    origin = found.settings.origin(setting).label
    return [] if origin == str(path) else [f"Here, {origin} outranks it."]


def _changed_file(path: Path, source: str, key: str, text: str | None) -> str:
    """The file's new text. Raises unless that is valid, and differs in this setting alone."""
    try:
        before = _flattened(values := parse_settings(source))
    except ValueError as error:
        raise UsageError(f"{path} is not valid TOML: {error}. Correct it first.") from None
    others = {name: x for name, x in before.items() if not f"{name}.".startswith(f"{key}.")}
    if text is None and others == before:
        raise UsageError(f"{path} does not set `{key[:200]}`.")
    # `model = …` cannot stand beside `model.effort`, so it gets its full name.
    if (group := key.partition(".")[0]) in ALIASES and isinstance(values.get(group), str):
        source = re.sub(
            rf"(?m)^([ \t]*){group}(?=[ \t]*=)", rf"\1{ALIASES[group]}", source, count=1
        )
    problems = []
    for value in [None] if text is None else _readings(key, text):
        wanted = others | ({} if value is None else _flattened({key: value}))
        if (edited := _edited(source, key, value, wanted)) is None:
            raise UsageError(f"`{key}` cannot be changed safely in {path}. Edit that by hand.")
        try:
            if value is not None:
                from_layers(Layer(f"Nothing was saved in {path}", parse_settings(edited)))
            return edited
        except UsageError as error:
            problems.append(error)
    raise problems[0]


def _readings(key: str, text: str) -> list[object]:
    """What the text can mean for this key, the likeliest first. Raises if it is no setting."""
    named = [one for one, _ in entries(REGISTRY, {key: Typed(text)}, "Nothing was saved")]
    if len(named) != 1 or not f"{key}.".startswith(f"{named[0].key}."):
        raise UsageError(f"`{key}` is a group of settings. Save them one at a time.")
    readings = list(Typed(text).readings())
    is_one_entry = key == named[0].key and is_list(named[0]) and isinstance(readings[0], str)
    return [[readings[0]]] if is_one_entry else readings


def _flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each value by its full dotted key."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            found |= _flattened(value, f"{prefix}{name}.")
        else:
            found[ALIASES.get(prefix + name, prefix + name)] = value
    return found


def _edited(source: str, key: str, value: object, wanted: Mapping[str, Any]) -> str | None:
    """The text with the key changed, or None if it would not read as `wanted`."""
    import tomlkit  # slow to import, and most runs save nothing

    with contextlib.suppress(ValueError, TypeError, KeyError, tomlkit.exceptions.TOMLKitError):
        table, rest = _innermost(document := tomlkit.parse(source), key.split("."))
        is_named = len(rest) == 1 or ".".join(rest) in table
        if not (is_named or table is document):  # a new [header] could capture the lines below
            for part in reversed(rest[1:]):
                value = {part: value}
            rest, is_named = rest[:1], True
        if isinstance(value, dict):
            (inline := tomlkit.inline_table()).update(value)
            value = inline
        if value is None:
            del table[".".join(rest)]
        elif is_named:
            table[".".join(rest)] = value
        else:
            document.add(tomlkit.key(rest), tomlkit.item(value))
        if _flattened(parse_settings(text := tomlkit.dumps(document))) == wanted:
            return text
    return None


def _innermost(table: Any, parts: Sequence[str]) -> tuple[Any, Sequence[str]]:
    """The innermost table that exists on the way to a key, and the rest of the key."""
    while len(parts) > 1 and ".".join(parts) not in table and isinstance(table.get(parts[0]), dict):
        table, parts = table[parts[0]], parts[1:]
    return table, parts
