"""What a hook is given and what its answer means, as Claude Code defines them."""

import os
from typing import Any, NamedTuple

from msgspec import Struct

from redea.hooks.settings import Event
from redea.nested import parse_json
from redea.session.messages import Call, Json, arguments_of
from redea.tools.contract import Refused
from redea.tools.files import patch_format

BLOCKS = 2  # the exit status with which a hook blocks what was about to happen
PERMISSION_MODES = {"read-only": "plan", "ask": "default", "auto": "acceptEdits"}
_TOOL_NAMES = {
    "bash": "Bash",
    "read": "Read",
    "write": "Write",
    "todo": "TodoWrite",
    "task": "Agent",
    "ask": "AskUserQuestion",
}
_EARLIER_NAMES = {"Agent": ("Task",), "Edit": ("MultiEdit",)}
_ARGUMENT_NAMES = {
    "Bash": {"background": "run_in_background"},
    "Edit": {"path": "file_path", "old": "old_string", "new": "new_string", "all": "replace_all"},
    "Read": {"path": "file_path"},
    "Write": {"path": "file_path"},
    "Grep": {"ignore_case": "-i", "symbol": "pattern"},
    "Glob": {"glob": "pattern"},
    "TodoWrite": {"items": "todos"},
    "Agent": {"agent": "subagent_type", "background": "run_in_background"},
}
_OUTPUT_IS_CONTEXT = ("SessionStart", "UserPromptSubmit")


class ToolUse(NamedTuple):
    """A call, or one part of it, as a hook's script expects to see it."""

    name: str
    input: Json

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which a hook's matcher may select it."""
        return self.name, self.name.replace(".", "_"), *_EARLIER_NAMES.get(self.name, ())


class Answer(Struct, frozen=True):
    """What one hook has said."""

    objection: str | None = None  # it blocks what was about to happen, for this reason
    stop: str | None = None  # the whole run must end, for this reason
    question: str | None = None  # a person must approve the call
    approves: bool = False
    new_input: Json | None = None
    for_model: str = ""
    for_user: str = ""


def tool_uses(call: Call, cwd: str) -> list[ToolUse]:
    """Return the call as hooks see it. One with several edits or files has an entry for each."""
    found = []
    for name, given in _parts(call.name, arguments_of(call)):
        renamed = {_ARGUMENT_NAMES.get(name, {}).get(k, k): v for k, v in given.items()}
        if name in _ARGUMENT_NAMES and isinstance(path := renamed.get("file_path"), str):
            renamed["file_path"] = os.path.normpath(os.path.join(cwd, os.path.expanduser(path)))
        if name == "Bash" and isinstance(seconds := renamed.get("timeout"), int | float):
            renamed["timeout"] = round(seconds * 1000)
        if name == "TodoWrite":
            todos = (x if isinstance(x, dict) else {"text": x} for x in renamed.get("todos") or ())
            renamed["todos"] = [{"content": todo.get("text"), **todo} for todo in todos]
        if name == "Edit":
            renamed.setdefault("replace_all", False)
        found.append(ToolUse(name, renamed))
    return found


def _parts(name: str, given: Json) -> list[tuple[str, Json]]:
    """Return Claude Code's tool for each part of a call, with the arguments in redea's names."""
    match name:
        case "edit":
            shared = {"path": given.get("path"), "all": given.get("all") or False}
            edits = given.get("edits") or [given]
            return [("Edit", shared | {k: v for k, v in x.items() if v is not None}) for x in edits]
        case "apply_patch":
            return _patched_files(str(given.get("input")))
        case "search":
            return [("Grep" if given.get("pattern") or given.get("symbol") else "Glob", given)]
        case "web":
            return [("WebFetch" if given.get("url") else "WebSearch", given)]
        case "job" if given.get("input"):  # the job may be a shell
            return [("Bash", {"command": given["input"]})]
        case "mcp" if given.get("call"):
            target = str(given["call"]).strip().removeprefix("mcp__")
            return [(f"mcp__{target}", given.get("arguments") or {})]
    return [(_TOOL_NAMES.get(name, name), given)]


def _patched_files(text: str) -> list[tuple[str, Json]]:
    try:
        sections = patch_format.parse(text)
    except Refused:  # the call will not run
        return []
    found: list[tuple[str, Json]] = []
    for section in sections:
        lines = [line for hunk in section.hunks for line in hunk.lines]
        old, new = ("\n".join(x for sign, x in lines if sign != other) for other in "+-")
        if section.verb != "Add":
            found.append(("Edit", {"path": section.path, "old": old, "new": new}))
        if section.verb == "Add" or section.move_to:
            found.append(("Write", {"path": section.move_to or section.path, "content": new}))
    return found


def tool_response(use: ToolUse, text: str) -> Any:
    """Return a call's result, with those fields of Claude Code's that scripts most often read."""
    path = use.input.get("file_path")
    match use.name:
        case "Bash":
            return {"stdout": text, "stderr": "", "interrupted": False}
        case "Read":
            return {"type": "text", "file": {"filePath": path, "content": text}}
        case "Edit" | "Write":
            return {"filePath": path}
    return {"content": [{"type": "text", "text": text}]}


def read_answer(event: Event, command: str, status: int, output: str, errors: str) -> Answer:
    """Interpret a hook's exit status and what it printed."""
    no_reason = f"The hook `{command}` gave no reason."
    if status == BLOCKS:
        return Answer(objection=errors.strip() or no_reason)
    try:
        said: Json = parse_json(output, Json)
    except ValueError as error:
        if status:
            return Answer(for_user=_failure(event, command, f"exited with {status}. {errors}"))
        if output.lstrip().startswith("{"):
            return Answer(for_user=_failure(event, command, f"printed bad JSON: {error}"))
        return Answer(for_model=output.strip() if event in _OUTPUT_IS_CONTEXT else "")
    # Each event has its own place for the decision and the reason.
    specific = _object(said.get("hookSpecificOutput"))
    request = _object(specific.get("decision"))
    decision = specific.get("permissionDecision") or request.get("behavior") or said.get("decision")
    reasons = specific.get("permissionDecisionReason"), request.get("message"), said.get("reason")
    reason = str(next(filter(None, reasons), no_reason))
    new_input = specific.get("updatedInput")
    return Answer(
        objection=reason if decision in ("deny", "block") else None,
        stop=str(said.get("stopReason") or reason) if said.get("continue") is False else None,
        question=reason if decision in ("ask", "defer") else None,
        approves=decision in ("allow", "approve"),
        new_input=new_input if isinstance(new_input, dict) else None,
        for_model=str(specific.get("additionalContext") or ""),
        for_user=str(said.get("systemMessage") or ""),
    )


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _failure(event: Event, command: str, how: str) -> str:
    return f"The {event} hook `{command}` had no effect: it {how.strip()}"
