"""Parses a script with tree-sitter-bash, and reads words and redirections from the tree.

That grammar was made for editors. It accepts some text without an error and yet reads it
differently from bash, which could hide a command from the rules. `parse_checked` repairs those
cases or reports them.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from redea.policy.partial_words import ANY, GLOB, MANY, with_home

_QUOTED = ("string", "raw_string", "ansi_c_string", "heredoc_body", "comment")
_ONE_LINE = (
    "command",
    "command_name",
    "declaration_command",
    "unset_command",
    "file_redirect",
    "concatenation",
)
_PIPED_HEREDOC = rb"""( <<-? ?(?:\w+|'\w+'|"\w+"))( 2>(?:&1|/dev/null))(?= \|)"""
_MAX_REPAIRS = 4
_MAX_NODES = 50_000
_MAX_RESCANNED_BYTES = 10_000_000
_LINE_BYTES = 100
_MAX_WORK = 30_000_000  # in bytes that the grammar reads, each time that it reads them
_READ_BYTES = 256
_PIPE_WORK = 6  # for each pair of pipes
_FEW_PIPES = 200

# Braces, commas and brackets are special only outside quotes. There they become control characters
# until the word is expanded.
_MARK_UNQUOTED = str.maketrans("{,}[*?", "\x04\x05\x06\x07" + GLOB + GLOB)
_UNMARK = str.maketrans("\x04\x05\x06\x07", "{,}[")
_MAX_BRACE_CHOICES = 64
_C_ESCAPES = dict(zip("abeEfnrtv\\'\"?", "\a\b\x1b\x1b\f\n\r\t\v\\'\"?", strict=True))

REDIRECTS = ("file_redirect", "heredoc_redirect", "herestring_redirect")


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


class TooLarge(Exception):
    """A script takes more work to analyse than it is given."""


class BoundedParser:
    """Parses a script and the texts inside it, and raises TooLarge once their work is too much.

    The grammar takes quadratic time on some text, and on a long pipeline quadratic memory as well.
    """

    def __init__(self) -> None:
        self._work = _MAX_WORK

    def parse(self, source: bytes) -> Node:
        source = _with_short_lines(source)[0]
        pipes = source.count(b"|")
        if pipes > _FEW_PIPES:
            # Most are text, as in a table. `&` parses cheaply, and is text in the same places.
            trial = self._parse(source.replace(b"|", b"&"))
            if trial.descendant_count <= _MAX_NODES:
                operators = (node for node in _nodes(trial) if node.type in ("&", "&&"))
                pipes = sum(source.startswith(b"|", node.start_byte) for node in operators)
        self._work -= _PIPE_WORK * pipes**2
        return self._parse(source)

    def _parse(self, source: bytes) -> Node:
        def read(at: int, _: object) -> bytes:
            self._work -= _READ_BYTES
            return source[at : at + _READ_BYTES] if self._work > 0 else b""

        # This only measures the work, since its tree would call `read` for the text of each node.
        _parser().parse(read)
        if self._work <= 0:
            raise TooLarge
        return _parser().parse(source).root_node


def _with_short_lines(source: bytes) -> tuple[bytes, list[int]]:
    """Break the lines that would be slow to parse. Returns the new text, and where the breaks are.

    At each `$` in a here-document the grammar reads the line again from its start. A backslash and
    a line feed mean nothing there, so they can keep the lines short.
    """
    lines = source.split(b"\n") if b"<<" in source else []
    if sum(len(line) * line.count(b"$") for line in lines) <= _MAX_RESCANNED_BYTES:
        return source, []
    broken, breaks, done = bytearray(), [], 0
    for dollar in re.finditer(rb"(?<![\\$])\\*+\$", source):
        at = dollar.start()
        if at - done > _LINE_BYTES and source.find(b"\n", at - _LINE_BYTES, at) < 0:
            broken += source[done:at] + b"\\\n"
            breaks.append(len(broken) - 2)
            done = at
    return bytes(broken + source[done:]), breaks


def text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def parse_checked(parser: BoundedParser, source: bytes) -> tuple[Node, bool]:
    """Return the tree, and whether bash would certainly read the script in the same way."""
    source, breaks = _with_short_lines(source)
    root = parser.parse(source)
    if root.descendant_count > _MAX_NODES or not _lie_in_heredocs(root, breaks):
        return root, False
    for _ in range(_MAX_REPAIRS):
        if root.descendant_count > _MAX_NODES:
            break
        if (repaired := _repaired(root, source)) == source:
            sound = not root.has_error and _gaps_are_blank(root, source)
            return root, sound and all(_parsed_as_in_bash(node, source) for node in _nodes(root))
        source, root = repaired, parser.parse(repaired)
    return root, False


def _lie_in_heredocs(root: Node, places: Sequence[int]) -> bool:
    tokens = _tokens(root) if places else ()
    bodies = [token.byte_range for token in tokens if token.type == "heredoc_body"]
    return all(any(start <= at < end for start, end in bodies) for at in places)


def delimiter(heredoc: Node) -> tuple[str, bool]:
    """Return the word that ends a here-document, and whether the shell expands its body."""
    start = next((text(node) for node in heredoc.children if node.type == "heredoc_start"), "")
    word = re.sub(r"""["'\\]""", "", start)
    return word, word == start


