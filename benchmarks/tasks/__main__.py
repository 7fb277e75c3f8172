"""How many small tasks a model solves in each harness, and for how many tokens.

    uv run python -m benchmarks.tasks --model PROVIDER/MODEL [--harness redea,mini-swe-agent]

A task is solved if its hidden check passes afterwards, however the run ended.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from benchmarks.common import count, markdown, some_of
from benchmarks.tasks.harnesses import HARNESSES, Attempt, Setup
from benchmarks.tasks.serving import serve
from benchmarks.tasks.task import SUITES, TASKS
from redea.config.paths import find_paths
from redea.errors import RedeaError
from redea.inference.auth.keys import Keys
from redea.inference.catalog import price_of, resolve
from redea.inference.connect import check_model
from redea.settings.declare import Settings

Scores = dict[str, tuple[bool, Attempt]]  # by task


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("benchmarks.tasks", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", required=True, help="as redea takes it")
    add("--base-url", help="as redea takes it")
    add("--tool-protocol", choices=("native", "xml", "json"), help="default: the model's own")
    add("--harness", type=some_of(HARNESSES), default=list(HARNESSES), help="default: both")
    tasks = parser.add_mutually_exclusive_group().add_argument
    tasks("--suite", choices=SUITES, default="scored", help="default: scored")
    tasks("--only", type=some_of(TASKS), help="tasks of either suite")
    add("--max-steps", type=count, default=20, help="for each task")
    add("--max-output", type=count, help="tokens in each reply")
    add("--threads", type=count, help="for a local model")
    add("--keep", type=Path, help="a new folder for the workspaces and transcripts")
    options = parser.parse_args()
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists; give --keep a new folder")
    return options


async def measure(options: argparse.Namespace, root: Path) -> dict[str, Scores]:
    chosen = {
        "model.name": options.model,
        "model.base_url": options.base_url,
        "model.tool_protocol": options.tool_protocol,
    }
    settings = Settings({key: value for key, value in chosen.items() if value})
    profile = resolve(options.model, settings, os.environ)
    check_model(profile, Keys(os.environ, logins=find_paths(os.environ).logins))
    changes = {"max_output": options.max_output} if options.max_output else {}
    if profile.embedded:
        server = serve(profile, options.threads)
        changes |= {"embedded": False, "base_url": f"{server.listening_address}/v1"}
        changes["headers"] = {"connection": "close"}  # as redea speaks to its own server
    flags = [f"--set={key}={value}" for key, value in chosen.items() if value]
    if changes:
        rule = {"provider": profile.provider, **changes}
        flags.append(f"--set=model.rules=[{_toml(rule)}]")
    price = price_of(profile, settings)
    setup = Setup(replace(profile, price=price, **changes), options.max_steps, flags)
    scores: dict[str, Scores] = {harness: {} for harness in options.harness}
    tasks = [TASKS[name] for name in options.only] if options.only else SUITES[options.suite]
    for harness in scores:
        for task in tasks:
            folder = root / harness / task.name
            folder.mkdir(parents=True)
            task.lay_out(folder / "workspace")
            attempt = await HARNESSES[harness](task, setup, folder)
            scores[harness][task.name] = score = await task.solved(folder / "workspace"), attempt
            print(f"{harness}, {task.name}: {_cell(*score)}", file=sys.stderr)
    return scores


def _toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def _cell(solved: bool, attempt: Attempt) -> str:
    verdict = ("Solved" if solved else "Failed") + ("" if attempt.finished else ", was stopped")
    tokens = attempt.input_tokens + attempt.output_tokens
    cost = f", ${attempt.cost:.4f}" if attempt.cost else ""
    return f"{verdict}: {attempt.steps} step{'s' * (attempt.steps != 1)}, {tokens:,} tokens{cost}"


def _column(scores: Scores) -> dict[str, str]:
    """Failed attempts are paid for too, so they count towards the price of a solved task."""
    solved = sum(passed for passed, _ in scores.values())
    attempts = [attempt for _, attempt in scores.values()]

    def each(field: str, form: str) -> str:
        values = [getattr(attempt, field) for attempt in attempts]
        if None in values:
            return "price unknown"
        return form.format(sum(values) / solved) if solved else "-"

    return {name: _cell(*score) for name, score in scores.items()} | {
        "**Pass rate**": f"{solved} of {len(scores)} ({solved / len(scores):.0%})",
        "Input tokens for each solved task": each("input_tokens", "{:,.0f}"),
        "Output tokens for each solved task": each("output_tokens", "{:,.0f}"),
        "Cost for each solved task": each("cost", "${:.4f}"),
    }


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            scores = asyncio.run(measure(options, (options.keep or Path(scratch)).resolve()))
        except RedeaError as error:
            sys.exit(str(error))
    columns = [_column(each) for each in scores.values()]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    print(markdown([options.model, *scores], rows))


if __name__ == "__main__":
    main()
