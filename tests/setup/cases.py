"""Set-ups for Claude Code with scripted replies, and what redea must make of each.

`benchmarks.claude_code` runs the same cases through the real program.
"""

import json
import re
from typing import NamedTuple

from tests.support.cli import call, say
from tests.support.repositories import git

LOG = "(cat; echo) >> $CLAUDE_PROJECT_DIR/.hooks"
ALL_TOOLS = ("--allowedTools", "Bash,Edit,Write")
_COMPARED = "hook_event_name tool_name tool_input source prompt stop_hook_active reason"
FILES = {"a.txt": "one\n", "private.txt": "MARK_private\n", "db/1.sql": "one\n"}


class Case(NamedTuple):
    expected: str  # files made or changed, marks that the model saw, hooks' events, and "failed"
    settings: dict
    calls: list
    flags: tuple = ALL_TOOLS
    files: dict | None = None  # by their paths from the workspace
    prompt: str = "Go."


class Observed(NamedTuple):
    changed: dict
    marks: list
    hooks: list
    failed: bool

    @property
    def summary(self):
        events = [hook["hook_event_name"] for hook in self.hooks]
        return " ".join([*self.changed, *self.marks, *events, *["failed"] * self.failed])


def prepare(redea, case):
    """Lay the case out. Returns the model's script and the arguments after -p."""
    git(redea.workspace, "init", "-q")
    files = FILES | (case.files or {}) | {".claude/settings.json": json.dumps(case.settings)}
    for name, text in files.items():
        redea.write(name, text)
    redea.before = _files(redea)
    calls = json.loads(json.dumps(case.calls).replace("WORK", str(redea.workspace)))
    return [*calls, say("Done."), say("Done again.")], [case.prompt, *case.flags]


def observe(redea, status):
    now, log = _files(redea), redea.workspace / ".hooks"
    names = sorted(x for x in {*now, *redea.before} if now.get(x) != redea.before.get(x))
    received = log.read_text().replace(str(redea.workspace), "WORK") if log.exists() else ""
    hooks = [json.loads(line) for line in received.splitlines() if line]
    # Claude Code quotes a hook's command, so the scripts write each mark in two parts.
    sent = "".join(json.dumps(request.body) for request in redea.model.requests)
    return Observed(
        {name: now.get(name) for name in names},
        sorted(set(re.findall(r"MARK_[a-z]+", sent))),
        [{key: hook[key] for key in _COMPARED.split() if key in hook} for hook in hooks],
        status != 0,
    )


def _files(redea):
    paths = {str(x.relative_to(redea.workspace)): x for x in redea.workspace.rglob("*")}
    return {name: x.read_text() for name, x in paths.items() if name[0] != "." and x.is_file()}


def sh(command):
    return call("Bash", command=command)


def read(name):
    return call("Read", file_path=f"WORK/{name}")


def write(name):
    return call("Write", file_path=f"WORK/{name}", content="new\n")


def edit(name):
    return [read(name), call("Edit", file_path=f"WORK/{name}", old_string="one", new_string="two")]


def rules(**lists):
    return {"permissions": lists}


def hook(event, command, matcher="", **more):
    handler = {"type": "command", "command": command, **more}
    return {"hooks": {event: [{"matcher": matcher, "hooks": [handler]}]}}


def answer(event, top=None, **own):
    said = (top or {}) | ({"hookSpecificOutput": {"hookEventName": event, **own}} if own else {})
    return hook(event, f"echo '{json.dumps(said)}'".replace("MARK_", "MARK''_"))


