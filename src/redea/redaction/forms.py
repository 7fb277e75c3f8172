"""Recognises secrets by their form, in any text: tokens, private keys, logins and assignments.

Each form has needles, which are fixed bytes that the redactor searches for, and a finder that looks
at each hit. The part that gives a secret away, such as `ghp_` or `password=`, comes first and stays
visible. So a stream need not hold back text just because a needle might be starting.
"""

import json
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from msgspec import Struct

from redea.redaction.shapes import (
    NameKind,
    is_harmless,
    is_identifier,
    is_like_a_password,
    is_random,
    kind_of_name,
    name_for_mark,
)

LOOK_BACK = 96  # bytes before a needle that a finder may need, and from it to its secret
MAX_TOKEN_BYTES = 8200
MAX_KEY_BYTES = 32_768


class Span(Struct, frozen=True):
    """The position of a secret in the data."""

    start: int
    end: int
    name: str
    hashed: bool = True
    generic: bool = False  # only the text before it shows that it is a secret
    header: int | None = None  # where the private key begins that this is a line of


class Undecided(Struct, frozen=True):
    """A secret may begin at `start`. Deciding takes more input."""

    start: int
    header: int | None = None


class Hit(Struct, frozen=True):
    """A needle in the data. `final` says that no more input will follow."""

    data: bytes
    start: int
    end: int
    final: bool

    def following(self, pattern: bytes) -> re.Match[bytes]:
        """Match what follows the needle, with a pattern that can be empty."""
        found = _compiled(pattern).match(self.data, self.end)
        assert found is not None
        return found

    def may_grow(self, start: int, end: int) -> bool:
        """Return whether more input could lengthen this part of the data."""
        return not self.final and end == len(self.data) and end - start < MAX_TOKEN_BYTES


Finder = Callable[[Hit], Iterator[Span | Undecided]]

_compiled = cache(re.compile)


@cache
def finders() -> dict[bytes, Finder]:
    """Return the finder for each needle."""
    found: dict[bytes, Finder] = {b"://": _url_login, b"PRIVATE KEY": _private_key}
    for scheme in (b"Bearer ", b"bearer ", b"Basic ", b"basic ", b"Token ", b"token "):
        found[scheme] = _authorization
    for word in _LAST_WORDS:
        for spelling in (word, word.upper(), word.capitalize()):
            for after in (b"=", b":", b" =", b" :", b" ?=", b'"', b"'", b">"):
                found[spelling + after] = partial(_assignment, len(word))
    for needles, program, prefix in _ARGUMENTS:
        found |= dict.fromkeys(needles, partial(_argument, program, prefix))
    # The file is made by scripts/token_shapes.py.
    listed = json.loads(Path(__file__).with_name("tokens.json").read_bytes())["tokens"]
    for prefix, (name, punctuation, shortest, longest) in listed.items():
        alphabet = f"[A-Za-z0-9{re.escape(punctuation)}]"
        body = f"{alphabet}{{{shortest},{longest}}}(?!{alphabet})".encode()
        found[prefix.encode()] = partial(_token, name, body, may_be_words=True)
    for name, prefixes, body in _TOKENS:
        found |= dict.fromkeys(prefixes.split(), partial(_token, name, body, may_be_words=False))
    return found


def starts_word(data: bytes, at: int) -> bool:
    """Return whether a word can begin here, as it can after `\\n`, `%20` or a colour's code."""
    if not data[max(at - 1, 0) : at].isalnum():
        return True
    escape = rb"(?:\\[nrt]|%[0-9A-Fa-f]{2}|\x1b\[[\d;]*[mK]|\s-p)\Z"
    return _compiled(escape).search(data, max(at - 24, 0), at) is not None


# Vendors' tokens


