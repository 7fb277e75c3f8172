"""Carries the variables that one command exported to the next, by way of the log.

The log has a secret's mark in place of its value, which is put back just before a command runs.
"""

from collections.abc import Mapping

from redea.redaction.finding import secrets_in_environ
from redea.sandbox.contract import Exit
from redea.tools.contract import Context, Refused

Variables = Mapping[str, str | None]  # None for one that is unset

# These change how the shell itself reads a command, so no rule could judge that from its text.
_NEVER_KEPT = ("BASH_ENV", "BASHOPTS", "SHELLOPTS", "CDPATH", "GLOBIGNORE", "PS4", "IFS")


def restored(ctx: Context) -> tuple[Variables, list[str]]:
    """Return the variables for a command, and a note on those whose secrets are not known."""
    values, lost = dict(ctx.variables), []
    for name, value in ctx.variables.items():
        try:
            if value is not None:
                values[name] = ctx.restore_kept(f"{name}={value}").partition("=")[2]
        except Refused:
            del values[name]
            lost.append(name)
    why = "A secret is not stored, so it can be lost when the session is resumed."
    return values, [f"[No longer set: {', '.join(lost)}. {why} Export it again.]"] if lost else []


def to_record(ctx: Context, end: Exit, command: str) -> tuple[Variables, list[str]]:
    """Return the variables that a command left, redacted, and a note on those that do not last.

    `command` is its text as the log has it.
    """
    left = end.variables or {}
    # A value that the model wrote out is in the log already, and so can outlast a resume.
    computed = {
        name: value
        for name, value in left.items()
        if value and value not in command and value != ctx.variables.get(name)
    }
    ctx.redactor.add(secrets_in_environ(computed))
    kept, dropped = dict[str, str | None](), list(end.dropped_variables)
    for name, value in left.items():
        shown_name, _, shown = ctx.redactor.text(f"{name}={value}").partition("=")
        if name in _NEVER_KEPT or shown_name != name:
            dropped.append(shown_name)
        else:
            kept[name] = value and shown
    note = f"[Not kept for later commands: {', '.join(dropped)}. Set it in each that needs it.]"
    return kept, [note] if dropped else []