def _nodes(root: Node) -> Iterator[Node]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        for child in node.children:
            # In `${a:-b c}` the grammar's words are not the shell's, and may hold anything.
            loose = node.type == "expansion" and child.type == "concatenation"
            pending += child.children if loose else [child]


def _tokens(root: Node) -> Iterator[Node]:
    """Yield the leaves in order, with each quoted text as one."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type in _QUOTED or not node.child_count:
            yield node
        else:
            pending += reversed(node.children)


def _repaired(root: Node, source: bytes) -> bytes:
    """Rewrite what the grammar gets wrong into text with the same meaning.

    It splits a word at a continued line, joins a line that starts with a backslash to the one
    before, drops the dash of `python - <<EOF`, and rejects `<<EOF 2>&1 | tail`.
    """
    if root.has_error and (swapped := re.sub(_PIPED_HEREDOC, rb"\2\1", source)) != source:
        return swapped
    if b"\\" not in source and b"<<" not in source:
        return source
    pieces, done = [], 0
    for token in _tokens(root):
        body = source[token.start_byte : token.end_byte]
        if token.type == "word" and body.startswith(b"\n"):
            body = re.sub(rb"\A\n+", rb"\g<0> ", body)
        gap = source[done : token.start_byte].replace(b"\\\n", b"")
        pieces += [gap.replace(b" - ", b" '-' "), body]
        done = token.end_byte
    return b"".join([*pieces, source[done:]])


def _gaps_are_blank(root: Node, source: bytes) -> bool:
    """Return whether the grammar skipped only white space between tokens.

    It also skips carriage returns and escaped spaces, which bash takes as part of a word.
    """
    done = 0
    for token in _tokens(root):
        if source[done : token.start_byte].strip(b" \t\n"):
            return False
        done = token.end_byte
    return not source[done:].strip(b" \t\n")


def _parsed_as_in_bash(node: Node, source: bytes) -> bool:
    """Return False for the kinds of node that the grammar may have read differently from bash."""
    start, end, kind = node.start_byte, node.end_byte, node.type
    if kind == "comment":
        return start == 0 or source[start - 1] in b" \t\n;&|("
    if kind == "heredoc_redirect":
        return _ends_as_in_bash(node, source)
    if kind in _ONE_LINE:
        if not all(_one_word(child) for child in node.children if child.type == "word"):
            return False
        pairs = zip(node.children, node.children[1:], strict=False)
        return not any(b"\n" in source[a.end_byte : b.start_byte] for a, b in pairs)
    if kind == "test_command" and not source.startswith(b"[[", start):
        # `[` is an ordinary command, in which operators keep their meaning.
        loose = (token for token in _tokens(node) if token.type not in _QUOTED)
        return b"\n" not in source[start:end] and not any(
            re.search(r"(?<!\\)[<>&|;]", text(token)) for token in loose
        )
    if kind == "simple_expansion":
        return not re.search(rb"\s", source[start:end].lstrip())
    if kind == "ansi_c_string":
        return re.fullmatch(rb"\$'(?:[^'\\]|\\.)*+'", source[start:end], re.S) is not None
    return True


def _one_word(word: Node) -> bool:
    return not re.search(r"[ \t\n;&|<>()'\"]", re.sub(r"\\.", "", text(word)))


def _ends_as_in_bash(heredoc: Node, source: bytes) -> bool:
    """Return whether a here-document ends at the line where bash would end it."""
    parts = {child.type: child for child in heredoc.children}
    if "heredoc_end" not in parts or "heredoc_body" not in parts:
        return False
    word, expands = delimiter(heredoc)
    start = source.find(b"\n", parts["heredoc_start"].end_byte)
    if start < 0 or source[start : parts["heredoc_body"].start_byte].strip():
        return False
    indent = rb"\t*" if "<<-" in parts else b""
    end = parts["heredoc_end"].end_byte
    body = source[start : end + 1]
    if expands:
        body = re.sub(rb"(?s)\\(.)", lambda pair: b"" if pair[1] == b"\n" else pair[0], body)
    last = re.search(rb"\n%s%s(?:\n|\Z)" % (indent, re.escape(word.encode())), body)
    return last is not None and last.end() == len(body) and not re.search(r"[\s;&|<>()]", word)


def words_of(nodes: Iterable[Node]) -> list[str]:
    """Return the words that the shell makes of these nodes, with quotes and braces resolved.

    The grammar sometimes splits a word, so nodes that touch are joined.
    """
    groups: list[list[Node]] = []
    for node in nodes:
        if groups and groups[-1][-1].end_byte == node.start_byte:
            groups[-1].append(node)
        else:
            groups.append([node])
    return [_finished(word) for group in groups for word in _expand_braces(_joined(group))]


def _joined(nodes: list[Node]) -> str:
    pieces = []
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        if node.type == "$" and following:
            pieces.append("" if following.type == "string" else MANY)
        else:
            pieces.append(_value(node))
    return "".join(pieces)


def _value(node: Node) -> str:
    """Return the partial word that a node gives, with its unquoted special characters marked."""
    source = text(node)
    match node.type:
        case "command_name" | "concatenation" | "variable_assignment" | "translated_string":
            return _joined(node.children)
        case "raw_string":
            return source[1:-1]
        case "ansi_c_string":
            return _c_string(source[2:-1])
        case "string":
            return _double_quoted(node)
        case "process_substitution":
            return "/dev/fd/63"
        case "``":
            return ""
        case "brace_expression":
            return ANY
    return _bare(source) if not node.child_count else _variable(source, MANY)


def _variable(source: str, unknown: str) -> str:
    """Return what an expansion gives, if that can be told, and else the `unknown` marker."""
    name = source.strip().strip("${}")
    if name in ("HOME", "PWD", "(pwd)"):
        return "~" if name == "HOME" else "."
    if source.startswith("$((") or name in ("?", "#", ""):
        return "0"  # some number, which no rule is about
    return MANY if "@" in source[:80] and source.startswith(("$@", "${")) else unknown


def _bare(source: str) -> str:
    pieces = re.split(r"(?s)\\(.)", source)
    if any(re.search(r"`|\$[\w({@*]", piece) for piece in pieces[::2]):
        return MANY
    pieces[::2] = [piece.translate(_MARK_UNQUOTED) for piece in pieces[::2]]
    return "".join(piece for piece in pieces if piece != "\n")


def _double_quoted(node: Node) -> str:
    source, pieces, done = node.text or b"", [], 1
    for child in node.named_children:
        if child.type != "string_content":
            start = child.start_byte - node.start_byte
            pieces += [_unescaped(source[done:start]), _variable(text(child), ANY)]
            done = child.end_byte - node.start_byte
    return "".join([*pieces, _unescaped(source[done:-1])])


def _unescaped(source: bytes) -> str:
    def resolve(found: re.Match[str]) -> str:
        return ANY if found[1] is None else found[1].strip("\n")

    return re.sub(r'\\([$`"\\\n])|`|\$[\w({]', resolve, source.decode(errors="replace"))


def _c_string(source: str) -> str:
    """Resolve the escapes in the body of `$'…'`."""

    def resolve(found: re.Match[str]) -> str:
        code = found[1]
        if code[0] in "01234567" or (code[0] in "xuU" and len(code) > 1):
            number = int(code[1:], 16) if code[0] in "xuU" else int(code, 8)
            return chr(number) if 8 <= number < 128 else ANY
        return ANY if code in "acx" else _C_ESCAPES.get(code, found[0])

    digit = "[0-9a-fA-F]"
    escape = rf"(?s)\\([0-7]{{1,3}}|x{digit}{{1,2}}|u{digit}{{1,4}}|U{digit}{{1,8}}|.)"
    head, unknown, _ = re.sub(escape, resolve, source).partition(ANY)
    return head + unknown  # a NUL would end the text


def _expand_braces(word: str) -> list[str]:
    """Expand `a{b,c}` to `ab` and `ac`. Too many results become one unknown word."""
    done, pending = [], [word]
    for _ in range(2 * _MAX_BRACE_CHOICES):
        word = pending.pop()
        if group := re.search("\x04([^\x04\x06]*)\x06", word):
            inside = group[1]
            choices = inside.split("\x05") if "\x05" in inside else [_lone_brace(inside)]
            head, tail = word[: group.start()], word[group.end() :]
            # A word that braces leave empty is dropped.
            pending += filter(
                None, [head + choice + tail for choice in reversed(choices[:_MAX_BRACE_CHOICES])]
            )
            if len(choices) > _MAX_BRACE_CHOICES:
                break
        else:
            done.append(word)
        if not pending:
            return done
    return [MANY]


def _lone_brace(inside: str) -> str:
    """Resolve braces without a comma: a range such as `{1..9}` is unknown, and the rest is text."""
    return ANY if re.fullmatch(r"-?\w+\.\.-?\w+(\.\.-?\d+)?", inside) else f"{{{inside}}}"


def _finished(word: str) -> str:
    """Turn a bracket expression into a glob, unmark the other characters, and expand `~`."""
    if 0 <= (start := word.find("\x07")) < (end := word.rfind("]")):
        word = word[:start] + "/".join(GLOB * (word.count("/", start, end) + 1)) + word[end + 1 :]
    word = word.translate(_UNMARK)
    return with_home(word)


def opens_with(node: Node, token: str) -> bool:
    """Return whether the node begins with this token, perhaps after a file descriptor's number."""
    return any(child.type == token for child in node.children[:2])