_WORD = rb"[\w-]"
_PLAIN = rb"[A-Za-z0-9]"
# Tokens that tokens.json lacks, or of which it knows only some lengths: a name, its prefixes, and a
# pattern for the rest.
_TOKENS: tuple[tuple[str, bytes, bytes], ...] = (
    ("api-key", b"sk-ant- sk-proj- sk-svcacct- sk-admin- sk-or-", _WORD + b"{20,512}"),
    ("api-key", b"sk- xai- gsk_ pplx-", _PLAIN + b"{32,512}"),
    ("github-token", b"ghp_ gho_ ghu_ ghs_ ghr_", _PLAIN + b"{30,512}"),
    ("github-token", b"github_pat_", rb"\w{30,512}"),
    ("gitlab-token", b"glpat-", rb"[\w.-]{20,512}"),
    ("slack-token", b"xoxb- xoxp- xoxa- xoxs- xapp-", rb"\d" + _WORD + b"{16,512}"),
    ("stripe-key", b"sk_live_ sk_test_ rk_live_ rk_test_ whsec_", _PLAIN + b"{24,512}"),
    ("huggingface-token", b"hf_", _PLAIN + b"{34,64}"),
    ("npm-token", b"npm_", _PLAIN + b"{36,64}"),
    ("pypi-token", b"pypi-", b"Ag" + _WORD + b"{48,2048}"),
    ("aws-key", b"AKIA ASIA", rb"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("google-key", b"AIza", _WORD + rb"{35}(?![\w-])"),
    ("jwt", b".eyJ", _WORD + rb"{8,7000}+\." + _WORD + b"{16,1024}"),
)
_TOKEN_RUN = rb"[\w.+/=-]{0,%d}" % MAX_TOKEN_BYTES


def _token(name: str, body: bytes, hit: Hit, *, may_be_words: bool) -> Iterator[Span | Undecided]:
    """Find a token after its prefix. With `may_be_words`, ordinary text could have that form."""
    data, prefix = hit.data, hit.data[hit.start : hit.end]
    if (may_be_words or prefix.startswith(b"sk-")) and not starts_word(data, hit.start):
        return  # it is the end of a word such as `task-`
    previous = data[max(hit.start - 1, 0) : hit.start]
    if may_be_words and prefix.isalnum() and previous in (b"+", b"/"):
        return  # it is a piece of base64
    run = hit.following(_TOKEN_RUN)
    if hit.may_grow(*run.span()):
        yield Undecided(hit.end)
    elif (found := _compiled(body).match(data, *run.span())) and (
        not may_be_words or is_random(found[0].decode())
    ):
        yield Span(*found.span(), name)


# Logins and assignments


_LAST_WORDS = b"key key_base token secret password passwd pass pwd salt auth".split()
_MIN_GENERIC_LENGTH, _MIN_PASSWORD_LENGTH = 16, 8
_URL_USER = rb"""([^\s/:@"'`\\\[]{0,128})(?::(?!\d+,)([^\s/"'`\\]{0,512}))?"""
_ASSIGNED = (
    rb"""["']?[ \t]{0,8}(?:=>|[:?]=|[=:>])[ \t]{0,8}"""
    rb"""(?:\\?["']([^\s"'\\]{0,%d})|([^\s"'`\\,;&<>)}\]]{0,%d}))""" % ((MAX_TOKEN_BYTES,) * 2)
)
# Passwords among a program's arguments: the needles, what must come before them on the line, and
# what stands between a needle and the password.
_ARGUMENTS: tuple[tuple[tuple[bytes, ...], bytes, bytes], ...] = (
    ((b"--password ", b"--password=", b"--requirepass ", b"sshpass -p "), b"", b""),
    ((b" -p",), rb"\b(?:mysql|mariadb)", b""),
    ((b" -u ", b" --user "), rb"\bcurl ", rb"[^:]*:"),
    ((b"jdbc:oracle:",), b"", rb"\w+:\w+/"),
)


def _url_login(hit: Hit) -> Iterator[Span | Undecided]:
    """Find the password in `://user:password@`, or the token in `://token@`."""
    login = hit.following(_URL_USER)
    if hit.may_grow(*login.span()):
        yield Undecided(hit.end)
    elif login[2] is not None:
        password = login[2].rpartition(b"@")[0]
        if not is_harmless(text := _text(password)):
            start = login.start(2)
            yield Span(start, start + len(password), "password", is_random(text), generic=True)
    elif hit.data.startswith(b"@", login.end()) and _is_generated(login[1]):
        yield Span(login.start(1), login.end(1), "token", generic=True)


def _authorization(hit: Hit) -> Iterator[Span | Undecided]:
    """Find the value of a header such as `Authorization: Basic …`."""
    before = hit.data[max(hit.start - 32, 0) : hit.start].lower()
    is_header = b"authorization" in before
    if not is_header and hit.data[hit.start : hit.end] != b"Bearer ":
        return
    value = hit.following(_TOKEN_RUN)
    if hit.may_grow(*value.span()):
        yield Undecided(hit.end)
    elif _is_generated(value[0]) or (is_header and is_random(_text(value[0]))):
        yield Span(value.start(), value.end(), "authorization", generic=True)


def _argument(program: bytes, prefix: bytes, hit: Hit) -> Iterator[Span | Undecided]:
    """Find a password in a command line, as in `curl -u user:password`."""
    line = hit.data[max(hit.start - LOOK_BACK, 0) : hit.start].rpartition(b"\n")[2]
    if not _compiled(program).search(line):
        return
    word = hit.following(rb"""["']?([^\s"'`\\;&|)]{0,512})""")
    if hit.may_grow(*word.span()):
        yield Undecided(hit.end)
    elif (
        found := _compiled(prefix + rb"(.+?)(?:@[\w./-]+:\d.*)?\Z").match(hit.data, *word.span(1))
    ) and _is_chosen_password(found[1]):
        yield Span(*found.span(1), "password", _is_generated(found[1]), generic=True)


def _assignment(word_length: int, hit: Hit) -> Iterator[Span | Undecided]:
    """Find a value that is given to a secret's name, as in `api_key = "…"`.

    Code is full of such assignments, so the value must look generated. After a name in capitals,
    as environment variables have, it need only look like a password.
    """
    data, name_end = hit.data, hit.start + word_length
    if (value := _compiled(_ASSIGNED).match(data, name_end)) is None:
        return
    start, end = value.span(1 if value[2] is None else 2)
    may_grow = hit.may_grow(start, end)
    if end - start < _MIN_PASSWORD_LENGTH and not may_grow:
        return
    found = _compiled(rb"(?:(?<=\\n)|(?<![\w\\]))\w*\Z").search(
        data, max(name_end - 64, 0), name_end
    )
    name = found[0].decode() if found else ""
    if not (kind_of_name(name) is NameKind.SECRET or name == "_auth"):
        return
    if may_grow:
        yield Undecided(start)
    elif b"(" in (value[2] or b""):  # it is code
        return
    elif _is_generated(data[start:end]):
        yield Span(start, end, name_for_mark(name), generic=True)
    elif _names_a_real_variable(name) and _is_chosen_password(data[start:end]):
        yield Span(start, end, name_for_mark(name), hashed=False, generic=True)


def _names_a_real_variable(name: str) -> bool:
    return name.isupper() and not re.search(r"(?:^|_)(?:TEST|FAKE|DUMMY|EXAMPLE|MOCK)_", name)


def _is_chosen_password(data: bytes) -> bool:
    """Return whether this looks like a password that a person chose, and not like code."""
    text = _text(data)
    code = r"[\[{<]|\.\*|^(?:[$-]|0x|\w+(?:\.[A-Za-z_]\w*)+$)"
    is_code = re.search(code, text) or (is_identifier(text) and not text.isalnum())
    is_likely = len(text) >= _MIN_PASSWORD_LENGTH and is_like_a_password(text)
    is_sample = re.fullmatch(r"(?i)(?:example|sample|test|dummy|secret|password)+\d+", text)
    return is_likely and not (is_code or is_sample or is_harmless(text))


def _is_generated(data: bytes) -> bool:
    text = _text(data)
    return len(text) >= _MIN_GENERIC_LENGTH and is_random(text) and not is_harmless(text)


def _text(data: bytes) -> str:
    return data.decode(errors="replace")


# Private keys


_MAX_KEY_LINE_GAP = 256  # room for line numbers, paths and the headers of a PGP key
_KEY_EDGE = rb"-----(BEGIN|END) [A-Z0-9 ]{0,12}PRIVATE KEY(?: BLOCK)?-----"
# The `n` of an escaped line break is not part of the line that follows it.
_KEY_LINE = rb"-----(?:END|BEGIN)|(?<!\\)([A-Za-z0-9+/]{32,}+={0,2})"
_KEY_LAST_LINE = (
    rb"(?:(?<=\\n)|(?<![\\A-Za-z0-9+/]))([A-Za-z0-9+/]{2,31}+={0,2})"
    rb"""["',+ ]*+(?:\r?\n|\\[rn](?:.{0,12}\n)?)(?:=\S{4}\s+)?[^\n]*\Z"""
)
_BASE64_BYTES = bytes(byte for byte in range(128) if chr(byte).isalnum() or chr(byte) in "+/=")


def _private_key(hit: Hit) -> Iterator[Span | Undecided]:
    """Yield each line of a key as a secret of its own, so that the text between them stays."""
    if edge := _compiled(_KEY_EDGE).search(hit.data, max(hit.start - 23, 0), hit.end + 11):
        yield from _lines_after(hit, edge) if edge[1] == b"BEGIN" else _lines_before(hit, edge)


def _lines_after(hit: Hit, header: re.Match[bytes]) -> Iterator[Span | Undecided]:
    """Find the lines of a key from its header on, until its footer or a long gap."""
    data, position, limit = hit.data, header.end(), header.end() + MAX_KEY_BYTES
    spans: list[Span] = []
    while (line := _compiled(_KEY_LINE).search(data, position, limit)) and (
        line.start() - position <= _MAX_KEY_LINE_GAP
    ):
        if line[1] is None:
            last = spans and _compiled(_KEY_LAST_LINE).search(data, position, line.start())
            yield from spans
            if last:
                yield Span(last.start(1), last.end(1), "private-key", header=header.start())
            return
        spans.append(Span(line.start(), line.end(), "private-key", header=header.start()))
        position = line.end()
    if hit.final or len(data) >= min(limit, position + _MAX_KEY_LINE_GAP + 32):
        yield from spans
    else:
        unfinished_line = len(data) - 32 + len(data[-32:].rstrip(_BASE64_BYTES))
        yield Undecided(spans[0].start if spans else unfinished_line, header.start())


def _lines_before(hit: Hit, footer: re.Match[bytes]) -> Iterator[Span]:
    """Find the end of a key whose start is missing, as `tail` prints it."""
    data, position = hit.data, footer.start()
    start = max(data.rfind(b"PRIVATE KEY", 0, position), position - MAX_KEY_BYTES, 0)
    lines = list(_compiled(_KEY_LINE).finditer(data, start, position))
    for line in reversed(lines):
        if position - line.end() > _MAX_KEY_LINE_GAP or not is_random(line[0].decode()):
            break
        if line is lines[-1] and (
            last := _compiled(_KEY_LAST_LINE).search(data, line.end(), position)
        ):
            yield Span(last.start(1), last.end(1), "private-key")
        yield Span(line.start(), line.end(), "private-key")
        position = line.start()
