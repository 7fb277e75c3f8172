"""Relays git's fetches and pushes with the user's login, and has commits signed.

Only git's own requests are passed on, to hosts that the router admits. A push waits until the
session has judged the refs that it names. No answer to the sandbox carries the login.
"""

import asyncio
import contextlib
import os
import re
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from subprocess import PIPE
from urllib.parse import quote, unquote

import h11
import httpx2

from redea.errors import UsageError
from redea.network.admitted import AdmittedTransport
from redea.network.authorities import trust_authorities
from redea.processes import async_child
from redea.sandbox.contract import RefUpdate, UserAccess
from redea.sandbox.hosts import Address
from redea.sandbox.network.git_helper import GIT_HOST
from redea.sandbox.network.git_login import GitLogin, LoginError, last_message
from redea.sandbox.network.proxy import next_event
from redea.sandbox.network.router import Refusal, Router, checked_host
from redea.sandbox.network.streams import SandboxStream, copy_in, copy_out

_MAX_HELD_BYTES = 16 << 20  # of a push's list of refs, or of what is signed
_REPOSITORY = r"(?:/(?!\.\.?/)(?:[\w.~+@-]|%20)+)*"
_SERVICE = r"git-(?:upload|receive)-pack"
_HTTP_TARGET = rf"/(https?)/([\w.%-]+)({_REPOSITORY})/(info/refs\?service={_SERVICE}|{_SERVICE})"
_HTTP_AUTHORITY = r"([\w.+%-]+@)?[\w.:\[\]-]+"
_SSH_COMMAND = rf"({_SERVICE}) '((?!-)[\w./~+@ -]+)'"
_SSH_DESTINATION = r"(?:\w[\w.+-]*@)?[\w:][\w.:-]*"
_SSH_OPTIONS = (
    "-T -oBatchMode=yes -oForwardAgent=no -oForwardX11=no -oClearAllForwardings=yes "
    "-oPermitLocalCommand=no -oRemoteCommand=none -oSendEnv=GIT_PROTOCOL"
)
_REF_UPDATE = rb"([0-9a-f]{40,64}) ([0-9a-f]{40,64}) (refs/[^\x00-\x20\x7f]+)(?:\0.*)?\n?"
_SENT_ON = ("content-type", "content-encoding", "accept", "git-protocol", "user-agent")
_OK = b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"


