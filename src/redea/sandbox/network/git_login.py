"""Uses the user's git login on the host: asks their credential helper, runs their ssh, and signs.

It goes by git's config as it was when the sandbox started, and never looks at the repository
again, so that no command can choose what runs here. `git_helper` is the other end.
"""

import asyncio
import base64
import contextlib
import netrc
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from redea.errors import RedeaError
from redea.processes import base_python, capture
from redea.sandbox.git import program
from redea.sandbox.git.config import ConfigEntries, parse_listing, place_of, with_home
from redea.sandbox.layout import Layout
from redea.sandbox.network import git_helper
from redea.sandbox.stub import zones
from redea.session.changes import digest_of

_SECONDS = 120  # in which a person can unlock a key or touch a token
_LOGIN_KEYS = r"(credential|http|gpg)\..+|core\.(sshcommand|askpass)|user\.(signingkey|name|email)"
# What a repository's own config may say about a login. It can come with a download, so it must
# not name a program of its choice, or weaken TLS.
_PLAIN_ENTRY = (
    r"user\.\w+=.*|gpg\.format=\w+|credential\.(.+\.)?(username|usehttppath)=.*"
    r"|credential\.(.+\.)?helper="
    r"((store|cache|libsecret|manager|osxkeychain)( --\w+[= ][\w./~-]+)*)?"
    r"|http\.(.+\.)?extraheader=.*"
    r"|core\.sshcommand=ssh( -i [\w./~-]+| -o ?IdentitiesOnly=yes| -F /dev/null)*"
)
_HTTP_LOGIN = r"credential\.(.+\.)?helper|http\.(.+\.)?(extraheader|sslcert)|core\.askpass"
_GIT_OBJECT = rb"(tree|object) [0-9a-f]{40,64}\n"


class LoginError(RedeaError):
    """The user's login could not be used. The message says why."""


