"""Learns the folder and the exported variables that a command's shell ended with.

The shell lists its variables in a file without a name, as it starts and again as it exits. That
takes only builtins, so it costs no process, and the lists are parsed only when they differ.
"""

from __future__ import annotations

import os

MAX_VARIABLE_BYTES = 32_000  # in all, so that they fit the frame that reports the exit
_MAX_REPORT_BYTES = 4 << 20
_SHELLS_OWN = (b"PWD", b"OLDPWD", b"SHLVL", b"_", b"PS1")
# One line of `export -p`, from bash or from a POSIX shell, and one quoted part of its value.
_PART = rb"""(?:"(?:[^"\\]|\\.)*"|\$'(?:[^'\\]|\\.)*'|'[^']*'|\\.|[^\s"'\\($])"""
_ENTRY = rb"(?ms)^(?:declare -\w+|export) (\w+)=(%s*)$" % _PART
_ESCAPED = dict(zip(b"abEefnrtv", b"\a\b\x1b\x1b\f\n\r\t\v"))  # noqa: B905


def reporting_commands(fd: int) -> str:
    """Return the shell text that makes a shell report to this descriptor."""
    end = f'{{ {{ command pwd; printf "\\0"; command export -p; }} >&{fd}; }} 2>&- || :'
    return f"{{ export -p; printf '\\0'; }} >&{fd};trap '{end}' EXIT"


def open_report() -> int:
    """Return the descriptor of a new file that has no name."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("shell")
    import tempfile

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def read_report(fd: int) -> tuple[str | None, dict[str, str | None]]:
    """Close a report. Returns the last folder, and the variables that changed; None is unset."""
    parts = os.pread(fd, min(os.fstat(fd).st_size, _MAX_REPORT_BYTES), 0).split(b"\0")
    os.close(fd)
    if len(parts) != 3:  # the shell was killed or replaced, or the script set its own trap
        return None, {}
    first, folder, last = parts
    try:
        cwd = folder[:8192].decode()[:-1] or None
    except ValueError:
        cwd = None
    if _without_folders(first) == _without_folders(last):
        return cwd, {}
    before, after = _parse(first), _parse(last)
    changed = (name for name in {**before, **after} if before.get(name) != after.get(name))
    return cwd, {name: after.get(name) for name in changed}


def applied(env: dict[str, str], variables: dict[str, str | None]) -> dict[str, str]:
    """Return an environment with these variables set or unset. `$PATH` in PATH is its own."""
    merged = {**env, **variables}
    if path := variables.get("PATH"):
        merged["PATH"] = path.replace("$PATH", env.get("PATH", ""))
    return {name: value for name, value in merged.items() if value is not None}


def differences(
    env: dict[str, str], variables: dict[str, str | None]
) -> tuple[dict[str, str | None], list[str]]:
    """Return the variables that differ from an environment, as `applied` takes them.

    With them come the names of those that are left out, being too large or not UTF-8.
    """
    kept: dict[str, str | None] = {}
    left_out, room = [], MAX_VARIABLE_BYTES
    for name, value in sorted(variables.items(), key=lambda item: len(item[1] or "")):
        if value == env.get(name):
            continue
        if name == "PATH" and value and env.get(name):
            value = f":{value}:".replace(f":{env[name]}:", ":$PATH:", 1)[1:-1]
        try:
            size = len(f"{name}={value}".encode()) + 10
        except ValueError:
            size = room + 1
        if size > room:
            left_out.append(name[:80])
        else:
            kept[name], room = value, room - size
    return kept, left_out[:20]


def _without_folders(listing: bytes) -> list[bytes]:
    own = (b"declare -x PWD", b"declare -x OLDPWD", b"declare -x _=")
    return [line for line in listing.split(b"\n") if not line.startswith(own)]


def _parse(listing: bytes) -> dict[str, str]:
    """Return the variables in the output of `export -p`."""
    import re  # it takes milliseconds to load, and most commands export nothing

    def escaped(found: re.Match[bytes]) -> bytes:
        code = found[1]
        return bytes([int(code, 8) & 255 if len(code) == 3 else _ESCAPED.get(code[0], code[0])])

    def unquoted(found: re.Match[bytes]) -> bytes:
        part = found[0]
        if part.startswith(b"$'"):
            return re.sub(rb"(?s)\\([0-7]{3}|.)", escaped, part[2:-1])
        if part.startswith(b'"'):
            return re.sub(rb'\\([$`"\\])', rb"\1", part[1:-1])
        return part[1:-1] if part.startswith(b"'") else part[-1:]

    return {
        name.decode(): os.fsdecode(re.sub(b"(?s)" + _PART, unquoted, value))
        for name, value in re.findall(_ENTRY, listing)
        if name not in _SHELLS_OWN
    }
