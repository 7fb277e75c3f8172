"""Reads the names and values in .env files, shell scripts, INI, TOML, YAML, JSON, XML and code.

One lenient reader serves them all. A parser would drop comments and whatever follows a mistake, and
a secret must be hidden even where no program can load it.
"""

import re
from collections.abc import Iterator

from msgspec import Struct

_NAME = r"""(?amx)
    (?<![\w.-]) (?<!://) (?P<open>["']?) (?P<name>[A-Za-z_][\w.-]{0,127}+) (?P<close>["']?)
    (?: \]? [ \t]*+ (?P<sign> => | := | :- | =(?!=) | :(?!//|\?) )
        (?: [ \t]*+ [>|][+-]? \n )?   # YAML's value may be on the next line
      | (?<=["']) , (?=[ \t]*+["'])   # define('NAME', 'value')
      | (?P<tag>>)                    # <name>value</name>
      | \s++ value [=:]               # key="name" value="value", and the same in Kubernetes
    ) [ \t]*+
  | # Only a space comes before the value in csh, fish, Dockerfiles and .netrc.
    (?: \bsetenv | \bset[ ]-\w+ | \bENV
      | \b(?:machine|login)[ \t]+\S+(?=[ \t]+password) | ^(?=[ \t]*password[ \t]+\S+$)
    ) [ \t]*+ (?P<spaced>\w++) [ \t]++ (?![=:])
"""
_QUOTED = r"""(?s)[rb]?("{3}|'{3}|["'`])((?:(?!\1)[^\\]|\\.)*+)\1"""
# What may come before the first name on a line, beginning with a misread byte order mark.
_LINE_START = (
    r"[^\x00-\x7f]{0,3}[ \t]*(?:[#;-]+|//|rem\b)?[ \t]*"
    r"(?:\$env:|(?:export|set|declare|typeset|readonly)(?: -\w+)* +)?"
)
_NEXT_IN_CONNECTION_STRING = r";(?=[A-Za-z][\w ]+=)"
_COMMENT_OR_NEXT_ASSIGNMENT = (
    rf"(?:^|\s)#|\s;|;?\s(?:&&\s*)?(?:export\s+)?[A-Z_][A-Z_\d]*=|{_NEXT_IN_CONNECTION_STRING}"
)
_MAX_VALUE_LENGTH = 8192


class Assignment(Struct, frozen=True):
    name: str
    value: str
    in_prose: bool  # it may only be a comment's `Password: at least eight letters`


def assignments(text: str, *, only_quoted: bool = False) -> Iterator[Assignment]:
    """Yield all that looks like an assignment, also within comments and other values."""
    opening_quote = re.compile(r"""[rb]?["'`]""")
    for found in re.finditer(_NAME, text):
        if only_quoted and not (found["open"] or opening_quote.match(text, found.end())):
            continue  # as most of a program's are, for which the work below is too slow
        lead = text[max(found.start() - 80, 0) : found.start()].rpartition("\n")[2]
        starts_line = bool(found["sign"] and re.fullmatch(_LINE_START, lead))
        is_comment = lead.lstrip().startswith(("#", ";", "//"))
        in_prose = is_comment and not (starts_line and found["sign"] == "=")
        rest = text[found.end() : found.end() + _MAX_VALUE_LENGTH]
        value, is_quoted = _value(found, rest, fills_line=starts_line and not in_prose)
        if is_quoted or not only_quoted:
            yield Assignment(found["name"] or found["spaced"], value.strip(), in_prose)


def _value(name: re.Match[str], rest: str, *, fills_line: bool) -> tuple[str, bool]:
    """Return the value at the start of `rest`, and whether it is in quotes."""
    line = rest.partition("\n")[0]
    if quoted := re.match(_QUOTED, rest):
        # After a missing quote, or `"C:\data\"`, it has run on into the next setting.
        has_run_on = re.search(r"\n[^\n]*\w ?=(?:[^\n=]|\Z)", quoted[2])
        return (line.strip("\"'` ") if has_run_on else quoted[2]), True
    if name["open"] and not name["close"]:  # as in "NAME=value"
        return re.split(f"{name['open']}|{_NEXT_IN_CONNECTION_STRING}", line)[0], True
    if name["tag"]:
        return line.partition("<")[0], False
    if fills_line:
        return re.split(_COMMENT_OR_NEXT_ASSIGNMENT, line)[0].lstrip("\"'"), False
    return re.split(r"""[\s;&"'}]|,\s""", line)[0], False