class GitLogin:
    """The user's login for one sandbox. With `trusts_repository`, all of its config counts."""

    def __init__(self, layout: Layout, *, trusts_repository: bool) -> None:
        self._layout = layout
        entries = [one for one in layout.git_config if re.fullmatch(_LOGIN_KEYS, one.key)]
        used = [
            one
            for one in entries
            if trusts_repository
            or not one.from_repository
            or re.fullmatch(_PLAIN_ENTRY, f"{one.key}={one.value}")
        ]
        self._ignored_keys = [one.key for one in entries if one not in used]
        self._config = {one.key: one.value for one in used}
        self.environ = {
            **{k: v for k, v in layout.git_environ.items() if not k.startswith("GIT_CONFIG")},
            **_as_variables([(one.key, one.value) for one in used]),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
        }

    def install_helper(self, cache: str) -> dict[str, str]:
        """Put `git_helper` where the sandbox can run it, and return the variables that use it."""
        layout = self._layout
        has_http_login = os.path.exists(f"{layout.home}/.netrc") or "GIT_ASKPASS" in self.environ
        has_http_login |= any(re.fullmatch(_HTTP_LOGIN, key) for key in self._config)
        programs = ""
        if has_http_login:
            programs = program.output(["--exec-path"], layout.git_environ).strip()
        folder = _helper_folder(os.path.realpath(cache), programs)
        layout.zones[folder] = zones.READ
        variables = {"GIT_SSH_COMMAND": shlex.quote(f"{folder}/ssh"), "GIT_SSH_VARIANT": "ssh"}
        if programs:
            variables["GIT_EXEC_PATH"] = f"{folder}/programs"
        if any(
            re.fullmatch(r"user\.signingkey|gpg\..+|\w+\.gpgsign", x.key) for x in layout.git_config
        ):
            signer = [("gpg.format", "openpgp"), ("gpg.program", f"{folder}/sign")]
            variables |= _as_variables(signer)
        return variables

    def remote_name(self, url: str) -> str:
        """Return the name of the workspace's remote that has this address, or else ""."""
        for _, _, key, value in self._layout.git_config:
            is_url = re.fullmatch(r"remote\.(.+)\.(push)?url", key)
            if is_url and place_of(value) == place_of(url):
                return is_url[1]
        return ""

    async def http_settings(self, url: str) -> ConfigEntries:
        """Return the `http.*` settings that apply to an address."""
        _, listing, _ = await self._run(["git", "config", "-z", "--get-urlmatch", "http", url])
        _, headers, _ = await self._run(["git", "config", "-z", "--get-all", "http.extraheader"])
        # `--get-urlmatch` gives only a key's last value, and there may be several extra headers.
        values = program.split_entries(os.fsdecode(headers))
        general = [("http.extraheader", value) for value in values]
        return list(dict.fromkeys([*general, *parse_listing(os.fsdecode(listing))]))

    async def authorization(self, url: str, host: str) -> str | None:
        """Return the Authorization header's value for a repository, if the user has a login."""
        login = None
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if found := netrc.netrc(f"{self._layout.home}/.netrc").authenticators(host):
                login = f"{found[0]}:{found[2]}".encode()
        if not login:
            _, output, _ = await self._run(["git", "credential", "fill"], f"url={url}\n".encode())
            fields = dict(line.partition(b"=")[::2] for line in output.splitlines())
            if b"password" in fields:
                login = b"%s:%s" % (fields.get(b"username", b""), fields[b"password"])
        return f"Basic {base64.b64encode(login).decode()}" if login else None

    def ssh_command(self, *arguments: str) -> list[str]:
        """Return the words that run the user's own ssh command with these arguments."""
        command = self.environ.get("GIT_SSH_COMMAND") or self._config.get("core.sshcommand")
        command = command or shlex.quote(self.environ.get("GIT_SSH") or "ssh")
        return ["sh", "-c", f'{command} "$@"', "ssh", *arguments]

    async def ssh_target(self, arguments: Sequence[str]) -> tuple[str, int]:
        """Return the host and port that ssh would connect to, since a name may be an alias."""
        asking = self.ssh_command("-G", "-oCanonicalizeHostname=no", *arguments)
        _, output, errors = await self._run(asking)
        found = dict(line.partition(" ")[::2] for line in os.fsdecode(output).splitlines())
        if not (found.get("hostname") and found.get("port", "").isdecimal()):
            raise LoginError(f"The user's ssh command did not say where it connects. {errors}")
        return found["hostname"], int(found["port"])

    async def sign(self, payload: bytes) -> bytes:
        """Return the user's signature of a commit or a tag."""
        if not re.match(_GIT_OBJECT, payload):
            raise LoginError("Only a commit or a tag is signed with the user's key.")
        with tempfile.TemporaryDirectory() as folder:
            status, signature, errors = await self._run(await self._signer(folder), payload)
        if status or not signature.startswith(b"-----BEGIN"):
            raise LoginError(f"The user's key could not sign: {errors} {self.advice}".strip())
        return signature

    @property
    def advice(self) -> str:
        """A sentence for a failed login, if a part of the repository's config was not used."""
        if not self._ignored_keys:
            return ""
        return (
            f"The repository's own config sets {self._ignored_keys[0]}, which is not used outside "
            "the sandbox. If the user wrote it, --set sandbox.git_login=true allows it."
        )

    async def _signer(self, folder: str) -> list[str]:
        """Return the command that signs its input as git would. `folder` is for a key's file."""
        config, kind = self._config, self._config.get("gpg.format", "openpgp")
        key, signer = config.get("user.signingkey", ""), config.get(f"gpg.{kind}.program")
        if kind != "ssh":
            signer = signer or ("gpgsm" if kind == "x509" else config.get("gpg.program", "gpg"))
            key = key or f"{config.get('user.name', '')} <{config.get('user.email', '')}>"
            return [signer, "--status-fd=2", "-bsau", key]
        if not key and (command := config.get("gpg.ssh.defaultkeycommand")):
            key = os.fsdecode((await self._run(["sh", "-c", command]))[1]).partition("\n")[0]
        if key.startswith(("key::", "ssh-")):  # a public key, whose other half the agent has
            Path(folder, "key.pub").write_text(key.removeprefix("key::"))
            key = f"{folder}/key.pub"
        path = os.path.join(self._layout.original, with_home(key, self._layout.home))
        return [signer or "ssh-keygen", "-Y", "sign", "-n", "git", "-f", path]

    async def _run(self, words: Sequence[str], given: bytes = b"") -> tuple[int, bytes, str]:
        """Run a program. Returns its status, its output and its last error message."""
        try:
            async with asyncio.timeout(_SECONDS):
                status, output, errors = await capture(words, given, cwd="/", env=self.environ)
        except OSError as error:
            cause = error.strerror or f"no answer in {_SECONDS} s"
            raise LoginError(f"{words[0]} could not be run outside the sandbox: {cause}.") from None
        return status, output, last_message(errors)


def last_message(errors: bytes) -> str:
    """Return the end of a program's error output, without gpg's status lines."""
    lines = (x for x in errors.decode(errors="replace").splitlines() if not x.startswith("[GNUPG"))
    return " ".join(list(lines)[-2:])[:400]


def _as_variables(entries: ConfigEntries) -> dict[str, str]:
    """Return the variables that give git these settings, ahead of any file's."""
    variables = {"GIT_CONFIG_COUNT": str(len(entries))}
    for number, (key, value) in enumerate(entries):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def _helper_folder(cache: str, programs: str) -> str:
    """Return a folder with a program for each of the helper's roles, which is made only once.

    Git prefers its own HTTP helper to any other, so its folder of `programs` is copied as links.
    """
    source, python = Path(git_helper.__file__).read_bytes(), base_python()
    names = sorted(os.listdir(programs)) if programs else []
    folder = f"{cache}/git-{digest_of(source + ascii([python, programs, names]).encode())[:12]}"
    if os.path.isdir(folder):
        return folder
    draft = Path(tempfile.mkdtemp(dir=cache))
    (draft / "helper.py").write_bytes(source)
    (draft / "programs").mkdir()
    roles = {"ssh": ["ssh"], "sign": ["sign"]}
    for name in names:
        if name in ("git-remote-http", "git-remote-https"):
            roles[f"programs/{name}"] = ["http", f"{programs}/{name}"]
        else:
            (draft / "programs" / name).symlink_to(f"{programs}/{name}")
    for name, words in roles.items():
        command = shlex.join([python, "-IS", f"{folder}/helper.py", *words])
        (draft / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        (draft / name).chmod(0o755)
    with contextlib.suppress(OSError):  # another session was quicker
        draft.rename(folder)
    shutil.rmtree(draft, ignore_errors=True)
    return folder
