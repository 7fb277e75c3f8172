"""Searches files by name and content. This runs in a worker.

Every hit comes from the code here. Where ripgrep is installed it first narrows down which files
are worth opening, so it changes how long a search takes and never what it finds.
"""

from __future__ import annotations

import codecs
import os
import re
import warnings

from redea.checkouts import checkout_at
from redea.globs import IgnoreFile, compile_glob, is_ignored, parse_ignore_file
from redea.sandbox.stub import files, zones
from redea.sandbox.stub.wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Iterable, Iterator
else:
    import _signal as signal

Rules = list[tuple[int, IgnoreFile]]  # each with its rank, strongest first

BLOCK_SIZE = 1 << 20
MAX_HIT_CHARS = 2000  # characters of a line that a hit carries
MAX_LINE_CHARS = 64 << 20
BLOCK_CPU_SECONDS = 2  # for one block of one file
SEARCH_SECONDS = 60
POSIX_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "blank": r" \t", "digit": "0-9", "lower": "a-z",
    "punct": r"!-/:-@\[-`{-~", "space": r" \t\n\r\f\v", "upper": "A-Z", "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}  # fmt: skip
# Regular expressions that Python and ripgrep both accept, but read differently.
DIALECT = re.compile(
    r"\\[AZ<>0-9]|\{,|[*+?}]\+|\(\?[a-zA-Z]*[axsu-]|\[(?:\\.|[^\]\\])*(?:\[|&&|--|~~)|\[\^?\]"
)
# Regular expressions that must be tried on each line, and not first on the whole text.
LINE_BY_LINE = re.compile(r"\\[AZzDSW]|\(\?<?!|\(\?[a-z]*[s-]|\[\^|\\s[*+{]\+|\(\?>")
DECLARED = rb"""(?i)(?:coding|charset)\s*[:=]\s*["']?([a-z][\w.-]{1,30})"""
# The ignore files that any folder may have, by rank. A repository's info/exclude comes after them,
# and then the user's own file.
IGNORE_FILES = (".rgignore", ".ignore", ".gitignore")
# Lines of an ignore file that ripgrep reads differently from git: those with braces, a tab, or a
# bracket that is negated, unclosed, or holds a class or an escape.
IGNORE_DIALECT = r"(?-u)^(?:[^#].*)?(?:[{\t]|\[(?:[!^]|[^\]]*(?:[\[\\]|$)))"
# ripgrep may ignore less than we do, and never more. It ends a repository's rules at a nested one
# as we do, and outside a repository it reads no .gitignore at all.
RIPGREP = (
    "rg --no-config --files-with-matches --null --no-messages --hidden --no-ignore-global "
    "--no-ignore-parent --no-ignore-exclude --crlf --encoding=utf-8 --glob=!.git"
)


def search(
    zone_map: dict[str, str],
    ripgrep: str | None,
    excludes: str,
    path: str,
    pattern: str,
    glob: str,
    limit: int,
) -> dict[str, object]:
    """Return the fields of a `SearchResult`. `excludes` is the user's own ignore file for git."""
    root = files.readable(zone_map, path)
    os.stat(root)
    signal.signal(signal.SIGALRM, on_timeout)
    signal.signal(signal.SIGVTALRM, on_timeout)
    signal.alarm(SEARCH_SECONDS)
    regex = compile_pattern(pattern) if pattern else None
    paths: Iterable[str] = [root]
    if os.path.isdir(root):
        outer = rules_above(root, excludes)
        hidden = {place for place, zone in zone_map.items() if zone == zones.HIDDEN}
        only = candidates(ripgrep, regex.pattern, root) if ripgrep and regex else None
        paths = filter_by_glob(walk(root, outer, excludes, hidden, only), root, glob)
    hits: list[dict[str, object]] = []
    for found in paths:
        hits += matches(found, regex, limit + 1 - len(hits)) if regex else [{"path": found}]
        if len(hits) > limit:
            break
    return {"hits": hits[:limit], "more": len(hits) > limit}