class GitRelay:
    """Serves the requests of `git_helper`. A failure that git would not show goes to `note`."""

    def __init__(
        self, login: GitLogin, router: Router, user: UserAccess, note: Callable[[str], None]
    ) -> None:
        self._login, self._router, self._user, self._note = login, router, user, note
        self._authorizations: dict[str, str] = {}  # by repository

    async def serve(self, client: SandboxStream, parser: h11.Connection, head: h11.Request) -> None:
        fields = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        path = head.target.decode().removeprefix(f"http://{GIT_HOST}")
        try:
            if head.method == b"CONNECT":
                await self._ssh(client, {name: unquote(value) for name, value in fields.items()})
            elif path == "/sign":
                payload = await _read_whole(_body(parser, client))
                await client.send(_OK + await self._login.sign(payload))
            elif target := re.fullmatch(_HTTP_TARGET, path, re.ASCII):
                await self._http(client, target, fields, _body(parser, client))
            else:
                raise LoginError("The user's login is used only for git's fetches and pushes.")
        except (LoginError, UsageError) as error:
            raise Refusal(403, str(error)) from None

    def _admission(
        self, url: str, *, is_push: bool
    ) -> Callable[[str, int], Awaitable[list[Address]]]:
        """The check of a host. One that the user has approved a push to needs no second answer."""
        approved = is_push and self._user.has_approved_push_to(url)
        return partial(self._router.admit, approved=approved)

    async def _checked_push(self, url: str, chunks: AsyncIterator[bytes]) -> bytes:
        """Read a push as far as the end of its refs, and return those bytes if it may be made."""
        data, updates = await _read_ref_updates(chunks)
        remote = self._login.remote_name(url)
        if updates and (refusal := await self._user.refusal_to_push(url, remote, updates)):
            raise Refusal(403, refusal)
        return data

    async def _http(
        self,
        client: SandboxStream,
        target: re.Match[str],
        fields: dict[str, str],
        body: AsyncIterator[bytes],
    ) -> None:
        """Pass on one request of git's HTTP protocol, with the user's login and TLS settings."""
        scheme, authority, path, operation = target.groups()
        if not re.fullmatch(_HTTP_AUTHORITY, authority := unquote(authority), re.ASCII):
            raise LoginError(f"{authority!r} is not the name of a server.")
        with_user = f"{scheme}://{authority}{path}"
        repository = f"{scheme}://{authority.rpartition('@')[2]}{path}"
        headers = [(name, fields[name]) for name in _SENT_ON if name in fields]
        is_post = not operation.startswith("info/")
        if operation == "git-receive-pack":
            if "content-encoding" in fields:  # which could hide its refs
                raise LoginError("A push must not be compressed.")
            body = _preceded(await self._checked_push(repository, body), body)
        settings = await self._login.http_settings(with_user)
        extra = (value.partition(":") for key, value in settings if key == "http.extraheader")
        headers += [(name, value.strip()) for name, _, value in extra if name]
        admit = self._admission(repository, is_push=operation.endswith("git-receive-pack"))
        transport = AdmittedTransport(admit, self._login.environ, self._tls(settings))

        async def send() -> httpx2.Response:
            login = self._authorizations.get(with_user)
            request = httpx2.Request(
                "POST" if is_post else "GET",
                f"{repository}/{operation}",
                headers=headers + ([("authorization", login)] if login else []),
                content=body if is_post else None,
            )
            return await transport.handle_async_request(request)

        try:
            async with transport:
                if operation == "git-receive-pack" and with_user not in self._authorizations:
                    await self._log_in(with_user)  # now, since its body cannot be sent twice
                response = await send()
                is_refused = response.status_code == httpx2.codes.UNAUTHORIZED
                if is_refused and not is_post and await self._log_in(with_user):
                    response = await send()
                await self._pass_on(response, client, httpx2.URL(f"{repository}/{operation}"))
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise Refusal(502, f"{repository} cannot be reached: {error}") from None

    async def _log_in(self, repository: str) -> bool:
        """Get the user's login for a repository and keep it. Returns whether there is one."""
        if login := await self._login.authorization(repository, httpx2.URL(repository).host):
            self._authorizations[repository] = login
        return bool(login)

    def _tls(self, settings: list[tuple[str, str]]) -> Callable[[], ssl.SSLContext]:
        """Return a function that makes the TLS context which the user's settings describe."""
        environ, values = self._login.environ, {k: os.path.expanduser(v) for k, v in settings}

        def context() -> ssl.SSLContext:
            made = trust_authorities(ssl.create_default_context(), environ)
            try:
                if authorities := environ.get("GIT_SSL_CAINFO") or values.get("http.sslcainfo"):
                    made.load_verify_locations(authorities)
                if certificate := values.get("http.sslcert"):
                    made.load_cert_chain(certificate, values.get("http.sslkey"), password="")
            except OSError as error:
                raise LoginError(f"A certificate in git's config is unusable: {error}") from None
            if values.get("http.sslverify") == "false":
                made.check_hostname, made.verify_mode = False, ssl.CERT_NONE
            return made

        return context

    async def _pass_on(
        self, response: httpx2.Response, client: SandboxStream, url: httpx2.URL
    ) -> None:
        """Send a response to git, without the headers that could carry a login, such as cookies."""
        if response.status_code == httpx2.codes.UNAUTHORIZED:
            raise LoginError(
                f"{url.host} wants a login, and the user's credential helper gave none that it "
                f"accepts. They can store one by fetching outside the sandbox. {self._login.advice}"
            )
        names = ("content-type", "content-encoding")
        lines = [f"{name}: {response.headers[name]}" for name in names if name in response.headers]
        if location := response.headers.get("location"):  # it is judged like any other address
            moved = url.join(location)
            place = f"{moved.scheme}/{quote(moved.netloc, safe='')}{moved.raw_path.decode()}"
            lines.append(f"location: http://{GIT_HOST}/{place}")
        head = [f"HTTP/1.1 {response.status_code} Relayed", "connection: close", *lines, "", ""]
        await client.send("\r\n".join(head).encode("latin-1", "replace"))
        async for data in response.aiter_raw():
            if not await client.send(data):
                break

    async def _ssh(self, client: SandboxStream, fields: dict[str, str]) -> None:
        """Run the user's ssh for one fetch or push."""
        destination, port = fields.get("destination", ""), fields.get("port", "")
        command = re.fullmatch(_SSH_COMMAND, fields.get("command", ""), re.ASCII)
        if not (command and re.fullmatch(_SSH_DESTINATION, destination, re.ASCII)):
            raise LoginError("The user's ssh login is used only for git's fetches and pushes.")
        if not re.fullmatch(r"[0-9]{0,5}", port):
            raise LoginError(f"{port!r} is not a port.")
        words = [*_SSH_OPTIONS.split(), *(["-p", port] if port else []), destination]
        host, real_port = await self._login.ssh_target(words)
        url = f"ssh://{destination}{port and ':'}{port}/{command[2].removeprefix('/')}"
        is_push = command[1] == "git-receive-pack"
        await self._admission(url, is_push=is_push)(checked_host(host, real_port), real_port)
        version = re.fullmatch(r"version=[012]", fields.get("git-protocol", ""))
        env = self._login.environ | {"GIT_PROTOCOL": version[0] if version else ""}
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        async with async_child(
            self._login.ssh_command(*words, command[0]), cwd="/", env=env, **pipes
        ) as process:
            await client.send(_OK)
            await self._exchange(client, process, url, is_push=is_push)

    async def _exchange(
        self, client: SandboxStream, ssh: asyncio.subprocess.Process, url: str, *, is_push: bool
    ) -> None:
        """Join git to ssh, until ssh ends or a push is refused."""
        assert ssh.stdin and ssh.stdout and ssh.stderr
        stdin, errors = ssh.stdin, asyncio.create_task(ssh.stderr.read())

        async def upload() -> None:
            try:
                if is_push:
                    stdin.write(await self._checked_push(url, _chunks(client)))
                await copy_out(client, stdin)
            except (Refusal, LoginError) as refusal:
                self._note(refusal.reason if isinstance(refusal, Refusal) else str(refusal))
                errors.cancel()
            except OSError:  # ssh has ended, and says why
                pass
            finally:
                stdin.close()

        sending = asyncio.create_task(upload())
        try:
            if await copy_in(ssh.stdout, client) and await ssh.wait() and not errors.cancelled():
                cause = last_message(await errors)
                self._note(f"ssh failed outside the sandbox: {cause} {self._login.advice}".strip())
        finally:
            sending.cancel()
            errors.cancel()
            with contextlib.suppress(ProcessLookupError):
                ssh.kill()


