"""Writes commands.md and settings.md in docs/reference from their declarations."""

import argparse
import re
from pathlib import Path

import msgspec

from redea.cli.command import SETTING_FLAGS
from redea.cli.table import COMMANDS, load_command
from redea.config.loading import REGISTRY
from redea.settings.declare import always, never
from redea.settings.layers import choices

DOCS = Path(__file__).parents[1] / "docs/reference"
MARK = "<!-- The rest is written by scripts/reference.py. -->\n"


def cell(text: str) -> str:
    # Inside a code span, a backslash before a star would be shown.
    text = re.sub(r"`[^`]*`|\*", lambda found: "\\*" if found[0] == "*" else found[0], text)
    return text.replace("|", "\\|").replace("%%", "%")


def settings() -> str:
    rows = ["| Key | Default | Project | Meaning |", "|---|---|---|---|"]
    for key, setting in sorted(REGISTRY.items()):
        default = msgspec.json.encode(setting.default).decode()
        project = "tighten" if setting.accumulates or setting.guard not in (always, never) else ""
        project = project or ("yes" if setting.guard is always else "no")
        notes = [cell(setting.description)]
        notes += [f"One of {', '.join(found)}."] if (found := choices(setting)) else []
        notes += [f"Flag: `{setting.flag}`."] if setting.flag else []
        notes += [f"Variable: `{setting.env}`."] if setting.env else []
        shown = "" if default in ("null", "[]", "{}", '""') else f"`{default}`"
        rows.append(f"| `{key}` | {shown} | {project} | {' '.join(notes)} |")
    return "\n".join(rows)


def parser_of(name: str) -> argparse.ArgumentParser:
    return load_command(name).parser()


def describe(name: str) -> str:
    parser, summary = parser_of(name), COMMANDS[name][1]
    shared = {names[0] for names, _ in SETTING_FLAGS}
    lines, words = [], [f"redea {name}"]
    for action in parser._actions:
        flags = action.option_strings
        if {"-h", "--set", *shared} & set(flags) or action.help == argparse.SUPPRESS:
            continue
        value = action.metavar or "|".join(action.choices or [action.dest.upper()])
        spelling = " ".join([", ".join(flags), value if action.nargs != 0 else ""]).strip()
        if not flags:
            words.append(spelling if action.nargs is None else f"[{spelling}]")
        lines.append(f"- `{spelling}`: {action.help}" if action.help else f"- `{spelling}`")
    takes = any(shared & set(action.option_strings) for action in parser._actions)
    more = " It also takes the flags of the [settings](settings.md)." if takes else ""
    return "\n".join([f"### `{' '.join(words)}`\n\n{summary}.{more}\n", *lines]).strip()


def pages() -> dict[Path, str]:
    commands = "\n\n".join(map(describe, COMMANDS))
    bodies = {DOCS / "settings.md": settings(), DOCS / "commands.md": commands}
    return {
        path: f"{path.read_text().partition(MARK)[0]}{MARK}\n{body}\n"
        for path, body in bodies.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