def on_timeout(number: int, frame: object) -> None:
    if number == signal.SIGALRM:
        raise Failure(
            "file", "", f"The search took over {SEARCH_SECONDS} s. Narrow its path or glob"
        )
    raise Failure("file", "", "The pattern backtracks too much. Avoid nested repeats like (a+)+")


def compile_pattern(pattern: str) -> re.Pattern[str]:
    pattern = re.sub(r"\[:(\w+):\]", lambda name: POSIX_CLASSES.get(name[1], name[0]), pattern)
    warnings.simplefilter("ignore")
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        advice = "To match a character such as ( or [ itself, put a backslash before it"
        raise Failure("file", "", f"The pattern is not valid: {error}. {advice}") from None


def filter_by_glob(paths: Iterator[str], root: str, glob: str) -> Iterator[str]:
    if not glob:
        return paths
    base, wanted = root.rstrip("/") + "/", not glob.startswith("!")
    text = re.sub(rf"^(\./|{re.escape(base)})", "/", glob.removeprefix("!"))
    try:
        regex = compile_glob(f"{text}**" if text.endswith("/") else text)
    except re.error as error:
        raise Failure("file", "", f"The glob is not valid: {error.msg}") from None
    return (path for path in paths if bool(regex.fullmatch(path[len(base) :])) == wanted)


def walk(
    folder: str, outer: Rules, excludes: str, hidden: set[str], only: set[str] | None
) -> Iterator[str]:
    """Yield the regular files that are not ignored, sorted by path. `only` narrows the walk."""
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except OSError:
        return
    rules = rules_in(outer, folder, {entry.name for entry in entries}, excludes)
    ignore_files = [file for _, file in rules]
    wanted = [entry for entry in entries if only is None or entry.path in only]
    wanted.sort(key=lambda entry: entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))
    for entry in wanted:
        path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or path in hidden or is_ignored(ignore_files, path, is_folder):
            continue
        if is_folder:
            yield from walk(path, rules, excludes, hidden, only)
        elif entry.is_file(follow_symlinks=False):
            yield path


def rules_in(outer: Rules, folder: str, names: set[str], excludes: str) -> Rules:
    """Return the ignore files that apply in a folder that holds `names`, given its parent's."""
    base = folder.rstrip("/") + "/"
    paths = [base + name if name in names else "" for name in IGNORE_FILES]
    if ".git" in names:  # an outer repository's rules end here
        outer = [(rank, file) for rank, file in outer if rank < IGNORE_FILES.index(".gitignore")]
        checkout = checkout_at(folder)
        paths += [f"{checkout.common}/info/exclude" if checkout else "", excludes]
    own = [
        (rank, parse_ignore_file(read_ignore_file(path), base))
        for rank, path in enumerate(paths)
        if path
    ]
    return sorted(own + outer, key=lambda rule: rule[0]) if own else outer


def rules_above(folder: str, excludes: str) -> Rules:
    if folder == "/":
        return []
    above = os.path.dirname(folder)
    names = {name for name in (*IGNORE_FILES, ".git") if os.path.exists(f"{above}/{name}")}
    return rules_in(rules_above(above, excludes), above, names, excludes)


def read_ignore_file(path: str) -> bytes:
    try:
        with files.open_file(path) as file:
            return file.read(BLOCK_SIZE)
    except (OSError, Failure):
        return b""


def candidates(ripgrep: str, pattern: str, root: str) -> set[str] | None:
    """Return the files in which ripgrep sees a match, and their folders. None if it cannot say."""
    if DIALECT.search(pattern):
        return None
    ignore_files = [f"--glob={name}" for name in IGNORE_FILES]
    if run_ripgrep(ripgrep, [*ignore_files, "--regexp", IGNORE_DIALECT], root) != []:
        return None
    # The second expression finds any file that is not UTF-8, which we may decode differently.
    found = run_ripgrep(ripgrep, ["--regexp", pattern, "--regexp", r"\x{FFFD}"], root)
    if found is None:
        return None
    only: set[str] = set()
    for path in found:
        while path not in only:
            only.add(path)
            path = zones.parent(path)
    return only


