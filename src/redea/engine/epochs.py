"""Keeps the start of the prompt fixed, and tells the model in notices what has changed since.

An epoch holds the system prompt and the tools. A new one discards the provider's cache, so it
begins only when requests cannot go on without it.
"""

import os
import time

import msgspec
from msgspec.structs import replace

from redea.checkouts import checkout_of
from redea.config.declarations import APPENDED, ATTENDED, BUILTIN_TOOLS, ROLE, TASK_DEPTH
from redea.config.loading import mode_of
from redea.context.prompt import Environment, Instructions, render_instructions, system_prompt
from redea.directors.builtin import VERIFY
from redea.engine.access.approval import question_tool
from redea.engine.children.subagents import Subagents
from redea.engine.git_summary import git_summary
from redea.engine.runtime import Runtime
from redea.engine.web import web
from redea.inference.profile import Profile
from redea.inference.wire import ENCODER_VERSION
from redea.policy.settings import DENY
from redea.project.skills import describe_skills
from redea.sandbox.settings import BACKEND, GIT_LOGIN, NETWORK_ALLOW
from redea.session.changes import digest_of
from redea.session.events import Alert, Epoch, Notice
from redea.session.history import BYTES_PER_TOKEN
from redea.session.limits import window
from redea.session.messages import Assistant, Call
from redea.text import abridged
from redea.tools.catalog import builtin_tools
from redea.tools.contract import Tool

_SKILLS_SHARE = 0.2  # of the window, since compaction keeps the list
_READ_ONLY = "The workspace is read-only: investigate and answer, but change nothing."
_NO_GIT_LOGIN = (
    "This server does not use the user's git login, so commits are not signed and pushes fail. "
    f"It would with --set {GIT_LOGIN.key}=true."
)
# The fields whose change begins an epoch, and the reason that is recorded for each. `system` is not
# one: changed project instructions reach the model as a notice, which keeps the provider's cache.
_CAUSES = {
    "model": "model",
    "mode": "mode",
    "backend": "sandbox",
    "workspace": "workspace",
    "encoder": "encoder",
    "profile": "model settings",
    "tools": "tools",
    "effects": "tools",
    "role": "role",
}


async def update_epoch(runtime: Runtime, subagents: Subagents) -> None:
    """Register the tools, begin an epoch if need be, and tell the model what else has changed."""
    log, settings, model = runtime.log, runtime.settings, runtime.models.current
    profile = runtime.models.profile(model)
    short = profile.prompt == "short"
    tools = _choose_tools(runtime, profile, subagents.tool)
    runtime.tools.offer(tools)
    environment, instructions, warnings = await _environment_and_instructions(runtime)
    rendered = render_instructions(instructions)
    system = system_prompt(settings[ROLE], environment, instructions, short=short)
    wanted = Epoch(
        reason="start",
        model=model,
        mode=runtime.mode,
        backend=settings[BACKEND],
        workspace=runtime.files.path,
        # Where a model is served from does not change what it is sent.
        profile=msgspec.json.decode(msgspec.json.encode(replace(profile, base_url=""))),
        encoder=ENCODER_VERSION,
        system="\n\n".join(filter(None, [system, settings[APPENDED]])),
        tools=tuple(tool.spec for tool in tools),
        effects={tool.spec.name: tool.effect for tool in tools},
        instructions=_short_digest(rendered),
        parallel=tuple(tool.spec.name for tool in tools if tool.parallel),
        functions=tuple(tool.spec.name for tool in runtime.options.tools),
        role=(settings[ROLE] or "") + settings[APPENDED],
    )
    epoch = log.state.epoch
    causes = [c for f, c in _CAUSES.items() if epoch and getattr(wanted, f) != getattr(epoch, f)]
    # A notice names a copy's own path, so that a fork keeps its source's cached prompt.
    is_fork_in_copy = causes == ["workspace"] and runtime.files.copy
    is_first = epoch is None
    if epoch and causes == ["mode"]:  # the same prompt, which the provider's cache still has
        epoch = log.record(replace(epoch, reason="mode", mode=runtime.mode))
    elif epoch is None or (causes and not is_fork_in_copy):
        epoch = log.record(replace(wanted, reason=causes[0]) if causes else wanted)
    warnings += subagents.warnings() if "task" in runtime.tools.by_name else []
    room = int(window(log.state, settings) * BYTES_PER_TOKEN * _SKILLS_SHARE)
    skills, cut = describe_skills(runtime.skills[0] if runtime.has_builtin_tools else [], room)
    for warning in filter(None, [*runtime.plugins.warnings, *warnings, cut]):
        if warning not in log.state.alerted:
            log.record(Alert(warning, topic=warning))
    for topic, text in _notices_by_topic(runtime, subagents, skills, with_date=not short).items():
        _tell_if_changed(runtime, topic, text)
    if environment and not short:
        await _tell_surroundings(runtime, environment, with_git=is_first and not runtime.parent)
    told = log.state.notices.get("instructions")
    if _short_digest(rendered) != (told.version if told else epoch.instructions):
        text = f"The project instructions changed.\n{rendered or 'There are none now.'}"
        log.record(Notice(text, "instructions", _short_digest(rendered)))