ASKS = ("--permission-mode", "default")
TOUCH = [sh("touch x")]
BLOCK = "echo MARK''_why >&2; exit 2"
ONCE = f"test -e .once && exit; touch .once; {BLOCK}"
CASES = {
    "deny a prefix": Case("x", rules(deny=["Bash(rm:*)"]), [sh("rm a.txt"), *TOUCH]),
    "deny with a space": Case("", rules(deny=["Bash(rm *)"]), [sh("rm -f a.txt")]),
    "deny inside a list": Case("", rules(deny=["Bash(rm:*)"]), [sh("touch x && rm a.txt")]),
    "deny exactly": Case("x y", rules(deny=["Bash(touch x)"]), [sh("touch x y"), sh("touch x")]),
    "deny in the middle": Case("", rules(deny=["Bash(touch * z)"]), [sh("touch x y z")]),
    "deny by a path": Case("", rules(deny=["Bash(rm:*)"]), [sh("/bin/rm a.txt")]),
    "deny a class": Case("", rules(deny=["Read(./[op]rivate.txt)"]), [read("private.txt")]),
    "deny a tool": Case("", rules(deny=["Bash"]), TOUCH),
    "deny a read": Case("", rules(deny=["Read(./private.txt)"]), [read("private.txt")]),
    "deny cat": Case("", rules(deny=["Read(./private.txt)"]), [sh("cat private.txt")]),
    "deny a glob": Case("", rules(deny=["Read(**/priv*)"]), [read("private.txt")]),
    "deny edits": Case("a.txt", rules(deny=["Edit(db/**)"]), [*edit("db/1.sql"), *edit("a.txt")]),
    "deny from the root": Case("", rules(deny=["Edit(/db/**)"]), [write("db/2.sql")]),
    "deny beats allow": Case("", rules(allow=["Bash(touch:*)"], deny=["Bash(touch x)"]), TOUCH),
    "ask beats allow": Case("", rules(ask=["Bash(touch:*)"]), TOUCH),
    "nothing is allowed": Case("", {}, [*TOUCH, write("y")], ASKS),
    "allow a prefix": Case("x", rules(allow=["Bash(touch:*)"]), [*TOUCH, sh("rm a.txt")], ASKS),
    "allow exactly": Case("x", rules(allow=["Bash(touch x)"]), [sh("touch x y"), *TOUCH], ASKS),
    "allow half a list": Case("", rules(allow=["Bash(touch:*)"]), [sh("touch x; rm a.txt")], ASKS),
    "allow a path": Case("db/2", rules(allow=["Edit(db/**)"]), [write("db/2"), write("y")], ASKS),
    "a harmless command": Case("MARK_private", {}, [sh("cat private.txt")], ASKS),
    "local settings": Case(
        "", {}, TOUCH, files={".claude/settings.local.json": json.dumps(rules(deny=["Bash"]))}
    ),
    "personal settings": Case(
        "", {}, TOUCH, files={"../home/.claude/settings.json": json.dumps(rules(deny=["Bash"]))}
    ),
    "a variable": Case("test", {"env": {"STAGE": "test"}}, [sh("touch $(printenv STAGE)")]),
    "accept edits": Case("y", {}, [write("y")], ("--permission-mode", "acceptEdits")),
    "plan mode": Case("", {}, [write("y")], ("--permission-mode", "plan")),
    "disallowed tools": Case("", {}, TOUCH, (*ALL_TOOLS, "--disallowedTools", "Bash(touch *)")),
    "max turns": Case("x failed", {}, [*TOUCH, sh("touch y")], (*ALL_TOOLS, "--max-turns", "1")),
    "appended prompt": Case("MARK_more", {}, [], ("--append-system-prompt", "MARK_more")),
    "input of Bash": Case("x PreToolUse", hook("PreToolUse", LOG, "Bash"), [*TOUCH, read("a.txt")]),
    "input of file tools": Case(
        "a.txt y PreToolUse PreToolUse PreToolUse",
        hook("PreToolUse", LOG),
        [*edit("a.txt"), write("y")],
    ),
    "a list of names": Case("y PostToolUse", hook("PostToolUse", LOG, "Edit|Write"), [write("y")]),
    "a pattern": Case("y PostToolUse", hook("PostToolUse", LOG, "^Wr.*"), [write("y")]),
    "part of a name": Case("x", hook("PreToolUse", LOG, "Ba"), TOUCH),
    "a condition": Case(
        "a.txt x PreToolUse",
        hook("PreToolUse", LOG, "Bash", **{"if": "Bash(rm *)"}),
        [*TOUCH, sh("rm a.txt")],
    ),
    "after a failure": Case("PostToolUseFailure", hook("PostToolUseFailure", LOG), [sh("exit 3")]),
    "not after a failure": Case("", hook("PostToolUse", LOG), [sh("exit 3")]),
    "status 2 blocks": Case("MARK_why", hook("PreToolUse", BLOCK), TOUCH),
    "status 1 does not": Case("x", hook("PreToolUse", BLOCK.replace("t 2", "t 1")), TOUCH),
    "a missing script": Case("x", hook("PreToolUse", "./missing.sh"), TOUCH),
    "a slow hook": Case("x", hook("PreToolUse", "sleep 20; exit 2", timeout=1), TOUCH),
    "JSON denies": Case(
        "MARK_why",
        answer("PreToolUse", permissionDecision="deny", permissionDecisionReason="MARK_why"),
        TOUCH,
    ),
    "old JSON denies": Case("", answer("PreToolUse", {"decision": "block"}), TOUCH),
    "JSON asks": Case("", answer("PreToolUse", permissionDecision="ask"), TOUCH),
    "JSON allows": Case("x", answer("PreToolUse", permissionDecision="allow"), TOUCH, ASKS),
    "not past a deny rule": Case(
        "", answer("PreToolUse", permissionDecision="allow") | rules(deny=["Bash(touch:*)"]), TOUCH
    ),
    "a request is allowed": Case(
        "x", answer("PermissionRequest", decision={"behavior": "allow"}), TOUCH, ASKS
    ),
    "new input": Case("y", answer("PreToolUse", updatedInput={"command": "touch y"}), TOUCH),
    "new input is judged": Case(
        "",
        answer("PreToolUse", permissionDecision="allow", updatedInput={"command": "rm a.txt"})
        | rules(deny=["Bash(rm:*)"]),
        TOUCH,
    ),
    "context before": Case("x MARK_a", answer("PreToolUse", additionalContext="MARK_a"), TOUCH),
    "context after": Case("x MARK_a", answer("PostToolUse", additionalContext="MARK_a"), TOUCH),
    "an objection after": Case("x MARK_why", hook("PostToolUse", BLOCK), TOUCH),
    "plain output after": Case("x", hook("PostToolUse", "echo MARK''_a"), TOUCH),
    "a hook ends the run": Case(
        "x failed", answer("PostToolUse", {"continue": False}), [*TOUCH, sh("touch y")]
    ),
    "a formatter": Case("y", hook("PostToolUse", "echo tidy > y", "Write"), [write("y")]),
    "session start": Case("MARK_a SessionStart", hook("SessionStart", f"{LOG}; echo MARK''_a"), []),
    "only on resume": Case("", hook("SessionStart", LOG, "resume"), []),
    "exported at the start": Case(
        "test",
        hook("SessionStart", "echo export STAGE=test >> $CLAUDE_ENV_FILE"),
        [sh("touch $(printenv STAGE)")],
    ),
    "session end": Case("SessionEnd", hook("SessionEnd", LOG), []),
    "a prompt": Case(
        "MARK_a UserPromptSubmit", hook("UserPromptSubmit", f"{LOG}; echo MARK''_a"), []
    ),
    "a refused prompt": Case("failed", hook("UserPromptSubmit", BLOCK), TOUCH, prompt="MARK_a"),
    "stop": Case("MARK_why Stop Stop", hook("Stop", f"{LOG}; {ONCE}"), []),
    "hooks are off": Case("x", hook("PreToolUse", BLOCK) | {"disableAllHooks": True}, TOUCH),
    "instructions": Case(
        "MARK_a MARK_b MARK_c MARK_d MARK_e",
        {},
        [],
        files={
            "CLAUDE.md": "See @docs/style.md and not `@docs/other.md`",
            "docs/style.md": "MARK_a",
            "docs/other.md": "MARK_other",
            "CLAUDE.local.md": "MARK_b",
            ".claude/CLAUDE.md": "MARK_c",
            ".claude/rules/all.md": "MARK_d",
            ".claude/rules/sql.md": "---\npaths:\n  - 'db/*.sql'\n---\nMARK_sql",
            "../home/.claude/CLAUDE.md": "MARK_e",
        },
    ),
    "a rule for paths": Case(
        "MARK_sql",
        {},
        [read("db/1.sql")],
        files={".claude/rules/sql.md": '---\npaths: "db/*.{sql,db}"\n---\nMARK_sql'},
    ),
    "a skill of the user's": Case(
        "MARK_body MARK_prod",
        {},
        [],
        files={
            ".claude/skills/deploy/SKILL.md": "---\ndescription: MARK_listed\n"
            "disable-model-invocation: true\n---\nMARK_body MARK_$ARGUMENTS"
        },
        prompt="/deploy prod",
    ),
    "references": Case(
        "MARK_a MARK_private",
        {},
        [],
        files={".claude/commands/look.md": "Output: !`echo MARK''_a` and @private.txt"},
        prompt="/look",
    ),
}
