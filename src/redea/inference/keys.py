"""Finds a provider's key: in a variable, or in the output of the command that stands for one.

A command runs before the first request that needs its key, and again after a server has refused
that key. What it prints is kept in memory only.
"""

import asyncio
import os
import signal
from collections.abc import Collection, Mapping
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import NamedTuple

from redea.errors import UsageError
from redea.inference.contract import ProviderError
from redea.inference.profile import Profile
from redea.inference.settings import KEY_COMMANDS
from redea.processes import async_child
from redea.text import one_line

COMMAND_SECONDS = 120  # enough for a password manager to ask for a fingerprint
MAX_OUTPUT_BYTES = 32_000


class Key(NamedTuple):
    """A key, and the variable that names it. Both are empty if there is none."""

    variable: str = ""
    value: str = ""
    is_from_command: bool = False

    @property
    def source(self) -> str:
        return _describe_command(self.variable) if self.is_from_command else self.variable

    def hidden_in(self, text: str) -> str:
        """Hide the key, which servers quote when they refuse it. A short one is a placeholder."""
        return text.replace(self.value, "[key]") if len(self.value) >= 8 else text


def require_key(
    profile: Profile, environ: Mapping[str, str], commands: Collection[str] = ()
) -> None:
    """Raise UsageError if a required key is missing, or cannot be sent. No command runs."""
    key = _find(profile, environ, commands)
    if profile.key_required and not key.variable:
        names = " or ".join(profile.key_env)
        raise UsageError(f"{profile.provider}/{profile.model} needs a key. Set {names}.")
    if not _can_be_sent(key.value):
        raise UsageError(f"{key.variable} holds characters that no key has. Copy the key again.")


class Keys:
    """The keys of one session's providers."""

    def __init__(
        self,
        environ: Mapping[str, str],
        commands: Mapping[str, str] | None = None,
        path: str = os.defpath,
    ) -> None:
        """`path` is the commands' PATH. It must hold no folder that the model can write to."""
        self.environ, self._commands, self._path = environ, commands or {}, path
        self._printed: dict[str, str] = {}  # by variable
        self._lock = asyncio.Lock()

    async def get(self, profile: Profile) -> Key:
        """Return the profile's key. Raises ProviderError if its command fails."""
        require_key(profile, self.environ, self._commands)
        key = _find(profile, self.environ, self._commands)
        if not key.is_from_command:
            return key
        async with self._lock:
            if key.variable not in self._printed:
                self._printed[key.variable] = await self._run(key.variable)
            return key._replace(value=self._printed[key.variable])

    async def renew(self, profile: Profile, refused: Key) -> Key:
        """Return the key to use after one was refused, which may be the same again."""
        if self._printed.get(refused.variable) == refused.value:
            del self._printed[refused.variable]
        return await self.get(profile)

    async def _run(self, variable: str) -> str:
        environ = {**self.environ, "PATH": self._path}
        try:
            async with asyncio.timeout(COMMAND_SECONDS):
                status, output, errors = await _capture(self._commands[variable], environ)
        except TimeoutError:
            raise _failed(variable, f"did not end within {COMMAND_SECONDS} s") from None
        except OSError as error:
            raise _failed(variable, f"could not start: {error.strerror}") from None
        if max(len(output), len(errors)) >= MAX_OUTPUT_BYTES:
            raise _failed(variable, "printed far more than a key")
        key = output.decode(errors="replace").strip()
        if status:
            said = Key(variable, key).hidden_in(errors.decode(errors="replace").strip())
            reason = f": {one_line(said, 500)}" if said else ""
            raise _failed(variable, f"exited with status {status}{reason}")
        if not key or not _can_be_sent(key):
            raise _failed(variable, "must print the key alone, on one line")
        return key


def _find(profile: Profile, environ: Mapping[str, str], commands: Collection[str]) -> Key:
    """Return the first of the profile's variables that is set, else the first with a command."""
    given = (Key(name, environ.get(name, "").strip()) for name in profile.key_env)
    printed = (Key(name, "", True) for name in profile.key_env if name in commands)
    return next((key for key in given if key.value), None) or next(printed, Key())


def _can_be_sent(key: str) -> bool:
    return key.isascii() and key.isprintable()


def _describe_command(variable: str) -> str:
    return f"the command for {variable} in {KEY_COMMANDS.key}"


def _failed(variable: str, reason: str) -> ProviderError:
    return ProviderError("auth", f"There is no key, since {_describe_command(variable)} {reason}")


async def _capture(command: str, environ: Mapping[str, str]) -> tuple[int, bytes, bytes]:
    """Run a shell command, and return its status and output. It is killed if it prints too much."""
    # It runs in /, so that a relative path cannot name a script which the model has written.
    async with async_child(
        ["/bin/sh", "-c", command], env=environ, cwd="/", stdin=DEVNULL, stdout=PIPE, stderr=PIPE
    ) as child:

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        async def read(stream: asyncio.StreamReader | None) -> bytes:
            assert stream
            try:
                data = await stream.readexactly(MAX_OUTPUT_BYTES)
            except asyncio.IncompleteReadError as end:
                return end.partial
            kill()
            await stream.read()  # asyncio reports the exit only once the pipes are at their end
            return data

        try:
            output, errors = await asyncio.gather(read(child.stdout), read(child.stderr))
            return await child.wait(), output, errors
        except asyncio.CancelledError:
            kill()
            raise
