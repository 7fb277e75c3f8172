"""Tells the model which errors its change to a file introduced.

A syntax check comes first, and needs nothing installed. If the file parses, a language server in
the sandbox checks it too. A step waits only briefly for that, and a late answer is reported with
the next change.
"""

import ast
import json
import posixpath
import re
import sys
import tomllib
import warnings
from collections.abc import Callable, Sequence
from xml.parsers import expat

from redea.errors import RedeaError
from redea.nested import parse_loose_json, parse_toml, without_comments, yaml_events
from redea.text import abridged
from redea.tools.contract import Context
from redea.tools.language_servers import Finding, Revision, ServerPool
from redea.tools.lsp import Problem

_MAX_REPORTED = 8
_MAX_MESSAGE_CHARACTERS = 240
WAIT_SECONDS = 0.9  # how long a step waits for language servers
_MAX_PARSED_CHARACTERS = 400_000  # a syntax tree takes a hundred times the memory of its source
_JSON_WITH_COMMENTS = r"(^|/)(\.vscode|\.devcontainer|\.zed)/|(^|/)([tj]sconfig|\.)[^/]*$"


async def report(
    ctx: Context, revisions: Sequence[Revision], name: Callable[[str], str]
) -> list[str]:
    """Return the lines that list the new problems. `name` formats a path for the model."""
    findings, parsable = [], []
    for revision in revisions:
        path, before, after = revision
        if after is not None and (problem := _new_syntax_error(path, before, after)):
            findings.append(Finding(path, [problem._replace(message=f"syntax: {problem.message}")]))
        else:
            parsable.append(revision)
    try:
        findings += await ctx.shared(ServerPool).check(parsable, WAIT_SECONDS)
    except RedeaError as error:  # the change itself has been made, and must be reported as made
        return [f"(The change could not be checked: {error})"]
    lines = []
    for late, title in ((False, "New problems:"), (True, "An earlier change had these problems:")):
        found = [
            f"{name(finding.path)}:{line}: {_brief(ctx.redactor.text(message))}"
            for finding in findings
            if finding.late == late
            for line, message in finding.problems
        ]
        if found:
            lines += [title, *abridged(found, _MAX_REPORTED)]
    return lines


def _brief(message: str) -> str:
    return " ".join(message.split())[:_MAX_MESSAGE_CHARACTERS]


def _new_syntax_error(path: str, before: str | None, after: str) -> Problem | None:
    """Return the first syntax error of the new text, unless the old text had the same."""
    problem = check_syntax(path, after)
    if problem and before is not None:
        earlier = check_syntax(path, before)
        if earlier and _without_numbers(earlier) == _without_numbers(problem):
            return None
    return problem


def check_syntax(path: str, text: str) -> Problem | None:
    """Return the first syntax error, if the file's type has a parser. Nothing is run or loaded."""
    checker = _CHECKERS.get(posixpath.splitext(path)[1].lower())
    if checker is _json and re.search(_JSON_WITH_COMMENTS, path):
        text = without_comments(text)
    if checker is None or not text.strip() or len(text) > _MAX_PARSED_CHARACTERS:
        return None
    try:
        return checker(text)
    except (RecursionError, MemoryError, ValueError):  # too deep, or a number too long, to tell
        return None


def _without_numbers(problem: Problem) -> str:
    return re.sub(r"\d+", "", problem.message)


def _python(text: str) -> Problem | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError as error:
        # The project may be written for a later Python than the one that redea runs on.
        version = "{}.{}".format(*sys.version_info)
        return Problem(error.lineno or 1, f"{error.msg} (as Python {version})")
    return None


def _json(text: str) -> Problem | None:
    try:
        parse_loose_json(text)
    except json.JSONDecodeError as error:
        return Problem(error.lineno, f"{error.msg} (column {error.colno})")
    return None


def _toml(text: str) -> Problem | None:
    try:
        parse_toml(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", place)
        return Problem(int(line[1]) if line else text.rstrip().count("\n") + 1, message)
    return None


def _yaml(text: str) -> Problem | None:
    if re.search(r"(?<!\$)\{\{|\{%|<%", text):  # a template, which is YAML only once rendered
        return None
    import yaml  # heavy

    try:
        for _ in yaml_events(text):
            pass
    except yaml.MarkedYAMLError as error:
        return Problem(error.problem_mark.line + 1 if error.problem_mark else 1, str(error.problem))
    except yaml.YAMLError as error:
        return Problem(1, str(error).partition("\n")[0])
    return None


def _xml(text: str) -> Problem | None:
    parser = expat.ParserCreate()
    parser.DefaultHandler = lambda data: None  # which also turns off the expansion of entities
    try:
        parser.Parse(text, True)
    except expat.ExpatError as error:
        return Problem(error.lineno, expat.errors.messages[error.code])
    return None


_CHECKERS: dict[str, Callable[[str], Problem | None]] = {
    **dict.fromkeys([".py", ".pyi"], _python),
    **dict.fromkeys([".json", ".ipynb"], _json),
    **dict.fromkeys([".yaml", ".yml"], _yaml),
    **dict.fromkeys([".xml", ".svg", ".csproj"], _xml),
    ".jsonc": lambda text: _json(without_comments(text)),
    ".toml": _toml,
}
