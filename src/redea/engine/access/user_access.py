"""Answers the sandbox about the user's side of it: their ports, login to git, and grants."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from redea.config.declarations import ATTENDED
from redea.config.options import Options
from redea.engine.access.approval import Permissions
from redea.engine.access.network_approval import granted_hosts
from redea.engine.access.pushes import PlannedPush, describe_updates, grant_to_push, short_name
from redea.engine.log import Log
from redea.engine.services import Services
from redea.sandbox.contract import Grant, RefUpdate
from redea.sandbox.settings import GIT_LOGIN, PUBLISH
from redea.session.commands import Set
from redea.session.events import ApprovalRequested, Listening
from redea.settings.declare import Setting, Settings


class SessionAccess:
    """The `UserAccess` of one session. `wake` has its driver commit what was recorded."""

    def __init__(
        self,
        services: Services,
        log: Log,
        settings: Callable[[], Settings],
        permissions: Permissions,
        options: Options,
        wake: Callable[[], None],
    ) -> None:
        self._log, self._settings, self._permissions = log, settings, permissions
        self._services, self._options, self._wake = services, options, wake
        self._approved: dict[str, Sequence[PlannedPush]] = {}  # by the key of their call
        self._approved_by_person: set[str] = set()  # those keys for which no rule stood in
        self._running: set[str] = set()
        self.published_ports: set[int] = set()

    def is_granted(self, setting: Setting[Any]) -> bool:
        """Whether a setting that lends the user's rights is on. On a server the default is off."""
        value = self._settings()[setting]
        return not self._options.has_remote_users if value is None else bool(value)

    @property
    def uses_git_login(self) -> bool:
        return self.is_granted(GIT_LOGIN)

    def other_hosts(self) -> list[str]:
        return ["*"] if self._settings()[ATTENDED] else self.granted_hosts()

    def granted_hosts(self) -> list[str]:
        """The hosts that approvals have allowed for the session or the project."""
        return list(dict.fromkeys(granted_hosts(self._permissions.grants()).values()))

    async def offer(self, grant: Grant) -> bool:
        # A server's settings are a ceiling, and a subagent's are its parent's.
        if self._options.has_remote_users or self._log.state.parent_session:
            return False
        summary = f"add {', '.join(grant.values)} to {grant.key}, for this session"
        jobs = any(not job.end for job in self._log.state.jobs.values())
        ends_jobs = " It starts the sandbox anew, which ends its jobs." * (
            jobs and grant.needs_restart
        )
        request = ApprovalRequested(
            "", "access", summary, f"{grant.cause} {grant.exposes}{ends_jobs}"
        )
        if not await self._permissions.network.ask_now(summary, request):
            return False
        values = [*self._settings().values.get(grant.key, ()), *grant.values]
        change = Set({grant.key: values}, id=self._services.new_id(), actor="redea")
        return await self._services.store.send(self._log.session, change, {})

    def on_listening(self, port: int, published_at: int | None) -> None:
        if self._log.state.parent_session or self._options.hostile_project:
            return
        if published_at:
            self._log.record(Listening(port, f"http://localhost:{published_at}"))
        else:
            ports = ",".join(map(str, [*self._settings()[PUBLISH], port]))
            is_attended = self._settings()[ATTENDED] or self._options.supervised
            remedy = f"/publish {port}" if is_attended else f"--set 'network.publish=[{ports}]'"
            self._log.record(Listening(port, remedy=remedy))
        self._wake()

    @contextlib.contextmanager
    def approved(
        self, key: str, pushes: Sequence[PlannedPush], *, by_person: bool
    ) -> Iterator[None]:
        """Let a call make these pushes, until it has ended, and any job that it became."""
        if pushes:
            self._approved[key] = pushes
        if pushes and by_person:
            self._approved_by_person.add(key)
        self._running.add(key)
        try:
            yield
        finally:
            self._running.remove(key)

    def _live_pushes(self, keys: Iterable[str]) -> list[PlannedPush]:
        """The pushes of those calls that are still running, if only as jobs."""
        jobs = {job.origin.key for job in self._log.state.jobs.values() if not job.end}
        live = (key for key in keys if key in self._running or key in jobs)
        return [push for key in live for push in self._approved[key]]

    def has_approved_push_to(self, url: str) -> bool:
        # Someone who drives a server's session must not get past the server's list of hosts.
        if self._options.has_remote_users:
            return False
        approved = self._live_pushes(self._approved_by_person)
        is_granted = grant_to_push(url) in self._permissions.grants()
        return is_granted or any(push.goes_to(url) for push in approved)

    async def refusal_to_push(self, url: str, remote: str, updates: Sequence[RefUpdate]) -> str:
        what, permissions = f"push {describe_updates(updates)} to {url}", self._permissions
        commands = [
            ("git", "push", remote or url, *["--delete"] * one.deletes, short_name(one))
            for one in updates
        ]
        verdicts = [permissions.judge_push(words) for words in commands]
        if denial := next((one for one in verdicts if one.decision == "deny"), None):
            return f"The sandbox refused to {what}. {denial.reason}"
        planned = self._live_pushes(self._approved)
        if all(
            verdict.decision == "allow" or any(push.covers(url, update) for push in planned)
            for update, verdict in zip(updates, verdicts, strict=True)
        ):
            return ""
        approvers = next((one.approvers for one in verdicts if one.approvers), ())
        reason = "It uses your login, and was not part of a command that you approved."
        request = ApprovalRequested(
            "", "access", what, reason, approvers=approvers, needs=GIT_LOGIN.key
        )
        if await permissions.network.ask_now(repr((url, updates)), request):
            return ""
        return (
            f"The sandbox refused to {what}, as that was not approved. Run `git push REMOTE REF` "
            "as a command of its own, and the user is asked. The rule `bash(git push)` allows all."
        )
