"""Runs the user's and the project's hooks at their points in a session, and acts on the answers.

What each hook printed is committed as soon as it ends, under the name of its occasion. When a step
is taken again, as after an approval or a crash, that record answers in its place.
"""

import contextlib
import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec import to_builtins
from msgspec.structs import replace

from redea.context.truncation import clip
from redea.directors.contract import Continue, Director, Pass, Turn, Verdict, Yield
from redea.engine.runtime import Runtime
from redea.hooks import protocol
from redea.hooks.protocol import Answer, ToolUse
from redea.hooks.settings import HOOKS, Event, Hook
from redea.inference.contract import Delta
from redea.policy.judge import Subject
from redea.sandbox.contract import Command, Exit, FileError, Sandbox
from redea.sandbox.paths import moved
from redea.session.changes import Exported, digest_of
from redea.session.events import Alert, CallRewritten, HookRan, Learned, Notice, RunStopped
from redea.session.messages import Call, Json, ResultStatus, arguments_of, valid
from redea.text import abridged, duration, one_line
from redea.tools.aliases import with_translation
from redea.workspace.copies.mounting import in_namespace

_MAX_PRINTED = 1 << 20  # bytes
_MAX_OBJECTIONS = 8  # in a row, to the model's stopping
_GUARDS = ("PreToolUse", "PermissionRequest")
_CANNOT_BLOCK = (  # so an objection goes to the user
    "SessionStart",
    "SubagentStart",
    "SessionEnd",
    "PostCompact",
    "Notification",
    "StopFailure",
)
_SECONDS_AT_END = 10.0  # for each hook of a session's end, which nobody wants to wait for
# The sandbox merges a command's two streams, so this prints the errors after a NUL.
_WRAPPER = """\
errors=$(mktemp) exports=$(mktemp)
CLAUDE_ENV_FILE=$exports eval "$REDEA_HOOK" 2>"$errors"; status=$?
printf '\\0'; cat "$errors"; . "$exports" >/dev/null 2>&1; rm -f "$errors" "$exports"; exit $status
"""


class CallVerdict(NamedTuple):
    """What the hooks before a call have decided together."""

    denial: str = ""
    question: str = ""
    approved: bool = False  # the mode need not ask. The rules still apply.


