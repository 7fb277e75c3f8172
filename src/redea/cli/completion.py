"""`completion`: completes redea's words in a shell, by asking redea each time."""

import argparse

from redea.cli.command import Arguments, argument, command, say
from redea.cli.table import COMMANDS, load_command
from redea.config.loading import REGISTRY
from redea.service.local import LocalClient

_SCRIPTS = {
    "bash": """_redea() {
    local IFS=$'\\n'
    COMPREPLY=($(redea completion bash -- "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _redea redea""",
    "zsh": """_redea() {
    local -a found
    found=(${(f)"$(redea completion zsh -- "${(@)words[2,CURRENT]}" 2>/dev/null)"})
    if (( $#found )); then compadd -a found; else _files; fi
}
compdef _redea redea""",
    "fish": """function __redea
    set -l last (commandline -ct)
    redea completion fish -- (commandline -opc)[2..] "$last" 2>/dev/null
end
complete -c redea -a '(__redea)'""",
}


@command(
    argument("shell", choices=list(_SCRIPTS), metavar="bash|zsh|fish"),
    argument("words", nargs="*", help=argparse.SUPPRESS),
)
async def completion(args: Arguments) -> int:
    if not args.words:
        print(_SCRIPTS[args.shell])
        return 0
    *before, typed = args.words
    for candidate in await _candidates(before, typed):
        if candidate.startswith(typed):
            say(candidate)
    return 0


async def _candidates(before: list[str], typed: str) -> list[str]:
    if not before and not typed.startswith("-"):
        return list(COMMANDS)
    name = before[0] if before and before[0] in COMMANDS else "terminal"
    actions = load_command(name).parser()._actions
    if typed.startswith("-"):
        return [flag for action in actions for flag in action.option_strings]
    last = before[-1]
    expected = [a for a in actions if last in a.option_strings and a.nargs != 0]
    if not expected and before == [name]:
        expected = [action for action in actions if not action.option_strings]
    return await _values(expected[0]) if expected else []


async def _values(action: argparse.Action) -> list[str]:
    if action.metavar == "ID":
        async with LocalClient.connect() as client:
            return await client.session_ids()
    if action.metavar == "KEY=VALUE":
        return sorted(REGISTRY)
    spelled = str(action.metavar)
    return list(action.choices or (spelled.split("|") if "|" in spelled else ()))