async def _chunks(client: SandboxStream) -> AsyncIterator[bytes]:
    while data := await client.read():
        yield data


async def _body(parser: h11.Connection, client: SandboxStream) -> AsyncIterator[bytes]:
    while isinstance(event := await next_event(parser, client), h11.Data):
        yield bytes(event.data)


async def _preceded(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    yield first
    async for data in rest:
        yield data


async def _read_whole(chunks: AsyncIterator[bytes]) -> bytes:
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > _MAX_HELD_BYTES:
            raise LoginError("That is too large to be a commit or a tag.")
    return bytes(data)


async def _read_ref_updates(chunks: AsyncIterator[bytes]) -> tuple[bytes, list[RefUpdate]]:
    """Read the list of refs with which a push begins. Returns all that was read, and the list."""
    data, at, updates = bytearray(), 0, list[RefUpdate]()

    async def take(size: int) -> bytes:
        nonlocal at
        while len(data) < at + size <= _MAX_HELD_BYTES and (chunk := await anext(chunks, b"")):
            data.extend(chunk)
        at += size
        return bytes(data[at - size : at])

    while (length := await take(4)) != b"0000":
        if not data:  # git gave up before it had asked for anything
            return b"", []
        size = int(length, 16) - 4 if re.fullmatch(rb"[0-9a-f]{4}", length) else 0
        line = await take(size) if size > 0 else b""
        if update := re.fullmatch(_REF_UPDATE, line, re.DOTALL):
            updates.append(RefUpdate(*(part.decode(errors="replace") for part in update.groups())))
        elif not re.fullmatch(rb"shallow [0-9a-f]+\n?", line):
            raise LoginError("This push does not list its refs plainly, as with --signed.")
    return bytes(data), updates