class Hooks:
    """The hooks of one session."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._log = runtime, runtime.log
        self._is_subagent = bool(runtime.parent and not runtime.log.state.is_attempt)

    def any_for(self, *events: Event) -> bool:
        return any(hook.event in events for hook in self._runtime.settings[HOOKS])

    # The points of a session

    async def session_start(self, source: str) -> None:
        """`source` is "startup", "resume" or "compact"."""
        if self._is_subagent and source == "startup":
            self._tell(await self._fire("SubagentStart", "start", {}, writes=True))
        elif not self._runtime.parent:
            occasion = "start" if source == "startup" else f"{source} {self._log.next_seq}"
            given = {"source": source}
            self._tell(await self._fire("SessionStart", occasion, given, source, writes=True))

    async def session_end(self) -> None:
        if not self._runtime.parent:
            await self._fire(
                "SessionEnd", f"end {self._log.next_seq}", {"reason": "other"}, "other"
            )

    async def prompt(self, seq: int, text: str) -> str:
        """Returns why the user's message may not be sent, or "" if it may."""
        answers = await self._fire("UserPromptSubmit", f"message {seq}", {"prompt": text})
        if refusal := _joined(answer.objection or answer.stop for answer in answers):
            return f"A hook refused the message: {refusal}"
        self._tell(answers)
        return ""

    async def before_call(self, call: Call) -> CallVerdict:
        """If a hook changes the arguments, the state's open call has the new ones afterwards."""
        if not self.any_for("PreToolUse"):
            return CallVerdict()
        state = self._log.state
        uses, by_use = protocol.tool_uses(call, state.cwd), list[list[Answer]]()
        for number, use in enumerate(uses):
            given = self._about(call, use)
            by_use.append(await self._fire("PreToolUse", f"{call.id} {number}", given, use=use))
        answers = [answer for found in by_use for answer in found]
        if denial := _joined(answer.objection or answer.stop for answer in answers):
            return CallVerdict(f"A hook refused it: {denial}")
        if changed := [answer.new_input for answer in answers if answer.new_input is not None]:
            if len(uses) > 1 or call.name in ("job", "apply_patch"):
                return CallVerdict("A hook changes its input. Make each change as a plain call.")
            self._rewrite(call, changed[-1])
        question = _joined(answer.question for answer in answers)
        return CallVerdict("", question and f"A hook asks: {question}", _all_approve(by_use))

    async def on_request(self, call: Call) -> CallVerdict:
        """A person is about to be asked about a call."""
        by_use = [
            await self._fire("PermissionRequest", f"{call.id} {n}", self._about(call, use), use=use)
            for n, use in enumerate(protocol.tool_uses(call, self._log.state.cwd))
        ]
        denial = _joined(answer.objection for found in by_use for answer in found)
        return CallVerdict(denial and f"A hook refused it: {denial}", "", _all_approve(by_use))

    async def notify(self, kind: str, message: str) -> None:
        """`kind` is "permission_prompt" or "idle_prompt"."""
        given = {"notification_type": kind, "message": message}
        await self._fire("Notification", str(self._log.next_seq), given, kind)

    async def run_failed(self, cause: str) -> None:
        given = {"error": "unknown", "error_details": cause}
        await self._fire("StopFailure", str(self._log.next_seq), given, "unknown")

    async def after_call(self, call: Call, status: ResultStatus, text: str, *, wrote: bool) -> None:
        event: Event = "PostToolUse" if status == "ok" else "PostToolUseFailure"
        uses = protocol.tool_uses(call, self._log.state.cwd) if self.any_for(event) else []
        known = dict(self._log.state.revised)
        for number, use in enumerate(uses):
            given = self._about(call, use)
            if status == "ok":
                given["tool_response"] = protocol.tool_response(use, text)
            else:
                given |= {"error": text, "is_interrupt": False}
            answers = await self._fire(event, f"{call.id} {number}", given, use=use, writes=wrote)
            if objection := _joined(answer.objection for answer in answers):
                self._log.record(Notice(f"A hook objects to your {call.name} call: {objection}"))
        self._tell_revised(known)

    def _tell_revised(self, known: Mapping[str, str]) -> None:
        """Name the files that are no longer as the model knows them, as after a formatter."""
        state = self._log.state
        paths = [path for path, digest in state.revised.items() if known.get(path) != digest]
        if names := ", ".join(abridged([x.removeprefix(f"{state.cwd}/") for x in paths], 10)):
            self._log.record(Notice(f"A hook then changed {names}, so your view of it is old."))

    async def before_compaction(self, focus: str | None) -> str:
        """`focus` is None unless the user asked. Returns a hook's objection, or ""."""
        trigger, occasion = _trigger(focus), f"compaction {self._log.state.history.revision}"
        given = {"trigger": trigger, "custom_instructions": focus or ""}
        return _joined(
            x.objection for x in await self._fire("PreCompact", occasion, given, trigger)
        )

    async def after_compaction(self, focus: str | None) -> None:
        trigger, occasion = _trigger(focus), f"compaction {self._log.state.history.revision}"
        await self._fire("PostCompact", occasion, {"trigger": trigger}, trigger)
        await self.session_start("compact")

    @property
    def stop_event(self) -> Event:
        return "SubagentStop" if self._is_subagent else "Stop"

    async def stop(self, *, has_objected: bool) -> list[Answer]:
        given = {"stop_hook_active": has_objected, "last_assistant_message": self._log.state.answer}
        return await self._fire(self.stop_event, "answer", given, writes=True)

    def give_up(self) -> None:
        text = f"A stop hook has objected {_MAX_OBJECTIONS} times in a row, so the run ends anyway."
        self._log.record(Alert(text))

    # Running

    def _about(self, call: Call, use: ToolUse) -> Json:
        return {"tool_name": use.name, "tool_input": use.input, "tool_use_id": call.id}

    def _rewrite(self, call: Call, new_input: Json) -> None:
        given = arguments_of(call)
        if call.name == "mcp":
            new_input = given | {"arguments": new_input}
        elif isinstance(timeout := new_input.get("timeout"), int | float) and call.name == "bash":
            new_input = new_input | {"timeout": timeout / 1000}
        changed = Call(call.id, call.name, json.dumps(new_input))
        changed = with_translation(changed, self._runtime.tools.by_name).understood
        if arguments_of(changed) != given:
            self._log.record(CallRewritten(call.id, changed.arguments))

    def _tell(self, answers: Sequence[Answer]) -> None:
        """Give the model the context that hooks have added."""
        if text := _joined(answer.for_model for answer in answers):
            self._log.record(Notice(f"A hook says:\n{text}"))

    async def _fire(
        self,
        event: Event,
        occasion: str,
        given: Json,
        *names: str,
        use: ToolUse | None = None,
        writes: bool = False,
    ) -> list[Answer]:
        """Run the hooks that match, in order. With `writes`, what they change is the session's."""
        answers, state = [], self._log.state
        hooks = [x for x in self._runtime.settings[HOOKS] if self._applies(x, event, names, use)]
        for hook in {(hook.command, hook.project): hook for hook in hooks}.values():
            key = f"{event} {occasion} {digest_of(ascii(to_builtins(hook)).encode())[:12]}"
            is_new = key not in state.hook_runs
            ran = await self._run(hook, key, given, writes) if is_new else state.hook_runs[key]
            answer = protocol.read_answer(event, ran.command, ran.status, ran.output, ran.errors)
            answer = Answer(for_user=answer.for_user) if hook.only_observes else answer
            answer = replace(answer, for_model=clip(answer.for_model, self._runtime.output_budget))
            if is_new:
                self._log.record(ran)
                self._act_on(event, answer, is_about_call=use is not None)
                await self._log.commit()
            answers.append(answer)
        return answers

    def _act_on(self, event: Event, answer: Answer, *, is_about_call: bool) -> None:
        """Record what follows from an answer whatever the other hooks say."""
        if is_about_call:
            self._tell([answer])
        if answer.stop and is_about_call:
            self._log.record(RunStopped(f"A hook stopped the run: {answer.stop}"))
        for text in filter(None, [answer.for_user, event in _CANNOT_BLOCK and answer.objection]):
            self._log.record(Alert(clip(str(text), 2000)))

    def _applies(self, hook: Hook, event: Event, names: Sequence[str], use: ToolUse | None) -> bool:
        if hook.event != event or not hook.matches(*(use.names if use else names)):
            return False
        return not hook.when or bool(
            use and self._runtime.permissions.may_apply(hook.when, _subject(use))
        )

    async def _run(self, hook: Hook, key: str, given: Json, writes: bool) -> HookRan:
        runtime, files, state = self._runtime, self._runtime.files, self._log.state
        sandbox = runtime.sandbox if hook.project else runtime.unconfined
        folder = moved(hook.project or files.path, files.original, files.path)
        common = {
            "session_id": self._log.session,
            "transcript_path": os.devnull,
            "cwd": state.cwd,
            "permission_mode": protocol.PERMISSION_MODES[runtime.mode],
            "hook_event_name": hook.event,
        }
        given = common | given | ({"agent_id": self._log.session} if self._is_subagent else {})
        words = ["bash", "-c", hook.command]
        if not hook.project and files.namespace:  # so that it sees the copy, as the sandbox does
            words = in_namespace(files.namespace, folder, words)
        elif not hook.project and hook.event in _GUARDS:  # which may name the real folder
            folder, given = files.original, _moved_paths(given, files.path, files.original)
        seconds = min(hook.timeout, _SECONDS_AT_END) if hook.event == "SessionEnd" else hook.timeout
        variables = {"REDEA_HOOK": shlex.join(words), "CLAUDE_PROJECT_DIR": folder}
        name = one_line(runtime.redactor.text(hook.command), 200)
        self._log.observer.delta(Delta("status", f"Running the hook {name}"))
        command = Command(_WRAPPER, folder, variables, seconds, "pipe")
        if writes:
            await runtime.recording.scan_before_write()
        await self._log.commit()
        began = runtime.services.now()
        end, printed = await _capture(sandbox, command, json.dumps(given).encode())
        if writes:
            await runtime.recording.scan("call", untouched=sandbox.untouched)
        self._keep_variables(end)
        redact = runtime.redactor.text
        output, _, errors = redact(valid(printed.decode(errors="replace"))).partition("\0")
        if end.ended_by:
            output, errors = "", f"It was killed, as it has {duration(seconds)}."
        if end.status not in (0, protocol.BLOCKS) and hook.project:
            errors += f" It runs in the sandbox. {await sandbox.explain(errors) or ''}"
        for note in end.notes:
            self._log.record(Alert(redact(note)))
        errors = clip(errors, runtime.output_budget)
        return HookRan(key, name, end.status, output, errors, runtime.services.now() - began)

    def _keep_variables(self, end: Exit) -> None:
        """What a hook writes to CLAUDE_ENV_FILE is exported for the model's commands."""
        redact, state = self._runtime.redactor.text, self._log.state
        if found := {k: v and redact(v) for k, v in (end.variables or {}).items()}:
            self._log.record(Learned((Exported(state.variables | found),)))


