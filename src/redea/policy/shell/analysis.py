"""Walks a script and lists every command that could run, and every file that it names."""

import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from tree_sitter import Node

from redea.policy.partial_words import ANY, is_known
from redea.policy.shell.programs import ASSIGNMENT, Access, files_of, nested_in
from redea.policy.shell.syntax import (
    REDIRECTS,
    BoundedParser,
    TooLarge,
    body_of,
    delimiter,
    input_of,
    opens_with,
    parse_checked,
    target_of,
    text,
    words_after,
    words_of,
)

_MAX_PARSED_BYTES = 1 << 20  # bytes in all, since text inside text is parsed again
_BYTES_PER_PARSE = 256  # what even the shortest text costs
_MAX_STEPS = 50_000
_MAX_FOLDERS = 8
_KEYWORDS = "{ } [[ ]] if then elif else fi for select in while until do done case esac function"
_PASS_ON = "ls echo printf realpath readlink set"
_COMMANDS = ("command", "declaration_command", "unset_command")
_STREAMS = r"/dev/(null|zero|u?random|tty|std(in|out|err)|fd/\d+)"
# Other variables can change what a program does: PATH, LD_PRELOAD, GIT_SSH_COMMAND and so on.
_HARMLESS_VARIABLE = (
    r"(?!npm_|\w*_proxy\b)[a-z_][a-z\d_]*\b|(CI|DEBUG|LANG|LC_[A-Z]+|TZ|TERM|COLUMNS|NODE_ENV"
    r"|(NO|FORCE)_COLOR|RUST_(LOG|BACKTRACE)|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|HASHSEED))\b"
)


class SimpleCommand(NamedTuple):
    """One command that the script may run."""

    words: tuple[str, ...]
    variables: tuple[str, ...] = ()  # those set for it that are not known to be harmless
    needs_allowing: bool = True
    folder: str = "/"  # where it most likely runs


class FileUse(NamedTuple):
    """One file that the script may use."""

    access: Access
    path: str  # absolute, but not normalised
    sure: bool = True  # False if this is the path only when a `cd` fails or is skipped
    needs_allowing: bool = False


class Analysis(Struct):
    """All that a script may do, as far as its text shows."""

    commands: list[SimpleCommand] = []
    uses: list[FileUse] = []
    # Paths that are only passed on, by a loop, a variable or a program such as `ls`.
    mentions: list[str] = []
    doubt: str = ""  # why more may run than is listed


@lru_cache(maxsize=8)
def analyse(command: str, cwd: str) -> Analysis:
    """Analyse a script that starts in the folder `cwd`."""
    walker = _Walker(cwd)
    try:
        if re.search(r"[\x00-\x07]", command):
            walker.doubt("it has control characters")
        walker.script(re.sub(r"[\x00-\x07]", " ", command))
    except (TooLarge, RecursionError):
        walker.doubt("it is too long or too deeply nested")
    return walker.found


def is_harmless_variable(assignment: str) -> bool:
    """Tell whether a name, or NAME=VALUE, is known not to change which code a program runs."""
    return bool(re.match(_HARMLESS_VARIABLE, assignment))