def run_ripgrep(ripgrep: str, arguments: list[str], root: str) -> list[str] | None:
    """Return the files that ripgrep lists, or None if it fails or complains."""
    source, sink = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, sink, 1), (os.POSIX_SPAWN_DUP2, sink, 2)]
    argv = [*RIPGREP.split(), *arguments, "--", root]
    try:
        pid = os.posix_spawn(ripgrep, argv, {}, file_actions=actions)
    except (OSError, ValueError):
        return None
    os.close(sink)
    try:
        with open(source, "rb") as pipe:
            *found, complaint = os.fsdecode(pipe.read()).split("\0")
    except Failure:  # the search's time is up
        os.kill(pid, signal.SIGKILL)
        raise
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status not in (0, 1, 2) or complaint or not all(path.startswith(root) for path in found):
        return None
    return found


def matches(path: str, regex: re.Pattern[str], limit: int) -> list[dict[str, object]]:
    """Return up to `limit` hits in one file. A binary file has none."""
    hits: list[dict[str, object]] = []
    line = 1
    try:
        for text in text_blocks(path):
            if "\0" in text:
                return []
            signal.setitimer(
                signal.ITIMER_VIRTUAL, BLOCK_CPU_SECONDS * (1 + len(text) // (2 * BLOCK_SIZE))
            )
            for offset, found in matching_lines(text, regex, limit - len(hits)):
                hits.append({"path": path, "line": line + offset, "text": found[:MAX_HIT_CHARS]})
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            line += text.count("\n")
    except OSError:
        return []
    return hits


def matching_lines(text: str, regex: re.Pattern[str], limit: int) -> list[tuple[int, str]]:
    # One pass rules out most files. It cannot where the pattern looks at the ends of the text,
    # and it would take too long where a repeat can run on past the end of a line.
    if limit <= 0 or not (LINE_BY_LINE.search(regex.pattern) or regex.search(text)):
        return []
    lines = text.removesuffix("\n").split("\n")
    return [(offset, line) for offset, line in enumerate(lines) if regex.search(line)][:limit]


def text_blocks(path: str) -> Iterator[str]:
    """Yield a file's text in pieces that end where lines do."""
    with files.open_file(path) as file:
        data = file.read(BLOCK_SIZE)
        wide = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        name = "utf-16" if wide else "utf-8"
        decoder = codecs.getincrementaldecoder(name)("replace" if wide else "surrogateescape")
        head, text = data[:1024], decoder.decode(data).removeprefix("\ufeff")
        while "\0" not in text and (data := file.read(BLOCK_SIZE)):
            cut = text.rfind("\n") + 1 or (len(text) if len(text) > MAX_LINE_CHARS else 0)
            if cut:
                yield redecode(text[:cut], head)
            text = text[cut:] + decoder.decode(data)
        if text := text + decoder.decode(b"", final=True):
            yield redecode(text, head)


def redecode(text: str, head: bytes) -> str:
    """Decode text that is mostly not UTF-8 again, in the encoding that it declares or as cp1252."""
    text = text.replace("\r\n", "\n")
    if text.isascii() or "\0" in text:
        return text
    data = text.encode(errors="surrogateescape")
    invalid = len(data) - len(text.encode(errors="ignore"))
    if not invalid:
        return text
    others = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if invalid <= others or head.startswith(codecs.BOM_UTF8):
        return data.decode(errors="replace")
    declared = re.search(DECLARED, head)
    try:
        return data.decode(declared[1].decode() if declared else "cp1252")
    except (LookupError, UnicodeError):
        return data.decode("cp1252", "replace")
