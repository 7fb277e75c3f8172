"""Writes a value into shell text, so that the shell takes it as data and changes none of it."""

import re
import shlex

from tree_sitter import Node

from redea.policy.shell import syntax
from redea.redaction.marks import MARK

_PLAIN = r"[\w.+/=:@,-]*"
# Any other program may give the value's characters a meaning of its own, as sed and printf do.
_TAKE_TEXT_AS_IT_IS = ("cat", "tee", "echo")


def quote_at(script: str, offset: int, value: str) -> str | None:
    """Return what to write for the mark at this offset, or None if no quoting is sure to work."""
    if re.fullmatch(_PLAIN, value, re.ASCII):
        return value
    # A mark's brackets and `#` would mislead the parser.
    plain = re.sub(MARK, lambda mark: "x" * len(mark[0]), script)
    source, start = plain.encode(errors="replace"), len(plain[:offset].encode(errors="replace"))
    try:
        root, is_sound = syntax.parse_checked(syntax.BoundedParser(), source)
    except syntax.TooLarge:
        return None
    node = root.descendant_for_byte_range(start, start + 1)
    if node is None or not is_sound or root.text != source.lstrip():
        return None
    path = [node]  # up to the command that the value is given to
    while path[-1].parent and path[-1].type not in ("command", "redirected_statement"):
        path.append(path[-1].parent)
    kinds = {step.type: step for step in path}
    if "expansion" in kinds or "ansi_c_string" in kinds:
        return None
    if "variable_assignment" not in kinds and _program(path[-1]) not in _TAKE_TEXT_AS_IT_IS:
        return None
    if "heredoc_body" in kinds:
        _, expands = syntax.delimiter(kinds["heredoc_redirect"])
        return re.sub(r"[\\$`]", r"\\\g<0>", value) if expands else value
    if "raw_string" in kinds:
        return value.replace("'", r"'\''")
    if "string" in kinds:
        return re.sub(r'[\\$`"]', r"\\\g<0>", value)
    return shlex.quote(value)


def _program(statement: Node) -> str:
    """Return the name of a statement's last command, which is the one that it redirects."""
    while statement.type in ("redirected_statement", "list", "pipeline"):
        body = statement.child_by_field_name("body")
        statement = body or statement.named_children[-1]
    name = statement.child_by_field_name("name")
    return syntax.text(name) if name else ""
