"""Finds a provider's key: from the program, in a variable, from a command, or through a login.

A command or a login is asked before the first request that needs it, and again when its key expires
or is refused. The key is kept in memory only.
"""

import asyncio
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from redea.errors import UsageError
from redea.files import decode
from redea.inference.auth.chatgpt import ChatGptLogin
from redea.inference.auth.clouds import CLOUDS, Cloud
from redea.inference.auth.key import Key
from redea.inference.contract import Failure, ProviderError
from redea.inference.profile import Profile
from redea.inference.settings import KEY_COMMANDS
from redea.processes import Finished, capture
from redea.redaction.shapes import Secret
from redea.text import one_line

COMMAND_SECONDS = 120  # enough for a password manager to ask for a fingerprint
MAX_OUTPUT_BYTES = 32_000
PASSED = "api_key"

# Keys by their source: (variable, command), ("", login), or (PASSED, provider) for one that a
# program has passed to the library.
FetchedKeys = dict[tuple[str, ...], Key]


class Keys:
    """The keys of one session's providers."""

    def __init__(
        self,
        environ: Mapping[str, str],
        commands: Mapping[str, str] | None = None,
        path: str = os.defpath,
        logins: Path | None = None,
        fetched: FetchedKeys | None = None,
        hide: Callable[[list[Secret]], None] = lambda secrets: None,
    ) -> None:
        """`path` is the commands' PATH, and must hold no folder that the model can write to.

        `logins` is the folder of stored sign-ins. Sessions that share `fetched` share their keys.
        `hide` is given each key from a command or a login, before that is used.
        """
        self.environ, self._commands, self._path = environ, commands or {}, path
        self._logins, self._fetched = logins, {} if fetched is None else fetched
        self._hide, self._lock = hide, asyncio.Lock()

    def check(self, profile: Profile) -> None:
        """Raise UsageError if the key is sure to be missing or unusable. Nothing is run."""
        key = self._given(profile)
        name, variables = f"{profile.provider}/{profile.model}", " or ".join(profile.key_env)
        if not _can_be_sent(key.value):
            raise UsageError(
                f"{key.variable} holds characters that no key has. Copy the key again."
            )
        if cloud := CLOUDS.get(profile.login):
            # AWS's library is needed even with a key, since it also splits the reply's stream.
            if (not key.variable or profile.login == "aws") and not _is_installed(cloud.module):
                other = "" if profile.login == "aws" else f", or set {variables}"
                raise UsageError(
                    f"{name} needs redea[{cloud.extra}]. From a clone: "
                    f"uv tool install '.[{cloud.extra}]'{other}."
                )
            if not key.variable:
                _check_file_variables(cloud, self.environ)
        elif profile.login == "chatgpt":
            self._chatgpt().require(profile)
        elif profile.key_required and not key.variable:
            raise UsageError(f"{name} needs a key. Set {variables}.")

    async def get(self, profile: Profile, refused: Key | None = None) -> Key:
        """Return the profile's key. After one was `refused`, another is fetched if that can be.

        Raises ProviderError if a command or a login fails.
        """
        if profile.login == "chatgpt":  # another process may have renewed it, so it is read anew
            key = await asyncio.to_thread(self._chatgpt().key, profile, refused)
            return self._keep(("", profile.login), key)
        given = self._given(profile)
        if given.value or not (given.variable or profile.login in CLOUDS):
            self.check(profile)
            return given
        source = given.variable, self._commands.get(given.variable, profile.login)
        async with self._lock:
            known = self._fetched.get(source)
            if known is not None and known != refused and not known.is_stale:
                return self._keep(source, known)
            self._fetched.pop(source, None)
            self.check(profile)
            fetching = self._from_command(given) if given.variable else self._from_cloud(profile)
            return self._keep(source, await fetching)

    def _given(self, profile: Profile) -> Key:
        """Return the key that is known without running anything.

        If it has a variable but no value, that variable's command will give the value.
        """
        if passed := self._fetched.get((PASSED, profile.provider)):
            return replace(passed, variable=(*profile.key_env, PASSED)[0])
        return _from_variables(profile, self.environ, self._commands)

    def _keep(self, source: tuple[str, str], key: Key) -> Key:
        self._fetched[source] = key
        self._hide(key.secrets)
        return key

    def _chatgpt(self) -> ChatGptLogin:
        assert self._logins
        return ChatGptLogin(self._logins, self.environ)

    async def _from_command(self, given: Key) -> Key:
        source = _describe_command(given.variable)
        done = await self._run(["/bin/sh", "-c", self._commands[given.variable]], source)
        key = replace(given, value=decode(done.output).strip())
        if done.status:
            said = one_line(key.hidden_in(done.errors.decode(errors="replace").strip()), 500)
            raise _no_key(source, f"exited with status {done.status}{said and f': {said}'}")
        if not key.value or not _can_be_sent(key.value):
            raise _no_key(source, "must print the key alone, on one line")
        return key

    async def _from_cloud(self, profile: Profile) -> Key:
        cloud = CLOUDS[profile.login]
        source = f"the {cloud.title} login"
        done = await self._run([sys.executable, "-Pm", Cloud.__module__, profile.login], source)
        if not done.status:
            remedy = f"Check what your {cloud.title} account may use, or {cloud.remedy}."
            return replace(msgspec.json.decode(done.output, type=Key), remedy=remedy)
        said = one_line(" ".join(done.errors.decode(errors="replace").split()), 1500).rstrip(".")
        if done.status == os.EX_TEMPFAIL:
            raise _no_key(source, f"got no answer: {said}.", "transient")
        other = "".join(f", or set {variable}" for variable in profile.key_env)
        raise _no_key(source, f"failed: {said}.\nTo mend it, {cloud.remedy}{other}.")

    async def _run(self, argv: Sequence[str], source: str) -> Finished:
        environ = {**self.environ, "PATH": self._path}
        try:
            async with asyncio.timeout(COMMAND_SECONDS):
                # In /, a relative path cannot name a script that the model has written.
                done = await capture(argv, limit=MAX_OUTPUT_BYTES, env=environ, cwd="/")
        except TimeoutError:
            raise _no_key(source, f"did not end within {COMMAND_SECONDS} s") from None
        except OSError as error:
            raise _no_key(source, f"could not start: {error.strerror}") from None
        if max(len(done.output), len(done.errors)) >= MAX_OUTPUT_BYTES:
            raise _no_key(source, "printed far more than a key")
        return done


