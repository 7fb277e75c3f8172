"""What git needs inside the box, and which of its files must not change there."""

import fnmatch
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, field

Entries = list[tuple[str, str]]

# Keys that name no program, no other file and no credential.
HARMLESS = (
    r"user\.(name|email)|(author|committer)\.(name|email)|init\.defaultbranch|pull\.(rebase|ff)"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|eol"
    r"|autocrlf|safecrlf|precomposeunicode|quotepath|sparsecheckout|sparsecheckoutcone)"
    r"|extensions\.(objectformat|refstorage)|(commit|tag)\.gpgsign|push\.default|gc\.auto"
    r"|merge\.conflictstyle|advice\.\w+|remote\..+\.(url|fetch)|branch\..+\.(remote|merge|rebase)"
)
PERSONAL = (
    r"safe\.directory|http\.sslca(info|path)|filter\.lfs\.\w+|core\.(excludes|attributes)file"
)


class Repository(Struct):
    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    personal: Entries = field(default_factory=list)  # the user's own settings that may go inside


def harmless(key: str, value: str) -> bool:
    return bool(re.fullmatch(HARMLESS, key)) and "::" not in value and not value.startswith("-")


def tracking(key: str, value: str) -> bool:
    """A branch's upstream, on a remote that is given by name and not by address."""
    return bool(re.fullmatch(r"branch\..+\.(remote=[\w-]+|merge=refs/\S+)", f"{key}={value}"))


def run(arguments: list[str], environ: Mapping[str, str], data: bytes = b"") -> list[str]:
    """Ask git itself, which knows its includes. Listing settings runs nothing that they name."""
    try:
        done = subprocess.run(
            ["git", *arguments], input=data, env=environ, capture_output=True, timeout=5, cwd="/"
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    return os.fsdecode(done.stdout).split("\0")[:-1]


def entry(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("\n")
    return key, value if separator else "true"


def parse(data: bytes, environ: Mapping[str, str]) -> Entries:
    return [entry(text) for text in run(["config", "-zl", "--file", "-"], environ, data)]


def render(entries: Iterable[tuple[str, str]]) -> bytes:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n") + '"'

    lines = []
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        lines.append(f"[{section}{dot and ' ' + quoted(subsection)}]\n\t{name} = {quoted(value)}\n")
    return os.fsencode("".join(lines))


def survey(folder: str, home: str, environ: Mapping[str, str]) -> Repository:
    top = next((path for path in upwards(folder) if os.path.lexists(f"{path}/.git")), folder)
    # A repository of dotfiles must not open the home folder.
    if top in upwards(home) or not git_folder(top):
        top = folder
    found = Repository(readable=[top] if top != folder else [])
    for own in dict.fromkeys((folder, top)):
        if store := git_folder(own):
            found.writable.append(store)
        if os.path.isfile(f"{own}/.git") or (store and not store.startswith(f"{own}/")):
            found.protected.append(f"{own}/.git")
        found.protected += controls(store or f"{own}/.git")
    listing = run(["-C", folder, "config", "-zl", "--show-scope", "--show-origin"], environ)
    for scope, origin, text in zip(listing[::3], listing[1::3], listing[2::3], strict=False):
        key, value = entry(text)
        path = re.sub("^~(?=/)", lambda _: home, value)
        if key == "core.hookspath":
            found.protected.append(os.path.join(top, path))
        elif fnmatch.fnmatch(key, "include*.path"):
            source = os.path.join(top, origin.removeprefix("file:"))
            found.protected.append(os.path.join(os.path.dirname(source), path))
        elif scope == "global" and re.fullmatch(PERSONAL, key):
            found.personal.append((key, path))
            found.readable += [path] * (key.startswith(("core", "http")) and path.startswith("/"))
        elif scope == "global" and harmless(key, value) and not key.startswith("remote"):
            found.personal.append((key, value))
    return found


def tracked(paths: Iterable[str], environ: Mapping[str, str]) -> list[str]:
    """What git tracks at or below these paths, each in the checkout nearest to it."""
    by_top: dict[str, list[str]] = {}
    for path in paths:
        above = upwards(os.path.dirname(path))
        if top := next((folder for folder in above if os.path.lexists(f"{folder}/.git")), None):
            by_top.setdefault(top, []).append(path)
    # Reading the index must not start a monitor or a fetch, which the repository could name.
    offline = {**environ, "GIT_ALLOW_PROTOCOL": ""}
    words = ["-c", "core.fsmonitor=", "--literal-pathspecs", "ls-files", "-z", "--"]
    return [
        path
        for top, asked in by_top.items()
        for start in range(0, len(asked), 500)
        for name in run(["-C", top, *words, *asked[start : start + 500]], offline)
        if (path := os.path.join(top, name)) == os.path.normpath(path)
    ]


def upwards(path: str) -> Iterator[str]:
    yield path
    while path != "/":
        yield (path := os.path.dirname(path))


def text_of(path: str) -> str:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(1 << 16) or b"").replace("\0", "")
    except OSError:
        return ""


def pointer(folder: str, name: str) -> str:
    target = text_of(f"{folder}/{name}").removeprefix("gitdir: ").strip()
    return os.path.realpath(os.path.join(folder, target)) if target else ""


def work_tree(store: str) -> str:
    named = re.search(r"(?m)^\s*worktree = (.+)$", text_of(f"{store}/config"))
    return os.path.realpath(os.path.join(store, named[1].strip('"'))) if named else ""


def git_folder(top: str) -> str | None:
    """Where a checkout's history is.

    A `.git` file can come with a download and point anywhere, so what it points at must point
    back, or at least be nobody else's.
    """
    link = f"{top}/.git"
    if os.path.isdir(link) and not os.path.islink(link):
        return link
    store = os.path.realpath(link) if os.path.isdir(link) else pointer(top, ".git")
    if not store or not os.path.isfile(f"{store}/HEAD"):
        return None
    if common := pointer(store, "commondir"):
        linked = os.path.dirname(store) == f"{common}/worktrees"
        return common if linked and pointer(store, "gitdir") == link else None
    if tree := work_tree(store):
        return store if tree == top else None
    separate = re.search(r"bare = false", text_of(f"{store}/config"))
    return store if separate and os.path.basename(store) != ".git" else None


def controls(store: str) -> list[str]:
    """The files that tell git what to run, or where to find those that do."""
    found = [f"{store}/{name}" for name in ("config", "hooks", "config.worktree", "commondir")]
    for linked in subfolders(f"{store}/worktrees"):
        found += [f"{linked}/{name}" for name in ("config.worktree", "commondir", "gitdir")]
        found += filter(os.path.isfile, [pointer(linked, "gitdir")])
        for module in modules(f"{linked}/modules"):
            found += controls(module)
    for module in modules(f"{store}/modules"):
        found += controls(module)
    if (tree := work_tree(store)) and os.path.isfile(f"{tree}/.git"):
        found.append(f"{tree}/.git")
    return found


def modules(folder: str) -> Iterator[str]:
    for path in subfolders(folder):
        if os.path.isfile(f"{path}/HEAD"):
            yield path
        else:  # a submodule's name may have slashes
            yield from modules(path)


def subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
