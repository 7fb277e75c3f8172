"""Finds a workflow's gates and approvals whose files have changed since they passed.

Both are called checks here. A check binds the next ordinary step, and every later step that gets
one of its files. If a later check of the same kind has passed a newer version, that one counts.

A stale check is normally dropped from the log and done again. If an ordinary step has run since,
that step must keep its place and its arguments. The check is then repeated beside the workflow, as
a step at the negative place `~place`, whose result the workflow's code never sees.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from redea.engine.access.binding import fingerprints, too_large
from redea.engine.call_context import CallContext
from redea.engine.runtime import Runtime
from redea.extensions.flow import FlowStep
from redea.extensions.identity import plain_values, values_in_function
from redea.session.events import ToolResult
from redea.session.messages import valid
from redea.tools.contract import Refused

Digests = dict[str, str | None]  # by path, which is relative if it is in the workspace

_MAX_PATH_CHARS = 4096


class Checks:
    """The checks that a workflow has come to, and the files that they bind."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._checks: dict[int, FlowStep[Any]] = {}  # by place
        self._reached = -1

    def forget(self) -> None:
        self._checks.clear()

    def note(self, place: int, step: FlowStep[Any]) -> None:
        """Take note of a step that the workflow's code has come to."""
        self._reached = place
        if step.kind in ("gate", "approve"):
            self._checks[place] = step

    async def digests(self, paths: Iterable[str]) -> Digests:
        """What these files and folders hold now. Steps run on the host, so they are read there."""
        absolute = {self._relative(path): self._absolute(path) for path in paths}
        ctx = CallContext(self._runtime, "")
        found = await fingerprints(ctx, absolute.values(), confined=False)
        if problem := too_large(found):
            raise Refused(f"{problem} Name a smaller folder, or an archive of it.")
        return {name: found[path].digest for name, path in absolute.items()}

    def files_of_gate(self, gate: FlowStep[Any], resolved: Iterable[str]) -> list[str]:
        """The paths that a gate binds: each `Path`, and each string that names a project's file.

        `resolved` are the parameters that it declares as paths, with their links followed.
        """
        resolved, paths = set(resolved), []
        for value in plain_values([gate.args, gate.kwargs]):
            if isinstance(value, str | os.PathLike) and _may_be_path(name := os.fspath(value)):
                path = self._absolute(name)
                is_file = _holds(self._absolute(""), path) and os.path.exists(path)
                if is_file or not isinstance(value, str) or os.path.realpath(path) in resolved:
                    paths.append(path)
        return [*paths, *sorted(resolved - set(map(os.path.realpath, paths)))]

    async def first_stale(self, step: FlowStep[Any] | None) -> tuple[int, str] | None:
        """The place of a check to repeat before this step, and the path that changed.

        None stands for the workflow's answer.
        """
        if not self._checks or (step and step.kind in ("gate", "sleep")):
            return None
        last_effect = self._last_ordinary(("ok", "unknown"))
        given = self._paths_given(step) if step else []
        for place, files in sorted(self._in_force(last_effect).items()):
            # Before an approval only gates are repeated, so nobody is asked about a failing file.
            if step and step.kind == "approve" == self._checks[place].kind:
                continue
            is_next = place > last_effect
            if not (paths := [path for path in files if is_next or self._is_given(path, given)]):
                continue
            try:
                now = await self.digests(files)
            except Refused:
                return place, paths[0]
            # A step may have moved the file away, and then nothing unapproved can go out.
            if changed := [p for p in paths if now[p] != files[p] and (now[p] or is_next)]:
                return place, changed[0]
        return None

    def can_drop(self, place: int) -> bool:
        """Whether no ordinary step has run since this check."""
        return place > self._last_ordinary(("ok", "unknown", "error", "denied"))

    def _last_ordinary(self, statuses: tuple[str, ...]) -> int:
        """The place of the last step that is no check or sleep, and has one of these statuses."""
        for place in range(self._reached, -1, -1):
            step = self._runtime.log.state.workflow_steps.get(place)
            is_ordinary = step and place not in self._checks and step.call.name != "sleep"
            if step and is_ordinary and step.result and step.result.status in statuses:
                return place
        return -1

    def _in_force(self, last_effect: int) -> dict[int, Digests]:
        """By place, the files that each passed check still binds."""
        recorded, bound = self._runtime.log.state.workflow_steps, dict[int, Digests]()
        latest: dict[tuple[str, str], Digests] = {}  # by the kind of check
        for place, check in sorted(self._checks.items(), reverse=True):
            results = (recorded[p].result for p in (~place, place) if p in recorded)
            if not (files := next(filter(None, map(_bound_files, results)), None)):
                continue
            approvers = str(check.kwargs.get("by")) if check.kind == "approve" else ""
            later = latest.setdefault((recorded[place].call.name, approvers), {})
            bound[place] = {}
            for path, digest in files.items():
                name = self._relative(path)  # version 0.1.0 recorded absolute paths
                if later.setdefault(name, digest) == digest or place > last_effect:
                    bound[place][name] = digest
        return bound

    def _paths_given(self, step: FlowStep[Any]) -> list[tuple[str, bool]]:
        """The paths that a step may use, each with whether it is among the arguments."""
        folders = {self._absolute(""), os.getcwd()}
        own = values_in_function(step.function) if step.function else ()
        return [
            (resolve(os.path.join(folder, name)), is_argument)
            for values, is_argument in (
                (plain_values([step.args, step.kwargs]), True),
                (own, False),
            )
            for name in _names_in(values)
            for folder in folders
            if os.path.lexists(os.path.join(folder, name))
            for resolve in (os.path.normpath, os.path.realpath)
        ]

    def _is_given(self, path: str, given: list[tuple[str, bool]]) -> bool:
        # Code names the workspace for many reasons, so only an argument counts for all it holds.
        return any(
            _holds(bound, other) or (is_argument and _holds(other, bound))
            for bound in {self._absolute(path), os.path.realpath(self._absolute(path))}
            for other, is_argument in given
        )

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._runtime.log.state.workspace, path))

    def _relative(self, path: str) -> str:
        return self._absolute(path).removeprefix(f"{self._absolute('')}/")


def _bound_files(result: ToolResult | None) -> Mapping[str, str | None] | None:
    view = result.view if result and result.status == "ok" else None
    return view["files"] if view and view.get("type") == "bound" else None


def _names_in(values: Iterable[Any]) -> set[str]:
    """Each text that may be a path, and its words, since it may be a prompt or a command."""
    names: set[str] = set()
    for value in values:
        if isinstance(value, str | os.PathLike):
            words = re.split(r"""[\s'"`=,;:()<>|@*?]""", text := str(os.fspath(value)))
            names.update([text, *words, *(word.rstrip(".!") for word in words)])
    return set(filter(_may_be_path, names))


def _may_be_path(text: str) -> bool:
    return 0 < len(text) <= _MAX_PATH_CHARS and "\0" not in text and valid(text) == text


def _holds(folder: str, path: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