def _from_variables(profile: Profile, environ: Mapping[str, str], commands: Collection[str]) -> Key:
    """Return the first of the profile's variables that is set, else the first with a command."""
    for name in profile.key_env:
        if value := environ.get(name, "").strip():
            return Key(value, name, f"Check the key in {name}.")
    for name in profile.key_env:
        if name in commands:
            return Key("", name, f"Check the key from {_describe_command(name)}.")
    names = " or ".join(profile.key_env) or "key_env in a rule"
    return Key(remedy=f"No key was sent. Set {names}.")


def _check_file_variables(cloud: Cloud, environ: Mapping[str, str]) -> None:
    """Refuse relative paths. The library runs in /, since such a file can name a program to run."""
    for variable in cloud.file_variables:
        if (path := environ.get(variable)) and not path.startswith(("/", "~", "$")):
            raise UsageError(f"{variable} must be an absolute path, not {path!r}.")


def _is_installed(module: str) -> bool:
    with suppress(ModuleNotFoundError):  # raised if even its parent package is missing
        return find_spec(module) is not None
    return False


def _can_be_sent(key: str) -> bool:
    return key.isascii() and key.isprintable()


def _describe_command(variable: str) -> str:
    return f"the command for {variable} in {KEY_COMMANDS.key}"


def _no_key(source: str, reason: str, failure: Failure = "auth") -> ProviderError:
    return ProviderError(failure, f"There is no key, since {source} {reason}")
