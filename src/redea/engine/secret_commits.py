"""Finds the calls that would put a secret where git commits it.

A model that only mentions a mark, in a review or a commit message, does not expect the value to
take its place. A value that git already has may be moved freely.
"""

from redea.policy.partial_words import is_known
from redea.policy.shell.analysis import analyse
from redea.redaction.finding import FileKind, kind_of_file
from redea.sandbox.contract import Command
from redea.tools.contract import Action, Context

_WRITE_TEXT = ("cat", "tee", "echo", "printf", "sed")
_TAKE_A_MESSAGE = {"commit", "tag", "merge", "notes"}
_IS_NEW_TO_GIT = 'git grep -qF --cached -e "$VALUE" -- :/; test $? = 1'
_WOULD_BE_COMMITTED = 'git check-ignore -q -- "$FILE"; test $? = 1 && ! grep -qFe "$VALUE" "$FILE"'


async def committed_place(ctx: Context, action: Action, value: str) -> str | None:
    """Name the place from which git would commit this value, if the call puts it in one."""
    place = "a commit message" if _is_in_a_message(ctx, action, value) else None
    for path in () if place else _files_given(ctx, action, value):
        is_for_secrets = kind_of_file(path) is FileKind.CREDENTIALS
        if not is_for_secrets and await _succeeds(ctx, _WOULD_BE_COMMITTED, FILE=path, VALUE=value):
            place = f"{path.removeprefix(f'{ctx.workspace}/')}, which git does not ignore"
            break
    return place if place and await _succeeds(ctx, _IS_NEW_TO_GIT, VALUE=value) else None


def _is_in_a_message(ctx: Context, action: Action, value: str) -> bool:
    commands = [one.words for one in analyse(action.command or "", ctx.cwd).commands]
    # If no command has the value among its words, it is in a here-document or a variable.
    given = [words for words in commands if value in " ".join(words)] or commands
    return any(words[:1] == ("git",) and _TAKE_A_MESSAGE.intersection(words) for words in given)


def _files_given(ctx: Context, action: Action, value: str) -> list[str]:
    """The files that the call writes text to. Of `curl -u … > file`, the file gets no value."""
    analysis = analyse(action.command or "", ctx.cwd)
    commands = [one.words for one in analysis.commands if one.words]
    given = [words for words in commands if value in " ".join(words)] or commands
    if not any(words[0] in _WRITE_TEXT for words in given):
        return list(action.edits)
    return [use.path for use in analysis.uses if use.access == "edit" and is_known(use.path)]


async def _succeeds(ctx: Context, script: str, **variables: str) -> bool:
    async def discard(output: bytes) -> None:
        pass

    process = await ctx.sandbox.spawn(Command(script, ctx.workspace, variables, 60), discard)
    return (await process.exited()).status == 0
