"""Reads and writes git's config, and tells which of its entries are harmless."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from redea.sandbox.git.program import output, split_entries

ConfigEntries = list[tuple[str, str]]

# Keys that name no program, no other file and no credential.
_HARMLESS_KEYS = (
    r"user\.(name|email)|(author|committer)\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|eol"
    r"|autocrlf|safecrlf|precomposeunicode|quotepath|sparsecheckout|sparsecheckoutcone)"
    r"|extensions\.(objectformat|refstorage)|(commit|tag)\.gpgsign|push\.default|gc\.auto"
    r"|merge\.conflictstyle|advice\.\w+|merge\.ff|fetch\.prune|rerere\.enabled|rebase\.auto\w+"
    r"|blame\.ignorerevsfile|push\.(autosetupremote|followtags)|lfs\.(repositoryformatversion|.+\.access)"
    r"|remote\.(pushdefault|.+\.(url|pushurl|fetch|prune|tagopt|promisor|partialclonefilter))"
    r"|branch\..+\.(remote|pushremote|merge|rebase|description)|submodule\.(.+\.)?(url|active|branch)"
)


class ConfigSetting(NamedTuple):
    """An entry of git's config, and where it was set."""

    scope: str  # such as "global" or "local"
    origin: str  # such as "file:.git/config"
    key: str
    value: str

    @property
    def from_repository(self) -> bool:
        """Whether the repository set it, so that it may have come with a download."""
        return self.scope in ("local", "worktree")


def read_settings(folder: str, environ: Mapping[str, str]) -> list[ConfigSetting]:
    """Return all of git's config for a folder, weakest first."""
    asking = ["-C", folder, "config", "-zl", "--show-scope", "--show-origin"]
    listing = split_entries(output(asking, environ))
    rows = zip(listing[::3], listing[1::3], listing[2::3], strict=False)
    return [ConfigSetting(scope, origin, *_split_entry(text)) for scope, origin, text in rows]


def parse_config(data: bytes, environ: Mapping[str, str]) -> ConfigEntries:
    """Return the entries of a config file, or none if git cannot read it."""
    return parse_listing(output(["config", "-zl", "--file", "-"], environ, data))


def parse_listing(listing: str) -> ConfigEntries:
    """Return the entries in the output of `git config -z`."""
    return list(map(_split_entry, split_entries(listing)))


def render_config(entries: Iterable[tuple[str, str]]) -> bytes:
    """Return a config file that holds these entries."""

    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    lines = []
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        lines.append(f"[{section}{dot and ' ' + quoted(subsection)}]\n\t{name} = {quoted(value)}\n")
    return os.fsencode("".join(lines))


def with_changes(
    config: bytes, old: ConfigEntries, new: ConfigEntries, environ: Mapping[str, str]
) -> bytes:
    """Return a config with the changes from `old` to `new` made in it. Git keeps its comments."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "config")).write_bytes(config)
        start, now = ["config", "--file", str(file)], parse_config(config, environ)
        for entry in (entry for entry in old if entry not in new):
            output([*start, "--fixed-value", "--unset-all", "--", *entry], environ)
        for entry in (entry for entry in new if entry not in old and entry not in now):
            output([*start, "--add", "--", *entry], environ)
        return file.read_bytes()


def is_harmless(key: str, value: str) -> bool:
    """Return whether a config entry can neither run a program nor reveal a credential."""
    return (
        bool(re.fullmatch(_HARMLESS_KEYS, key)) and "::" not in value and not value.startswith("-")
    )


def with_home(path: str, home: str) -> str:
    """Expand the `~` or `~user` at the start of a path in git's config."""
    return os.path.expanduser(re.sub("^~(?=/)", lambda _: home, path))


def place_of(url: str) -> str:
    """Return a remote's host and path, the same for each spelling, or "" if it is a local path."""
    found = re.fullmatch(r"(?:https?|ssh)://(?:[^/]*@)?([^/]+)(.*)", url)
    found = found or re.fullmatch(r"(?:[^/:@]+@)?([^/:@]+):(?!//|:)(.*)", url)
    return f"{found[1].lower()}/{found[2].strip('/').removesuffix('.git')}" if found else ""


def _split_entry(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("\n")
    return key, value if separator else "true"
