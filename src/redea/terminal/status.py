"""The lines that say how things stand."""

import os
import time

from rich.text import Text

from redea import __version__
from redea.terminal.rows import ACCENT, Rows, cut, plain, spread
from redea.text import count, dollars, duration, one_line
from redea.views.standing import Status

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MODE_STYLES = {"auto": "green", "ask": "yellow", "plan": ACCENT, "read-only": "blue"}


def spinner() -> str:
    return _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]


def short(path: str) -> str:
    home = os.path.expanduser("~")
    return f"~{path[len(home) :]}" if f"{path}/".startswith(f"{home}/") else path


def banner(standing: Status, width: int) -> Rows:
    boxed = standing.sandbox != "none"
    box = plain(f"{standing.sandbox} sandbox", "dim") if boxed else plain("no sandbox", "yellow")
    rows = [
        plain("redea ", f"bold {ACCENT}") + plain(__version__, "dim"),
        plain(f"{standing.model or 'No model yet'} · ", "dim") + box,
        plain(short(standing.workspace), "dim"),
    ]
    return [cut(plain("▌ ", ACCENT) + row, width) for row in rows]


def activity(standing: Status, status: str, seconds: float, width: int) -> Text:
    doing = next((todo.text for todo in standing.todos if todo.status == "doing"), "")
    label = cut(plain(one_line(status or doing or "Working", 200), ACCENT), max(width - 32, 12))
    clock = plain(f"  {duration(int(seconds))} · esc to interrupt", "dim")
    return cut(plain(f"{spinner()} ", ACCENT) + label + clock, width)


def footer(standing: Status, mode: str, cache_hits: float | None, width: int) -> Text:
    left = plain(f"  {mode} mode", _MODE_STYLES.get(mode, ""))
    used = standing.tokens / standing.window
    jobs = sum(not job.ending for job in standing.jobs)
    model = plain(standing.model.partition("/")[2], "dim")
    # In the order in which they give way to a narrow window, last first.
    facts = [
        plain(f"{used:.0%} context", "yellow" if used >= 0.7 else "dim"),
        plain(dollars(standing.cost) if standing.cost else "", "dim"),
        plain(count(jobs, "job") if jobs else "", ACCENT),
        plain("goal set" if standing.goal else "", ACCENT),
        model,
        plain("" if cache_hits is None else f"{cache_hits:.0%} cached", "dim"),
    ]
    facts = [fact for fact in facts if fact]
    while facts and len(left) + sum(len(fact) + 3 for fact in facts) > width:
        facts.pop()
    right = plain(" · ", "dim").join(sorted(facts, key=lambda fact: fact is not model))
    if len(left) + len(right) + 14 <= width:
        left += plain(" (shift-tab)", "dim")
    return spread(left, right, width)
