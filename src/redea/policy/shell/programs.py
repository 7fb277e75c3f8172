"""What is known about particular programs: which run other commands, and which files they use."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile
from typing import Literal, NamedTuple

from msgspec import Struct

from redea.policy.partial_words import ANY, GLOB, MANY, is_known

SHELLS = frozenset(["sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "fish", "csh", "tcsh"])
ASSIGNMENT = r"[A-Za-z_]\w*(\[.*\])?\+?="

_RUNNERS = """doas pkexec runuser setsid ionice strace ltrace valgrind unshare nsenter fakeroot
    busybox toybox npx bunx uvx xvfb-run unbuffer setpriv prlimit systemd-run caffeinate"""
_MAX_READINGS = 8
# Options with which a wrapper does something of its own, such as write a file.
_ACTIVE = {"time": r"-\w*o|--[oa]", "env": r"-\w*C|--c", "xargs": r"--pr"}

Access = Literal["read", "edit", "remove"]

_OPEN_NOTHING = """: [ basename cd declare dirname echo exit export false kill local ls popd printf
    pushd pwd read readlink readonly realpath return seq set shift sleep stat test true type typeset
    unset wait which"""
_ACCESS: dict[str, Access | None] = {
    **dict.fromkeys(_OPEN_NOTHING.split()),
    **dict.fromkeys(["chgrp", "chmod", "chown", "mkdir", "tee", "touch", "truncate"], "edit"),
    **dict.fromkeys(["rm", "rmdir", "shred", "unlink"], "remove"),
}
_COPIERS = ("cp", "install", "ln", "mv", "rsync")
_OUTPUT_OPTIONS = ("-o", "--output", "--outfile", "--output-file", "--output-document")


class Wrapper(Struct, frozen=True):
    """How to find the command in the arguments of a program that runs one, such as `sudo`."""

    value_options: str | None = None  # the short options that take a value, if they are known
    operands: int = 0  # how many come before the command
    transparent: bool = False  # it adds no power, so only the command inside needs allowing


class Nested(NamedTuple):
    """What a command runs in its turn."""

    commands: Sequence[Sequence[str]] = ()
    scripts: Sequence[str] = ()  # shell text
    reads_script: bool = False  # from standard input
    transparent: bool = False  # as for a Wrapper
    covers_nested: bool = True  # a rule that allows the outer command allows these too


_WRAPPERS: dict[str, Wrapper] = {
    **dict.fromkeys(_RUNNERS.split(), Wrapper()),
    **dict.fromkeys(["chroot", "flock", "taskset", "chrt"], Wrapper(operands=1)),
    **{f"{tool} run": Wrapper() for tool in ("uv", "poetry", "pipenv", "pdm", "hatch", "pipx")},
    **{f"{tool} run": Wrapper() for tool in ("conda", "mamba", "micromamba", "pixi")},
    **{f"{tool} exec": Wrapper() for tool in ("npm", "pnpm", "yarn", "bundle")},
    **dict.fromkeys(["command", "builtin", "nohup", "coproc", "!"], Wrapper("", transparent=True)),
    "sudo": Wrapper("CDghpRrTtUu"),
    "env": Wrapper("aCu", transparent=True),
    "exec": Wrapper("a", transparent=True),
    "nice": Wrapper("n", transparent=True),
    "stdbuf": Wrapper("eio", transparent=True),
    "time": Wrapper("fo", transparent=True),
    "timeout": Wrapper("ks", operands=1, transparent=True),
    "xargs": Wrapper("adEILnPs", transparent=True),
}

_WATCH = Wrapper("nq")


def nested_in(words: Sequence[str]) -> Nested | None:
    """Return what this command runs in its turn, or None if it is not known to run anything."""
    name, arguments = posixpath.basename(words[0]), words[1:]
    if name in SHELLS:
        return _shell(arguments, plain=words[0] in ("sh", "bash"))
    if special := _special(name, arguments):
        return special
    subcommand = next((at for at, word in enumerate(arguments) if word in ("run", "exec")), None)
    if subcommand is not None and f"{name} {arguments[subcommand]}" in _WRAPPERS:
        name, arguments = f"{name} {arguments[subcommand]}", arguments[subcommand + 1 :]
    if (wrapper := _WRAPPERS.get(name)) is None:
        return None
    commands = _commands(arguments, wrapper)
    if name in ("env", "sudo"):
        commands = [_with_odd_variables(command) for command in commands]
    if name == "xargs":
        commands = [_with_input(command, arguments) for command in commands]
    active = name in _ACTIVE and any(re.match(_ACTIVE[name], word) for word in arguments[:4])
    transparent = wrapper.transparent and bool(commands) and words[0] == name and not active
    return Nested(commands, transparent=transparent, covers_nested=not wrapper.transparent)


def files_of(words: Sequence[str]) -> Iterator[tuple[Access, str]]:
    """Yield the words of a command that may be files, each with what it would do to that file."""
    name, arguments = posixpath.basename(words[0]), list(words[1:])
    if "/" in words[0]:
        yield "read", words[0]
    if name == "git":
        name, arguments = _git(arguments)
    if (access := _ACCESS.get(name, "read")) is None:
        return
    operands = list(_operands(arguments))
    yield from ((access, operand) for operand in operands)
    if name in _COPIERS:
        yield from _copied(name, arguments, operands)
    elif name in ("sed", "perl", "ruby") and any(re.match(r"-\w*i|--i", w) for w in arguments):
        yield from (("edit", operand) for operand in operands[1:])
    elif name == "find" and "-delete" in arguments:
        yield from (("edit", operand) for operand in operands[:1])
    elif name == "restore":
        yield from (("edit", operand) for operand in operands)
    for previous, word in zip(["", *arguments], arguments, strict=False):
        option, equals, value = word.partition("=")
        if equals and option in (*_OUTPUT_OPTIONS, "of"):
            yield "edit", value
        elif previous in _OUTPUT_OPTIONS and name not in ("grep", "rg", "find", "ps", "ssh"):
            yield "edit", word


def _special(name: str, arguments: Sequence[str]) -> Nested | None:
    """Handle the programs whose arguments a Wrapper cannot describe."""
    operands = [word for word in arguments if not word.startswith("-")]
    match name:
        case "eval":
            script = " ".join(arguments[1:] if arguments[:1] == ["--"] else arguments)
            return Nested(scripts=[script], transparent=True, covers_nested=False)
        case "trap" if len(operands) > 1:
            return Nested(scripts=operands[:1], covers_nested=False)
        case "watch":
            return Nested(scripts=list(map(" ".join, _commands(arguments, _WATCH))))
        case "command" if arguments and re.fullmatch(r"-p?[vV]p?", arguments[0]):
            return Nested()
        case "source" | "." if operands and _is_input(operands[0]):
            return Nested(scripts=[ANY], covers_nested=False)
        case "find":
            return Nested(list(_executed(arguments)), covers_nested=False)
        case "su" | "runuser" | "script" | "flock" | "npx" | "sg" if found := _script_in(arguments):
            return Nested(scripts=found)
        case "env" if any(re.match(r"-[iv0]*S|--s", word) for word in arguments[:4]):
            return Nested(scripts=[ANY], covers_nested=False)
        case "git" if any(word.lower().startswith("alias.") and "=" in word for word in arguments):
            return Nested([["git", MANY]], covers_nested=False)
        case "parallel" | "alias" | "enable" | "fc":
            return Nested(scripts=[ANY], covers_nested=False)
        case "hash" | "mapfile" | "readarray" if {"-p", "-C"} & {word[:2] for word in arguments}:
            return Nested(scripts=[ANY], covers_nested=False)
    if re.fullmatch(r"python[\d.]*", name) and "-m" in arguments[:-1]:
        return Nested([arguments[list(arguments).index("-m") + 1 :]])
    return Nested([["git", name[4:], *arguments]]) if name.startswith("git-") else None


def _commands(words: Sequence[str], wrapper: Wrapper) -> list[Sequence[str]]:
    """Return each command that a wrapper's arguments could mean, or an unknown one if too many."""
    starts = list(islice(_starts(words, wrapper), _MAX_READINGS + 1))
    return [words[at:] for at in starts] if len(starts) <= _MAX_READINGS else [[MANY]]


def _starts(words: Sequence[str], wrapper: Wrapper) -> Iterator[int]:
    """Yield each index at which the command may begin.

    Where an option may or may not take a value, both readings are tried.
    """
    places = {0}
    for at, word in enumerate(words):
        if at not in places:
            continue
        if word == "--" or not word.startswith("-"):
            start = at + (word == "--") + wrapper.operands
            if MANY in word or (not is_known(word) and wrapper.operands and word[0] == ANY):
                yield at
            start += start < len(words) and words[start] == "--"
            if start < len(words):
                yield start
            continue
        if MANY in word or (at + 1 < len(words) and MANY in words[at + 1]):
            yield at + (MANY not in word)
        places.update(at + step for step in _steps(word, wrapper.value_options))


def _steps(option: str, value_options: str | None) -> tuple[int, ...]:
    """Return how many words an option may take up, counting itself."""
    if option.startswith("--") or value_options is None or not is_known(option):
        return (1,) if "=" in option else (1, 2)
    takes = next((at for at, letter in enumerate(option) if letter in value_options), None)
    return (2,) if takes == len(option) - 1 else (1,)


def _with_odd_variables(command: Sequence[str]) -> list[str]:
    """Mark leading words that `env` takes as variables although the shell would not."""
    count = len(list(takewhile(lambda word: "=" in word, command)))
    variables = [word if re.match(ASSIGNMENT, word) else f"ODD={word}" for word in command[:count]]
    return [*variables, *command[count:]]


def _with_input(command: Sequence[str], arguments: Sequence[str]) -> list[str]:
    """Return the command that `xargs` runs, with unknown words where its input goes."""
    options = arguments[: len(arguments) - len(command)]
    for option, following in zip(options, arguments[1:], strict=False):
        if found := re.fullmatch(r"(?s)-[0rtpx]*([Ii])(.*)|--rep\w*=?(.*)", option):
            mark = found[2] or found[3] or (following if found[1] == "I" else "{}")
            return [word.replace(mark, ANY) for word in command] if is_known(mark) else [MANY]
    return [*command, MANY]


def _executed(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Yield the commands that `find` runs."""
    command: list[str] | None = None
    for word in arguments:
        if command is None:
            command = [] if word in ("-exec", "-execdir", "-ok", "-okdir") else None
        elif word == ";" or (word == "+" and command and ANY in command[-1]):
            yield command
            command = None
        else:
            command.append(word.replace("{}", ANY))
    if command:
        yield command


def _script_in(arguments: Sequence[str]) -> list[str]:
    """Return the shell text that is given with an option such as `-c`."""
    pairs = pairwise(arguments)
    given = [value for option, value in pairs if re.fullmatch(r"-\w*c|--command|--call", option)]
    return given + [word.partition("=")[2] for word in arguments if word.startswith("--command=")]


def _shell(arguments: Sequence[str], *, plain: bool) -> Nested:
    """Return what a shell runs. A `plain` one is sh or bash, whose grammar is the one we parse."""
    at, flags = 0, ""
    while at < len(arguments) and arguments[at].startswith(("-", "+")) and is_known(arguments[at]):
        option = arguments[at]
        at += 1
        if option in ("--version", "--help"):
            return Nested()
        if option.startswith("--"):
            at += option in ("--rcfile", "--init-file")
            plain = plain and option == "--"
        else:
            flags += option[1:]
            at += option.count("o") + option.count("O")
    operand = arguments[at] if at < len(arguments) else None
    if "c" in flags:
        return Nested(scripts=[operand or ""], transparent=plain, covers_nested=False)
    if operand is None or "s" in flags:
        return Nested(reads_script=True, covers_nested=False)
    return Nested(scripts=[ANY], covers_nested=False) if _is_input(operand) else Nested()


def _is_input(path: str) -> bool:
    """Return whether a script's path may be a pipe or a device, and not a file."""
    unknown = not is_known(path.replace(GLOB, "")) and not is_known(posixpath.basename(path))
    return unknown or path.startswith(("/dev/", "/proc/"))


def _git(arguments: list[str]) -> tuple[str, list[str]]:
    """Return git's arguments without a commit message. `git rm` and the like count as `rm`."""
    pairs = zip(["", *arguments], arguments, strict=False)
    kept = [word for option, word in pairs if not re.fullmatch(r"-[a-z]*m|--message", option)]
    if kept[:1] in (["rm"], ["mv"], ["restore"]):
        return kept[0], kept[1:]
    return "git", kept


def _operands(arguments: Sequence[str]) -> Iterator[str]:
    """Yield the arguments that are no options, and the paths inside others."""
    options = True
    for word in arguments:
        if word == "--" and options:
            options = False
        elif not (options and word.startswith("-")) or MANY in word:
            yield word
        # As in `--env-file=.env`, `if=.env`, `-d @.env` and `HEAD:.env`.
        if value := re.fullmatch(r"(?:[\w.-]*[=@]+|[\w~^]*:(?!//))(.+)", word):
            yield value[1]


def _copied(name: str, arguments: list[str], operands: list[str]) -> Iterator[tuple[Access, str]]:
    """Yield what a program such as `cp` changes. Its target may be a file or a folder."""
    if len(operands) < 2:
        return
    first = any(word.startswith(("-t", "--target")) for word in arguments)
    target, sources = (operands[0], operands[1:]) if first else (operands[-1], operands[:-1])
    yield "edit", target
    for source in sources:
        yield "edit", posixpath.join(target, posixpath.basename(source.rstrip("/")))
        if name == "mv":
            yield "remove", source