class StopHooks(Director):
    """Sends the model back to work while a stop hook objects to its answer."""

    def __init__(self) -> None:
        self.objections = 0

    async def on_stop(self, turn: Turn) -> Verdict:
        hooks: Hooks = turn.hooks  # type: ignore[attr-defined]  # only the engine's `Turn` has it
        answers = await hooks.stop(has_objected=self.objections > 0)
        objection = _joined(answer.objection for answer in answers)
        earlier, self.objections = self.objections, 0
        if any(answer.stop for answer in answers):
            return Yield()
        if objection and earlier < _MAX_OBJECTIONS:
            self.objections = earlier + 1
            return Continue(f"A stop hook objects: {objection}")
        if objection:
            hooks.give_up()
        return Pass()


async def _capture(sandbox: Sandbox, command: Command, given: bytes) -> tuple[Exit, bytes]:
    printed = bytearray()

    async def collect(data: bytes) -> None:
        printed.extend(data[: _MAX_PRINTED - len(printed)])

    try:
        process = await sandbox.spawn(command, collect)
    except FileError as error:
        return Exit(1), f"\0{error}".encode()
    try:
        with contextlib.suppress(FileError):  # it need not read its input
            await process.write(given, close=True)
        return await process.exited(), bytes(printed)
    except BaseException:
        await process.kill()
        raise


def _subject(use: ToolUse) -> Subject:
    """A call as the rules of a hook's `when` see it."""
    paths = (str(use.input["file_path"]),) if "file_path" in use.input else ()
    command = str(use.input.get("command")) if use.name == "Bash" else None
    reads, edits = (paths, ()) if use.name == "Read" else ((), paths)
    return Subject(
        use.name.lower() if command or paths else use.name, command, reads, edits, "", False
    )


def _all_approve(by_use: Sequence[Sequence[Answer]]) -> bool:
    return bool(by_use) and all(any(answer.approves for answer in found) for found in by_use)


def _moved_paths(given: Json, path: str, root: str) -> Json:
    def translated(key: str, value: object) -> object:
        if isinstance(value, dict):
            return _moved_paths(value, path, root)
        is_path = key in ("cwd", "file_path", "filePath") and isinstance(value, str)
        return moved(str(value), path, root) if is_path else value

    return {key: translated(key, value) for key, value in given.items()}


def _trigger(focus: str | None) -> str:
    return "auto" if focus is None else "manual"


def _joined(texts: Iterable[str | None]) -> str:
    return "\n".join(dict.fromkeys(filter(None, texts)))
