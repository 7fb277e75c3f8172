"""Makes src/redea/redaction/tokens.json from the rules of Gitleaks, which is MIT-licensed.

    python scripts/token_shapes.py path/to/gitleaks/config/gitleaks.toml

It takes the rules for tokens that begin with a fixed prefix. Of each it keeps the prefix, and the
punctuation and length of the rest, which is all that a stream can be searched for quickly.
"""

import json
import re
import sys
import tomllib
from pathlib import Path
from re import _constants as op
from re import _parser

OUTPUT = Path(__file__).parent.parent / "src/redea/redaction/tokens.json"
SOURCE = "https://github.com/gitleaks/gitleaks, config/gitleaks.toml (MIT licence)"
PUNCTUATION = "_-.+/="
TERMINATOR = r"""(?:[\x60'"\s;]|\\[nr]|$)"""
SHORTEST_REST = 16
UNBOUNDED = 4096


def prefixes(items):
    """Yield (prefix, remaining items) for each fixed text that a parsed pattern can begin with."""
    if not items:
        yield "", []
        return
    (kind, value), *rest = items
    if kind is op.AT:
        yield from prefixes(rest)
    elif kind is op.SUBPATTERN:
        yield from prefixes([*value[3], *rest])
    elif kind is op.BRANCH:
        for choice in value[1]:
            yield from prefixes([*choice, *rest])
    elif kind is op.LITERAL or (kind is op.IN and all(k is op.LITERAL for k, _ in value)):
        for code in [value] if kind is op.LITERAL else [code for _, code in value]:
            yield from ((chr(code) + text, left) for text, left in prefixes(rest))
    else:
        yield "", items


def characters(item):
    """Yield the punctuation that a parsed pattern, or a part of one, can match."""
    match item:
        case (op.LITERAL, int(code)):
            yield chr(code)
        case (op.CATEGORY, op.CATEGORY_WORD):
            yield "_"
        case tuple() | list() | _parser.SubPattern():
            for part in item:
                yield from characters(part)


def shapes(rule):
    # Go allows a flag in the middle of a pattern, and case does not change the shape.
    pattern = rule.get("regex", "").removesuffix(TERMINATOR).replace("(?i)", "")
    parsed = _parser.parse(pattern.replace(r"\z", r"\Z").replace("[[:alnum:]]", "[A-Za-z0-9]"))
    for prefix, rest in prefixes(list(parsed)):
        shortest, longest = _parser.SubPattern(parsed.state, rest).getwidth()
        found = {c for c in characters(rest) if not c.isalnum()}
        distinctive = len(prefix) >= 4 or re.fullmatch(r"\w\w[_.-]", prefix)
        if distinctive and shortest >= SHORTEST_REST and found <= set(PUNCTUATION):
            yield prefix, "".join(sorted(found)), shortest, min(longest, UNBOUNDED)


def main(path):
    tokens = {}
    for rule in tomllib.loads(Path(path).read_text())["rules"]:
        if re.search(r"public|-id$|jwt", rule["id"]):
            continue
        for prefix, punctuation, shortest, longest in shapes(rule):
            name, more, low, high = tokens.get(prefix, (rule["id"], "", shortest, longest))
            both = "".join(sorted({*punctuation, *more}))
            tokens[prefix] = name, both, min(low, shortest), max(high, longest)
    rows = ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(tokens.items()))
    columns = "prefix: [name, punctuation of the rest, its least length, its greatest]"
    head = f'  "source": {json.dumps(SOURCE)},\n  "columns": {json.dumps(columns)}'
    OUTPUT.write_text(f'{{\n{head},\n  "tokens": {{\n{rows}\n  }}\n}}\n')


if __name__ == "__main__":
    main(sys.argv[1])