class _Walker:
    """Visits a syntax tree, keeping track of the working folder and of a budget for the work."""

    def __init__(self, cwd: str) -> None:
        self.found = Analysis()
        self._folders = [cwd]  # where the shell may be, the likeliest first
        self._bytes, self._steps = _MAX_PARSED_BYTES, _MAX_STEPS
        self._parser = BoundedParser()
        self._covered = False  # inside a command whose rule also allows what it runs
        self._redirects: dict[int, list[Node]] = {}  # by the id of their command's node

    def doubt(self, reason: str) -> None:
        self.found.doubt = self.found.doubt or reason

    def script(self, source: str) -> None:
        """Analyse a whole script, or shell text that a command runs."""
        if not is_known(source):
            self.doubt("it runs text that is only made as it runs")
            source = re.sub(r"[\x01-\x03]", "$_", source)
        # Bash runs these even from quoted text, once that is used as a number or a prompt.
        if re.search(r"\w\[\\?(\$\(|`)|@P\}|\bPS4=|\$\{[\s|]", source):
            self.doubt("it may evaluate text as code")
        root, sound = parse_checked(self._parser, self._charged(source))
        if not sound:
            self.doubt("it cannot be parsed with certainty")
        outer, self._redirects = self._redirects, {}
        self._visit(root)
        self._redirects = outer

    def _charged(self, source: str) -> bytes:
        """Take the text's length from the budget, and return it as bytes."""
        self._bytes -= len(source) + _BYTES_PER_PARSE
        if self._bytes < 0:
            raise TooLarge
        return source.encode(errors="replace")

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooLarge

    def _visit(self, node: Node, *, quotes_hold: bool = True) -> None:
        """Walk a node. In arithmetic and `${…}`, single quotes do not stop a substitution."""
        self._spend(1)
        kind, folders = node.type, self._folders
        if kind in ("comment", "heredoc_body", "heredoc_start", "heredoc_end"):
            return
        if kind in ("raw_string", "ansi_c_string") and quotes_hold:
            return
        backquoted = kind == "command_substitution" and "`" in node.children[0].type
        if backquoted or (node.is_named and not node.child_count):
            self._substitutions(text(node), quoted=kind == "string_content", whole=backquoted)
            return
        self._enter(node)
        if kind in ("expansion", "arithmetic_expansion", "subscript") or opens_with(node, "(("):
            quotes_hold = False
        elif kind in _COMMANDS:
            quotes_hold = True
        for child in node.children:
            self._visit(child, quotes_hold=quotes_hold)
            if child.type == "variable_assignment" and kind not in _COMMANDS:
                self._run(words_of([child])[:1])
        if kind in _COMMANDS:
            self._command(node)
        elif kind in ("subshell", "command_substitution", "process_substitution"):
            self._folders = folders

    def _enter(self, node: Node) -> None:
        """Note what a node does before its children run."""
        match node.type:
            case "redirected_statement":
                self._attach(node)
            case "file_redirect":
                self._redirect(node)
            case "heredoc_redirect" if delimiter(node)[1]:
                self._substitutions(body_of(node), quoted=True)
            case "for_statement" if variable := node.child_by_field_name("variable"):
                self._run([f"{text(variable)}={ANY}"])
                self._mention(words_of(node.children_by_field_name("value")))
            case "variable_assignment" if value := node.child_by_field_name("value"):
                self._mention(words_of(value.named_children if value.type == "array" else [value]))

    def _attach(self, statement: Node) -> None:
        """Assign a redirection to the last command before it.

        The grammar attaches it, and any words after it, to the whole list or pipeline.
        """
        last = statement.child_by_field_name("body")
        while last and last.type in ("list", "pipeline", "negated_command", "redirected_statement"):
            body = last.child_by_field_name("body")
            last = body or last.named_children[-1]
        redirects = [child for child in statement.children if child.type in REDIRECTS]
        if last and last.type in _COMMANDS:
            self._redirects[last.id] = redirects + self._redirects.get(last.id, [])
        elif stray := [word for redirect in redirects for word in words_after(redirect)]:
            self._run(words_of(stray))

    def _redirect(self, node: Node) -> None:
        operator = next((child.type for child in node.children if not child.is_named), "")
        for target in words_of(target_of(node)):
            if operator.endswith("&") and re.fullmatch(r"\d*-?", target):
                continue
            writes = ">" in operator
            self._use("edit" if writes else "read", target, needs_allowing=writes)

    def _command(self, node: Node) -> None:
        redirects = [child for child in node.children if child.type in REDIRECTS]
        redirects += self._redirects.get(node.id, [])
        nodes = [child for child in node.children if child.type not in (*REDIRECTS, "subshell")]
        nodes += [word for redirect in redirects for word in words_after(redirect)]
        self._run(words_of(sorted(nodes, key=lambda word: word.start_byte)), input_of(redirects))

    def _run(self, words: Sequence[str], stdin: str = ANY, variables: tuple[str, ...] = ()) -> None:
        """Record a command, its files, and whatever it runs in its turn."""
        self._spend(len(words))
        count = next((at for at, w in enumerate(words) if not re.match(ASSIGNMENT, w)), len(words))
        variables += tuple(w for w in words[:count] if not is_harmless_variable(w))
        if not (words := words[count:]):
            if variables:
                self.found.commands.append(SimpleCommand((), variables, not self._covered))
            return None
        if words[0] in _KEYWORDS.split():
            self.doubt("it cannot be parsed with certainty")
            return self._run(words[1:], stdin, variables)
        inner = nested_in(words)
        passes_on = inner is not None and inner.transparent and not (variables and inner.scripts)
        self.found.commands.append(
            SimpleCommand(
                tuple(words), variables, not (self._covered or passes_on), self._folders[0]
            )
        )
        if inner is None or words[0] == "find" or not (inner.commands or inner.scripts):
            for access, path in files_of(words):
                self._use(access, path)
        if words[0] in _PASS_ON.split():
            self._mention([word for word in words[1:] if not word.startswith("-")])
        if words[0] in ("cd", "pushd", "popd"):
            self._change_folder(words)
        if inner is not None:
            covered, self._covered = self._covered, self._covered or inner.covers_nested
            for command in inner.commands:
                self._run(command, stdin, variables)
            for script in [*inner.scripts, *([stdin] if inner.reads_script else [])]:
                self.script(script)
            self._covered = covered
        return None

    def _change_folder(self, words: Sequence[str]) -> None:
        """Follow a `cd`. It may fail or be skipped, so the earlier folders stay possible."""
        target = next((word for word in words[1:] if not re.match(r"-.", word)), None)
        if target is None and words[0] == "cd":
            target = posixpath.expanduser("~")
        if target is None or target == "-" or not is_known(target):
            target = "/" + ANY
        moved = [posixpath.normpath(posixpath.join(old, target)) for old in self._folders]
        folders = list(dict.fromkeys(moved + self._folders))
        self._folders = folders if len(folders) <= _MAX_FOLDERS else [folders[0], "/" + ANY]

    def _use(self, access: Access, word: str, *, needs_allowing: bool = False) -> None:
        """Record the use of a file, once for each folder in which the shell may be."""
        if not word or len(word) > 4096 or "\n" in word or re.fullmatch(_STREAMS, word):
            return
        paths = dict.fromkeys(posixpath.join(folder, word) for folder in self._folders)
        self._spend(len(paths))
        for index, path in enumerate(paths):
            self.found.uses.append(FileUse(access, path, index == 0, needs_allowing))

    def _mention(self, words: Sequence[str]) -> None:
        paths = (word for word in words if word and len(word) <= 4096 and "\n" not in word)
        self.found.mentions += (posixpath.join(self._folders[0], path) for path in paths)

    def _substitutions(self, source: str, *, quoted: bool, whole: bool = False) -> None:
        """Find the substitutions in text that the grammar leaves unparsed, or parses wrongly."""
        opening = re.compile(r"(?s)\\.|`|\$\(" + ("" if quoted else r"|[<>]\("))
        at = count = 0
        while found := opening.search(source, at):
            at = found.end()
            if found[0] == "`":
                at = self._backquoted(source, at)
                count += 1
            elif found[0][0] != "\\":
                at = self._parenthesised(source, at)
        if whole and (count != 1 or at != len(source)):
            self.doubt("it cannot be parsed with certainty")

    def _backquoted(self, source: str, start: int) -> int:
        """Analyse the substitution that begins at `start`, and return where it ends."""
        found = re.compile(r"(?s)((?:[^`\\]|\\.)*+)`").match(source, start)
        if found is None:
            self.doubt("it has an unmatched backquote")
            return len(source)
        if '\\"' in found[1]:  # which means one thing inside double quotes and another outside
            self.doubt("it cannot be parsed with certainty")
        folders = self._folders
        self.script(re.sub(r"\\(?:([$`\\])|\n)", r"\1", found[1]))
        self._folders = folders
        return found.end()

    def _parenthesised(self, source: str, start: int) -> int:
        """Analyse a substitution up to the first `)` at which it parses, and return that end."""
        end = start
        while (end := source.find(")", end) + 1) > 0:
            candidate = f"_=$({source[start:end]}"
            if not self._parser.parse(self._charged(candidate)).has_error:
                self.script(candidate)
                return end
        self.doubt("it cannot be parsed with certainty")
        return len(source)
