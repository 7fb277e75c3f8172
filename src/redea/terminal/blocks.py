"""Draws messages, results, requests and the status lines as rows."""

import os
import time
from collections.abc import Sequence

from msgspec import json
from rich.text import Text

from redea import __version__
from redea.session import events as e
from redea.session.changes import Planned, Todo
from redea.terminal import markup
from redea.terminal.diffs import diff_rows, is_diff
from redea.terminal.markup import Highlighter
from redea.terminal.rows import ACCENT, Rows, cut, hung, indented, plain, spread
from redea.text import count, dollars, duration, one_line
from redea.views.status import Status
from redea.views.transcript import diff_of

_OUTPUT_LINES = 5
_DIFF_ROWS = 30
_PROMPT_LINES, _PROMPT_LENGTH = 30, 10_000
_MARKS = {"ok": "green", "error": "red"}
_TODOS = {"open": ("☐", ""), "doing": ("◐", f"bold {ACCENT}"), "done": ("☑", "dim")}


def user_message(event: e.UserMessage, width: int) -> Rows:
    whole = event.text.strip("\n")
    lines = whole.split("\n")
    shown = "\n".join(lines[:_PROMPT_LINES])[:_PROMPT_LENGTH]
    text = plain(shown, "bold")
    if shown != whole:
        text += plain(f"\n… {count(len(lines), 'line')} in all", "dim")
    if event.images:
        text += plain(f" [{count(len(event.images), 'image')}]", "dim")
    return hung(text, width, plain("❯ ", f"bold {ACCENT}"))


def note(text: str, style: str, width: int) -> Rows:
    return hung(plain(text, style), width, "  ")


def heading(summary: str, mark: Text, width: int, max_rows: int = 2) -> Rows:
    """A call's title, on at most `max_rows` rows."""
    name, _, rest = summary.partition(" ")
    title = name.capitalize() if name.isalpha() else name
    text = Text.assemble(plain(title, "bold"), plain("" if name == "todo" else f" {rest}"))
    return hung(cut(text, max_rows * (width - 2)), width, mark)


def beneath(rows: Rows) -> Rows:
    """Rows indented under a heading."""
    return indented(rows, plain("  └ ", "dim"), "    ")


def todos(items: Sequence[Todo], width: int) -> Rows:
    marked = ((item.text, *_TODOS[item.status]) for item in items)
    return [r for text, m, s in marked for r in hung(plain(text, s), width, plain(f"{m} ", s))]


def _more_lines(hidden: int) -> Text:
    return plain(f"… {count(hidden, 'more line')} (ctrl-o shows all)", "dim italic")


def result(event: e.ToolResult, summary: str, width: int, *, diff: bool) -> tuple[Rows, bool]:
    """A call and its outcome, and whether some of that was left out. `diff` adds its patch."""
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
        body += [*changes[:_DIFF_ROWS], _more_lines(hidden)] if hidden > 1 else changes
        if "cut" in (event.view or {}):
            body.append(plain("… /diff shows the rest", "dim italic"))
        folded = folded or hidden > 1
    return rows + beneath(body), folded


def output(lines: list[str], width: int, status: str = "") -> tuple[Rows, bool]:
    """The first line and the last few, and whether any were left out."""
    if status and len(lines) <= 2 and sum(map(len, lines)) < 600:  # the reason must be readable
        return hung(plain("\n".join(lines), _MARKS.get(status, "yellow")), width), False
    hidden = len(lines) - _OUTPUT_LINES
    shown = [lines[0], *lines[1 - _OUTPUT_LINES :]] if hidden > 1 else lines
    rows = [cut(plain(line[: 2 * width], "dim"), width) for line in shown]
    if hidden > 1:
        rows.insert(1, _more_lines(hidden))
    return rows, hidden > 1 or any(len(line) > width for line in shown)


def full_result(event: e.ToolResult, summary: str, width: int) -> Rows:
    """A result with nothing left out."""
    rows = hung(plain(event.text.rstrip()), width - 4)
    if patch := diff_of(event):
        rows += diff_rows(patch, width - 4)
    elif event.view:
        rows += hung(plain(json.format(json.encode(event.view)).decode(), "dim"), width - 4)
    return heading(summary, plain("● ", "dim"), width) + beneath(rows)


