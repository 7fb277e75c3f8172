"""Searches files by name and content. This runs in a worker.

Every hit comes from the code here. Where ripgrep is installed it first narrows down which files
are worth opening, so it changes how long a search takes and never what it finds.
"""

from __future__ import annotations

import codecs
import os
import re
import warnings
from collections import deque
from itertools import islice

from redea.checkouts import checkout_at
from redea.globs import IgnoreFile, compile_glob, is_ignored, parse_ignore_file
from redea.sandbox.stub import files, zones
from redea.sandbox.stub.files import BLOCK_SIZE
from redea.sandbox.stub.wire import Failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Iterable, Iterator
else:
    import _signal as signal

Rules = list[tuple[int, IgnoreFile]]  # each with its rank, strongest first
Hit = dict[str, object]  # the fields of a `SearchHit`
Skipped = list[tuple[str, str]]  # reasons and paths

# How much of a line a hit carries on each side of the match. The host shows far less, but must
# see the whole of any secret that reaches into that.
MARGIN_CHARS = 34_000
MAX_RESULT_CHARS = 2 << 20
MAX_MULTILINE_BYTES = 16 << 20
MAX_SKIPPED = 1000
SNIFFED_BYTES = 1 << 16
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
    context: int,
    ignore_case: bool,
    files_only: bool,
    multiline: bool,
    survey: bool,
) -> dict[str, object]:
    """Return the fields of a `SearchResult`. `excludes` is the user's own ignore file for git."""
    root = files.readable(zone_map, path)
    os.stat(root)
    signal.signal(signal.SIGALRM, on_timeout)
    signal.signal(signal.SIGVTALRM, on_timeout)
    signal.alarm(SEARCH_SECONDS)
    flags = re.IGNORECASE * ignore_case | re.DOTALL * multiline
    regex = compile_pattern(pattern, flags) if pattern and not survey else None
    is_wanted = glob_filter(root, glob, ignore_case and not pattern)
    paths: Iterable[str] = [root]
    left_out: Skipped = []
    if os.path.isdir(root):
        outer = rules_above(root, excludes)
        hidden = {place for place, zone in zone_map.items() if zone == zones.HIDDEN}
        only = candidates(ripgrep, regex, root) if ripgrep and regex and not multiline else None
        paths = filter(is_wanted, walk(root, outer, excludes, hidden, only, left_out))
    hits: list[Hit] = []
    skipped: Skipped = []
    size, more = 0, False
    for found in paths:
        if survey and pattern and found != root:
            skipped += sniff(found)
        if regex is None:
            hits.append({"path": found})
        elif multiline and os.path.isfile(found) and os.path.getsize(found) > MAX_MULTILINE_BYTES:
            skipped.append(("large", found))
        else:
            most = 1 if files_only else limit + 1 - len(hits)
            own = matches(
                found, regex, most, 0 if files_only else context, multiline, found == root
            )
            hits += [{"path": found} for _ in own] if files_only else own
            size += sum(len(str(hit["text"])) for hit in own)
        if more := len(hits) > limit or (size > MAX_RESULT_CHARS and not files_only):
            break
    if survey:
        skipped += [(why, left) for why, left in left_out if left[-1] == "/" or is_wanted(left)]
    skipped.sort(key=lambda entry: (entry[1].rstrip("/").count("/"), entry[1]))
    return {"hits": hits[:limit], "more": more, "skipped": skipped[:MAX_SKIPPED]}


