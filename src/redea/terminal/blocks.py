"""What finished things look like."""

from collections.abc import Sequence

from msgspec import json
from rich.text import Text

from redea.session import events as e
from redea.session.facts import Planned, Todo
from redea.terminal import markdown
from redea.terminal.code import Highlighter, diff_rows, is_diff
from redea.terminal.rows import ACCENT, Rows, cut, hung, indented, plain
from redea.text import count
from redea.views.calls import diff_of

_OUTPUT_LINES = 5
_DIFF_ROWS = 30
_PROMPT_LINES = 30
_MARKS = {"ok": "green", "error": "red"}
_TODOS = {"open": ("☐", ""), "doing": ("◐", f"bold {ACCENT}"), "done": ("☑", "dim")}


def said(event: e.UserMessage, width: int) -> Rows:
    lines = event.text.strip("\n").split("\n")
    text = plain("\n".join(lines[:_PROMPT_LINES])[:10_000], "bold")
    if len(text) < len(event.text.strip("\n")) and (lines[_PROMPT_LINES:] or len(text) >= 10_000):
        text += plain(f"\n… {count(len(lines), 'line')} in all", "dim")
    if event.images:
        text += plain(f" [{count(len(event.images), 'image')}]", "dim")
    return hung(text, width, plain("❯ ", f"bold {ACCENT}"))


def note(text: str, style: str, width: int) -> Rows:
    return hung(plain(text, style), width, "  ")


def heading(summary: str, mark: Text, width: int, most: int = 2) -> Rows:
    name, _, rest = summary.partition(" ")
    title = name.capitalize() if name.isalpha() else name
    text = Text.assemble(plain(title, "bold"), plain("" if name == "todo" else f" {rest}"))
    return hung(cut(text, most * (width - 2)), width, mark)


def beneath(rows: Rows) -> Rows:
    return indented(rows, plain("  └ ", "dim"), "    ")


def todos(items: Sequence[Todo], width: int) -> Rows:
    marked = ((item.text, *_TODOS[item.status]) for item in items)
    return [r for text, m, s in marked for r in hung(plain(text, s), width, plain(f"{m} ", s))]


def more(hidden: int) -> Text:
    return plain(f"… {count(hidden, 'more line')} (ctrl-o shows all)", "dim italic")


def result(event: e.ToolResult, summary: str, width: int, *, diff: bool) -> tuple[Rows, bool]:
    """A call and its outcome, and whether some of that was left out."""
    rows = heading(summary, plain("● ", _MARKS.get(event.status, "yellow")), width)
    width -= 4
    if plan := next((fact for fact in event.facts if isinstance(fact, Planned)), None):
        return rows + beneath(todos(plan.items, width)), False
    lines = event.text.rstrip().split("\n") if event.text.strip() else ["(no output)"]
    if event.name == "read" and event.status == "ok" and len(lines) > 1:
        return rows + beneath([plain(count(len(lines), "line"), "dim")]), True
    body, folded = output(lines, width, "" if event.status == "ok" else event.status)
    if diff and (patch := diff_of(event)):
        changes = diff_rows(patch, width, names=patch.count("\n+++ ") > 1)
        hidden = len(changes) - _DIFF_ROWS
        body += [*changes[:_DIFF_ROWS], more(hidden)] if hidden > 1 else changes
        body += [plain("… /diff shows the rest", "dim italic")] * ("cut" in (event.view or {}))
        folded = folded or hidden > 1
    return rows + beneath(body), folded


def output(lines: list[str], width: int, status: str = "") -> tuple[Rows, bool]:
    if status and len(lines) <= 2 and sum(map(len, lines)) < 600:  # the reason must be readable
        return hung(plain("\n".join(lines), _MARKS.get(status, "yellow")), width), False
    hidden = len(lines) - _OUTPUT_LINES
    shown = [lines[0], *lines[1 - _OUTPUT_LINES :]] if hidden > 1 else lines
    rows = [cut(plain(line[: 2 * width], "dim"), width) for line in shown]
    if hidden > 1:
        rows.insert(1, more(hidden))
    return rows, hidden > 1 or any(len(line) > width for line in shown)


def whole(event: e.ToolResult, summary: str, width: int) -> Rows:
    rows = hung(plain(event.text.rstrip()), width - 4)
    if patch := diff_of(event):
        rows += diff_rows(patch, width - 4)
    elif event.view:
        rows += hung(plain(json.format(json.encode(event.view)).decode(), "dim"), width - 4)
    return heading(summary, plain("● ", "dim"), width) + beneath(rows)


def request(event: e.ApprovalRequested, width: int) -> Rows:
    """All of what is to be decided. It goes into the scrollback, so no length is a problem."""
    mark, preview = plain("? ", "bold yellow"), event.preview.rstrip("\n")
    if event.name == "ask":
        return hung(plain(preview, "bold"), width, mark)
    rows, width = heading(event.summary, mark, width), width - 4
    if event.name == "director":  # most often about the reply that stands just above
        body = markdown.render(preview, width)
    elif event.name in ("write", "edit", "apply_patch") and is_diff(preview):
        body = diff_rows(preview, width)
    elif preview and not rows[0].plain.endswith(f" {preview}"):
        colours = Highlighter("bash" if event.name == "bash" else "")
        body = [row for line in preview.split("\n") for row in hung(colours.line(line), width)]
    else:
        body = []
    return rows + indented(body, plain("  │ ", "yellow"), plain("  │ ", "yellow"))
