"""Stops the calls that would put a secret where git commits it.

A model that only mentions a mark, in a review or a commit message, does not expect the value to
take its place. A value that git already has may be moved freely.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from redea.policy.partial_words import is_known
from redea.policy.shell.analysis import analyse
from redea.redaction.finding import FileKind, kind_of_file
from redea.sandbox.capture import output_of
from redea.tools.contract import Action, Context, Forbidden

_WRITE_TEXT = ("cat", "tee", "echo", "printf", "sed")
_TAKE_A_MESSAGE = {"commit", "tag", "merge", "notes"}
_IS_NEW_TO_GIT = 'git grep -qF --cached -e "$VALUE" -- :/; test $? = 1'
_WOULD_BE_COMMITTED = 'git check-ignore -q -- "$FILE"; test $? = 1 && ! grep -qFe "$VALUE" "$FILE"'


class CommitGuard:
    """Refuses such a call once, since it is usually a slip. Sent again, it becomes a question."""

    def __init__(self) -> None:
        self._refused: set[tuple[str, str]] = set()

    async def guard(
        self, ctx: Context, action: Action, values: Mapping[str, str], *, asked: bool
    ) -> Action:
        """Return the action to judge. `asked` says that the user was already asked about it."""
        places = {mark: await _committed_place(ctx, action, x) for mark, x in values.items()}
        if not (found := [(mark, place) for mark, place in places.items() if place]):
            return action
        mark, place = found[0]
        if asked or self._refused.issuperset(found):
            return replace(action, caution=f"It puts the secret {mark} into {place}.")
        self._refused.update(found)
        raise Forbidden(
            f"Nothing ran. {mark} would become the real secret in {place}. Write the secret's "
            "name or a placeholder instead. If the value must be there, send the call again, and "
            "the user will be asked."
        )


async def _committed_place(ctx: Context, action: Action, value: str) -> str | None:
    """Name the place from which git would commit this value, if the call would bring it there."""
    place = await _place_given(ctx, action, value)
    return place if place and await _succeeds(ctx, _IS_NEW_TO_GIT, VALUE=value) else None


async def _place_given(ctx: Context, action: Action, value: str) -> str | None:
    """Name the commit message, or the file that git would commit, that gets this value."""
    if _is_in_a_message(ctx, action, value):
        return "a commit message"
    for path in _files_given(ctx, action, value):
        is_for_secrets = kind_of_file(path) is FileKind.CREDENTIALS
        if not is_for_secrets and await _succeeds(ctx, _WOULD_BE_COMMITTED, FILE=path, VALUE=value):
            return f"{path.removeprefix(f'{ctx.workspace}/')}, which git does not ignore"
    return None


def _is_in_a_message(ctx: Context, action: Action, value: str) -> bool:
    commands = _commands_given(ctx, action, value)
    return any(words[0] == "git" and _TAKE_A_MESSAGE.intersection(words) for words in commands)


def _files_given(ctx: Context, action: Action, value: str) -> list[str]:
    """The files that the call writes text to. Of `curl -u … > file`, the file gets no value."""
    if not any(words[0] in _WRITE_TEXT for words in _commands_given(ctx, action, value)):
        return list(action.edits)
    uses = analyse(action.command or "", ctx.cwd).uses
    return [use.path for use in uses if use.access == "edit" and is_known(use.path)]


def _commands_given(ctx: Context, action: Action, value: str) -> list[tuple[str, ...]]:
    """The commands that get the value. Any may, if it is in a here-document or a variable."""
    commands = [one.words for one in analyse(action.command or "", ctx.cwd).commands if one.words]
    return [words for words in commands if value in " ".join(words)] or commands


async def _succeeds(ctx: Context, script: str, **variables: str) -> bool:
    return await output_of(ctx.sandbox, script, ctx.workspace, None, **variables) is not None
