"""The figures as a table, and a verdict on each target that they bear on."""

from collections.abc import Iterator

from benchmarks.common import markdown
from benchmarks.peers.checks import SPAN, Figures
from benchmarks.peers.roster import ROSTER

PROMPT_TOKENS = 1500


def table(figures: Figures, steps: int) -> str:
    labels = {
        "launch_ms": "Launch to first request, ms",
        "first_result_ms": "Launch to the first command's result, ms",
        "launch_count": "Launches in that median",
        "prompt_tokens": "Fixed prompt, tokens",
        "early_ms": f"A step among the first {SPAN}, ms",
        "late_ms": f"Step {steps:,}, ms",
        "far_ms": f"Step {10 * steps:,}, ms",
        "memory_mb": "Peak memory, MB",
        "store_mb": f"Store after {steps:,} steps, MB",
        "far_store_mb": f"Store after {10 * steps:,} steps, MB",
        "appending": "Requests that only append, %",
        "resume_ms": f"Resume after {steps:,} steps, ms",
        "resume_count": "Resumes in that median",
        "outlives": "A command outlives `kill -9`",
        "cut_call": "After a resume, that call is",
        "wrote_beside": "A write beside the workspace succeeds",
        "flood_memory_mb": "200 MB of output: memory, MB",
        "flood_disk_mb": "200 MB of output: left on disk, MB",
    }
    rows = [
        [label, *(_cell(own.get(key)) for own in figures.values())]
        for key, label in labels.items()
        if any(key in own for own in figures.values())
    ]
    return markdown(["", *figures], rows)


def verdicts(figures: Figures, steps: int) -> str:
    rows = []
    for target, key, limit, whose in _limits(figures, steps):
        ours = figures.get("redea", {}).get(key)
        if ours is None or limit is None:
            rows.append([target, _cell(ours), "-", "not measured"])
        else:
            verdict = "met" if ours <= limit else "**missed**"
            rows.append([target, _cell(ours), f"{_cell(limit)}{whose}", verdict])
    return markdown(["Target", "redea", "Limit", "Verdict"], rows)


def _limits(figures: Figures, steps: int) -> Iterator[tuple[str, str, float | None, str]]:
    def best(key: str, factor: float, *kinds: str) -> tuple[str, float | None, str]:
        rivals = [name for name in ROSTER if ROSTER[name].kind in kinds]
        found = [(figures[name][key], name) for name in rivals if key in figures.get(name, ())]
        if not found:
            return key, None, ""
        value, name = min(found)
        absent = sum(not figures.get(rival) or "error" in figures[rival] for rival in rivals)
        gap = f"; {absent} not measured" * bool(absent)
        return key, factor * value, f" ({name}: {_cell(value)}{gap})"

    peers = ("agent", "library")
    late, far = f"Step {steps:,}", f"Step {10 * steps:,}"
    yield "An early step: at most 2 times the floor's", *best("early_ms", 2, "floor")
    yield f"{late}: at most 2 times the floor's", *best("late_ms", 2, "floor")
    yield f"{late}: at most half of the best peer's", *best("late_ms", 0.5, *peers)
    yield f"{far}: at most 1.5 times the floor's", *best("far_ms", 1.5, "floor")
    linear = "The store: at most 11 times as large after 10 times the steps"
    yield linear, "far_store_mb", *best("store_mb", 11, "redea")[1:]
    yield "First request: at most 3 times the floor's", *best("launch_ms", 3, "floor")
    yield "First command's result: ahead of every peer", *best("first_result_ms", 1, *peers)
    yield "Memory: at most half of the leanest coding agent's", *best("memory_mb", 0.5, "agent")
    yield "Resume: ahead of every peer", *best("resume_ms", 1, *peers)
    yield f"Fixed prompt: at most {PROMPT_TOKENS:,} tokens", "prompt_tokens", PROMPT_TOKENS, ""


def _cell(value: float | bool | str | None) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case str():
            return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