def _choose_tools(runtime: Runtime, profile: Profile, task: Tool) -> list[Tool]:
    """The tools that suit the model and the settings, in the order they are offered.

    Plan mode takes none away, since entering and leaving it would then discard the provider's cache
    twice. `Permissions` refuses the calls instead.
    """
    settings, plugins = runtime.settings, runtime.plugins
    read_only, small_model = mode_of(settings) == "read-only", profile.prompt == "short"
    tools = builtin_tools(
        read_only=read_only, patches=profile.edit_format == "patch", small_model=small_model
    )
    added = [*runtime.options.tools, *plugins.provided.tools]
    if not (small_model or any(tool.spec.name == "web" for tool in added)):
        tools.append(web(runtime))
    is_workflow = runtime.options.workflow is not None  # whose `flow.agent` is a call of `task`
    if settings[TASK_DEPTH] and (is_workflow or not small_model):
        tools.append(task)
    # `ask` stays while a question is unanswered, or its call could not finish.
    question_is_open = any(c.call.name == "ask" for c in runtime.log.state.open_calls)
    attended = settings[ATTENDED] or runtime.options.approval_wait
    can_ask = attended and not (small_model or runtime.parent)
    if (state := runtime.log.state).is_attempt and state.epoch:  # its prompt stays its parent's
        can_ask = "ask" in state.epoch.effects
    if question_is_open or can_ask:
        tools.append(question_tool(runtime.log))
    if (wanted := settings[BUILTIN_TOOLS]) is not None:
        names = {*wanted, *(["apply_patch"] if "edit" in wanted else []), *["task"] * is_workflow}
        tools = [tool for tool in tools if tool.spec.name in names]
    if is_subagent := runtime.parent and not state.is_attempt:  # its agent's file denies these
        added = [tool for tool in added if f"tool({tool.spec.name})" not in settings[DENY]]
    if plugins.mcp and (not is_subagent or wanted is None or "mcp" in wanted):
        added.append(plugins.mcp.tool)
    return tools + [tool for tool in added if not read_only or tool.effect == "read"]


async def _environment_and_instructions(
    runtime: Runtime,
) -> tuple[Environment | None, list[Instructions], list[str]]:
    """What the system prompt says about the sandbox and the project, and warnings for the user."""
    if not runtime.has_builtin_tools:
        return None, [], []
    found = runtime.find_instructions()
    instructions = [Instructions(i.path, runtime.redactor.text(i.text)) for i in found.always]
    box = await runtime.sandbox.probe()
    runtime.outputs.folder = box.outputs
    has_own_tmp = os.path.dirname(box.outputs) == "/tmp"
    environment = Environment(
        box.system, box.shell, box.workspace, box.programs, box.confined, has_own_tmp
    )
    skills, warnings = runtime.skills
    with_hooks = (f"The hooks in {one.path} are not run." for one in skills if one.has_hooks)
    return environment, instructions, [*warnings, *with_hooks, box.caveat, *found.warnings]


def _notices_by_topic(
    runtime: Runtime, subagents: Subagents, skills: str, *, with_date: bool
) -> dict[str, str]:
    """By topic, what the model must know that can change without a new epoch."""
    notices, tools, mcp = {}, runtime.tools.by_name, runtime.plugins.mcp
    if with_date:
        today = time.strftime("%Y-%m-%d", time.localtime(runtime.services.now()))
        notices["date"] = f"Today is {today}."
    path, epoch = runtime.files.path, runtime.log.state.epoch
    if epoch and epoch.workspace != path:
        notices["workspace"] = f"The workspace is now {path}. Use it in place of {epoch.workspace}."
    if borrowed := ", ".join([x for x in runtime.files.borrowed if ".git/" not in x][:20]):
        notices["view"] = f"These cannot be removed or replaced in your copy: {borrowed}"
    check = runtime.settings[VERIFY]
    is_read_only = runtime.has_builtin_tools and runtime.mode == "read-only"
    return notices | {
        "read-only restrictions": _READ_ONLY if is_read_only else "",
        "checks": f"The task is done only when `{check}` passes. It is run when you answer."
        if check
        else "",
        "skills": skills,
        "MCP servers": mcp.summary() if mcp and "mcp" in tools else "",
        "agents": subagents.describe() if "task" in tools else "",
    }


async def _tell_surroundings(runtime: Runtime, environment: Environment, *, with_git: bool) -> None:
    """Say what the model would otherwise spend its first steps on finding out."""
    if runtime.log.state.workflow or "bash" not in runtime.tools.by_name:
        return
    if environment.confined:
        allowed = [
            *dict.fromkeys([*runtime.settings[NETWORK_ALLOW], *runtime.access.granted_hosts()])
        ]
        hosts = ", ".join(abridged(allowed, 30)) or "none"
        others = " The user is asked about any other." if runtime.settings[ATTENDED] else ""
        _tell_if_changed(runtime, "limits on hosts", f"Allowed hosts: {hosts}.{others}")
        if runtime.has_lost_tmp and _has_used_tmp(runtime):
            runtime.log.record(Notice("The sandbox's /tmp was emptied after your last answer."))
        runtime.has_lost_tmp = False
    files, home = runtime.files, str(runtime.services.paths.home)
    if with_git and "git" in environment.programs and checkout_of(files.original, home):
        _tell_if_changed(runtime, "git", await git_summary(runtime.sandbox, files.path))
        if runtime.options.supervised and runtime.settings[GIT_LOGIN] is None:
            _tell_if_changed(runtime, "git login", _NO_GIT_LOGIN)


def _has_used_tmp(runtime: Runtime) -> bool:
    replies = (x for x in runtime.log.state.history.messages if isinstance(x, Assistant))
    calls = (block for reply in replies for block in reply.blocks if isinstance(block, Call))
    return any("/tmp/" in call.arguments.replace(runtime.files.path, "") for call in calls)


def _tell_if_changed(runtime: Runtime, topic: str, text: str) -> None:
    told = runtime.log.state.notices.get(topic)
    if (told.version if told else _short_digest("")) != _short_digest(text):
        words = runtime.redactor.text(text) or f"There are no {topic} any more."
        runtime.log.record(Notice(words, topic, _short_digest(text)))


def _short_digest(text: str) -> str:
    return digest_of(text.encode(errors="replace"))[:16]