def sniff(path: str) -> Skipped:
    """Return why a search may miss text in a file, as far as its start shows."""
    try:
        with files.open_file(path) as file:
            head = file.read(SNIFFED_BYTES)
        if head[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
            return []
        if b"\0" in head:
            return [("binary", path)]
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except OSError:
        return [("unreadable", path)]
    except UnicodeError:
        return [("encoding", path)]
    return []


def on_timeout(number: int, frame: object) -> None:
    if number == signal.SIGALRM:
        raise Failure(
            "file", "", f"The search took over {SEARCH_SECONDS} s. Narrow its path or glob"
        )
    raise Failure("file", "", "The pattern backtracks too much. Avoid nested repeats like (a+)+")


def compile_pattern(pattern: str, flags: int) -> re.Pattern[str]:
    pattern = re.sub(r"\[:(\w+):\]", lambda name: POSIX_CLASSES.get(name[1], name[0]), pattern)
    warnings.simplefilter("ignore")
    try:
        return re.compile(pattern, re.MULTILINE | flags)
    except (re.error, OverflowError, RecursionError) as error:
        advice = "To match a character such as ( or [ itself, put a backslash before it"
        raise Failure("file", "", f"The pattern is not valid: {error}. {advice}") from None


def glob_filter(root: str, glob: str, ignore_case: bool) -> Callable[[str], bool]:
    """Return a test of the paths below `root`. A glob that starts with `!` excludes its matches."""
    if not glob:
        return bool
    base, wanted = root.rstrip("/") + "/", not glob.startswith("!")
    text = re.sub(rf"^(\./|{re.escape(base)})", "/", glob.removeprefix("!"))
    try:
        regex = compile_glob(f"{text}**" if text.endswith("/") else text)
    except re.error as error:
        raise Failure("file", "", f"The glob is not valid: {error.msg}") from None
    if ignore_case:
        regex = re.compile(regex.pattern, regex.flags | re.IGNORECASE)
    return lambda path: bool(regex.fullmatch(path[len(base) :])) == wanted


def walk(
    folder: str, outer: Rules, excludes: str, hidden: set[str], only: set[str] | None, left: Skipped
) -> Iterator[str]:
    """Yield the regular files that are not ignored, sorted by path.

    `only` narrows the walk. What it leaves out otherwise is added to `left`.
    """
    try:
        with os.scandir(folder) as scan:
            entries = list(scan)
    except OSError:
        left.append(("unreadable", f"{folder}/"))
        return
    rules = rules_in(outer, folder, {entry.name for entry in entries}, excludes)
    ignore_files = [file for _, file in rules]
    wanted = [entry for entry in entries if only is None or entry.path in only]
    wanted.sort(key=lambda entry: entry.name + ("/" if entry.is_dir(follow_symlinks=False) else ""))
    kept = []
    for entry in wanted:
        path, is_folder = entry.path, entry.is_dir(follow_symlinks=False)
        if path in hidden or is_ignored(ignore_files, path, is_folder):
            left.append(("hidden" if path in hidden else "ignored", path + "/" * is_folder))
        elif entry.is_symlink():
            left.append(("link", path))
        elif entry.name != ".git":
            kept.append(entry)
    for entry in kept:
        if entry.is_dir(follow_symlinks=False):
            yield from walk(entry.path, rules, excludes, hidden, only, left)
        elif entry.is_file(follow_symlinks=False):
            yield entry.path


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
    """Return the ignore files that apply to a folder from the folders above it."""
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


def candidates(ripgrep: str, regex: re.Pattern[str], root: str) -> set[str] | None:
    """Return the files in which ripgrep sees a match, and their folders. None if it cannot say."""
    pattern = "(?i)" * bool(regex.flags & re.IGNORECASE) + regex.pattern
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


def matches(
    path: str, regex: re.Pattern[str], limit: int, context: int, multiline: bool, named: bool
) -> list[Hit]:
    """Return up to `limit` hits in one file. A binary file has none, unless it was `named`."""
    hits: list[Hit] = []
    before: deque[tuple[int, str]] = deque(maxlen=context)
    find = spanned_lines if multiline else matching_lines
    first, until, size, guessed = 1, 0, 0, False
    try:
        for text, is_guess in text_blocks(path, whole=multiline, named=named):
            if "\0" in text:
                return []
            guessed |= is_guess
            signal.setitimer(
                signal.ITIMER_VIRTUAL, BLOCK_CPU_SECONDS * (1 + len(text) // (2 * BLOCK_SIZE))
            )
            found = find(text, regex, limit - len(hits)) if len(hits) < limit else {}
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            lines = text.removesuffix("\n").split("\n") if found or context else ()
            for number, line in enumerate(lines, first):
                if len(hits) >= limit or size > MAX_RESULT_CHARS:
                    break
                if number - first in found or number <= until:
                    new = [make_hit(path, *earlier) for earlier in before]
                    new.append(make_hit(path, number, line, *found.get(number - first, ())))
                    hits += new
                    size += sum(len(str(hit["text"])) for hit in new)
                    before.clear()
                    until = number + context if number - first in found else until
                else:
                    before.append((number, line))
            first += text.count("\n")
    except OSError:
        if named:
            raise
        return []
    return [{**hit, "guessed": guessed} for hit in hits[:limit]]


def make_hit(path: str, number: int, line: str, column: int | None = None, others: int = 0) -> Hit:
    start = max(0, (column or 0) - MARGIN_CHARS)
    text = line[start : (column or 0) + MARGIN_CHARS]
    column = None if column is None else column - start
    return {"path": path, "line": number, "text": text, "column": column, "others": others}


def matching_lines(text: str, regex: re.Pattern[str], limit: int) -> dict[int, tuple[int, int]]:
    """Return the column of the first match and the count of the others, by the line's index."""
    # One pass rules out most files. It cannot where the pattern looks at the ends of the text,
    # and it would take too long where a repeat can run on past the end of a line.
    if not (LINE_BY_LINE.search(regex.pattern) or regex.search(text)):
        return {}
    lines = enumerate(text.removesuffix("\n").split("\n"))
    found = {}
    for index, line in islice((pair for pair in lines if regex.search(pair[1])), limit):
        starts = [match.start() for match in islice(regex.finditer(line), 100)]
        found[index] = (starts[0], len(starts) - 1)
    return found


def spanned_lines(text: str, regex: re.Pattern[str], limit: int) -> dict[int, tuple[int, int]]:
    """As `matching_lines`, for matches that may span lines."""
    found: dict[int, tuple[int, int]] = {}
    index = counted = 0
    for match in regex.finditer(text):
        start, end = match.span()
        index, counted = index + text.count("\n", counted, start), start
        if index in found:
            found[index] = (found[index][0], min(found[index][1] + 1, 99))
        else:
            found[index] = (start - text.rfind("\n", 0, start) - 1, 0)
        more = min(text.count("\n", start, max(start, end - 1)), limit)
        found.update(dict.fromkeys(range(index + 1, index + more + 1), (0, 0)))
        if len(found) >= limit:
            break
    return found


def text_blocks(path: str, *, whole: bool, named: bool) -> Iterator[tuple[str, bool]]:
    """Yield a file's text in pieces that end where lines do, and whether its encoding is a guess.

    It ends early at a NUL, which in a `named` file is replaced instead.
    """
    with files.open_file(path) as file:
        data = file.read(BLOCK_SIZE)
        wide = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        name = "utf-16" if wide else "utf-8"
        decoder = codecs.getincrementaldecoder(name)("replace" if wide else "surrogateescape")
        head, text = data[:1024], decoder.decode(data).removeprefix("\ufeff")
        nul = "\ufffd" if named else "\0"
        while (named or "\0" not in text) and (data := file.read(BLOCK_SIZE)):
            cut = text.rfind("\n") + 1 or (len(text) if len(text) > MAX_LINE_CHARS else 0)
            if cut and not whole:
                yield redecode(text[:cut].replace("\0", nul), head)
                text = text[cut:]
            text += decoder.decode(data)
        if text := text + decoder.decode(b"", final=True):
            yield redecode(text.replace("\0", nul), head)


def redecode(text: str, head: bytes) -> tuple[str, bool]:
    """Decode text that is mostly not UTF-8 again, in the encoding that it declares or as cp1252.

    Also returns whether any of it was not UTF-8.
    """
    text = text.replace("\r\n", "\n")
    if text.isascii() or "\0" in text:
        return text, False
    data = text.encode(errors="surrogateescape")
    invalid = len(data) - len(text.encode(errors="ignore"))
    if not invalid:
        return text, False
    others = len(text) - len(text.encode("ascii", "ignore")) - invalid
    if invalid <= others or head.startswith(codecs.BOM_UTF8):
        return data.decode(errors="replace"), True
    declared = re.search(DECLARED, head)
    try:
        return data.decode(declared[1].decode() if declared else "cp1252"), True
    except (LookupError, UnicodeError):
        return data.decode("cp1252", "replace"), True