def target_of(redirect: Node) -> list[Node]:
    """Return the nodes that make up the first word after a redirection's operator."""
    nodes = redirect.children_by_field_name("destination")
    if any(child.type in ("<&-", ">&-") for child in redirect.children):
        return []
    count = 1
    while count < len(nodes) and nodes[count - 1].end_byte == nodes[count].start_byte:
        count += 1
    return nodes[:count]


def words_after(redirect: Node) -> list[Node]:
    """Return the arguments that follow a redirection, which the grammar puts inside it."""
    if redirect.type == "file_redirect":
        return redirect.children_by_field_name("destination")[len(target_of(redirect)) :]
    nested = [child for child in redirect.children if child.type in REDIRECTS]
    words = redirect.children_by_field_name("argument")
    return words + [word for child in nested for word in words_after(child)]


def body_of(heredoc: Node) -> str:
    return "".join(text(child) for child in heredoc.children if child.type == "heredoc_body")


def input_of(redirects: Sequence[Node]) -> str:
    """Return a command's standard input if the script spells it out, and else an unknown word."""
    written = [node for node in redirects if node.type != "file_redirect"]
    from_file = any(opens_with(node, "<") or opens_with(node, "<&") for node in redirects)
    if len(written) != 1 or from_file or text(written[0])[0] != "<":
        return ANY
    if written[0].type == "herestring_redirect":
        return " ".join(words_of(written[0].named_children))
    body = body_of(written[0])
    return body + MANY if delimiter(written[0])[1] and re.search(r"[$`\\]", body) else body