def request(event: e.ApprovalRequested, width: int) -> Rows:
    """All that a request is about. It goes into the scrollback, so it is never cut."""
    mark, preview = plain("? ", "bold yellow"), event.preview.rstrip("\n")
    if event.name == "ask":
        return hung(plain(preview, "bold"), width, mark)
    rows, width = heading(event.summary, mark, width), width - 4
    if event.name == "director":  # most often about the reply that stands just above
        body = markup.render(preview, width)
    elif event.name in ("write", "edit", "apply_patch") and is_diff(preview):
        body = diff_rows(preview, width)
    elif preview and not rows[0].plain.endswith(f" {preview}"):
        colours = Highlighter("bash" if event.name == "bash" else "")
        body = [row for line in preview.split("\n") for row in hung(colours.line(line), width)]
    else:
        body = []
    return rows + indented(body, plain("  │ ", "yellow"), plain("  │ ", "yellow"))


_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODE_STYLES = {"auto": "green", "ask": "yellow", "plan": ACCENT, "read-only": "blue"}


def spinner() -> str:
    return _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]


def _with_tilde(path: str) -> str:
    """A path with the home folder as `~`."""
    home = os.path.expanduser("~")
    return f"~{path[len(home) :]}" if f"{path}/".startswith(f"{home}/") else path


def banner(status: Status, width: int) -> Rows:
    boxed = status.sandbox != "none"
    box = plain(f"{status.sandbox} sandbox", "dim") if boxed else plain("no sandbox", "yellow")
    rows = [
        plain("redea ", f"bold {ACCENT}") + plain(__version__, "dim"),
        plain(f"{status.model or 'No model yet'} · ", "dim") + box,
        plain("a copy of " * status.isolated + _with_tilde(status.workspace), "dim"),
    ]
    return [cut(plain("▌ ", ACCENT) + row, width) for row in rows]


def activity(status: Status, note: str, seconds: float, width: int) -> Text:
    """The line with the spinner, which says what is being waited for."""
    doing = next((todo.text for todo in status.todos if todo.status == "doing"), "")
    label = plain(one_line(note or doing or "Working", 200), ACCENT)
    clock = plain(f"  {duration(int(seconds))} · esc to interrupt", "dim")
    if status.can_background and not status.watching:
        clock += plain(" · ctrl-b to background · ctrl-o for its output", "dim")
    label = cut(label, max(width - len(clock) - 2, 20))  # the keys matter more than its end
    return cut(plain(f"{spinner()} ", ACCENT) + label + clock, width)


def footer(status: Status, mode: str, cache_hits: float | None, width: int) -> Text:
    """The line under the input: the mode, the model, the context in use and the cost."""
    left = plain(f"  {mode} mode", _MODE_STYLES.get(mode, ""))
    used = status.tokens / status.window
    jobs = sum(not job.ending for job in status.jobs)
    model = plain(status.model.partition("/")[2], "dim")
    # In a narrow window, the last of these is dropped first.
    facts = [
        plain(f"{used:.0%} context", "yellow" if used >= 0.7 else "dim"),
        plain(dollars(status.cost) if status.cost else "", "dim"),
        plain(count(jobs, "job") if jobs else "", ACCENT),
        plain("isolated" if status.isolated else "", ACCENT),
        plain("goal set" if status.goal else "", ACCENT),
        model,
        plain("" if cache_hits is None else f"{cache_hits:.0%} cached", "dim"),
    ]
    facts = [fact for fact in facts if fact]
    while facts and len(left) + sum(len(fact) + 3 for fact in facts) > width:
        facts.pop()
    facts.sort(key=lambda fact: fact is not model)  # the model is shown first
    right = plain(" · ", "dim").join(facts)
    if len(left) + len(right) + 14 <= width:
        left += plain(" (shift-tab)", "dim")
    return spread(left, right, width)
