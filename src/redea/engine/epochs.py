"""Keeping the start of the prompt fixed, and telling the model what has changed since."""

import time

import msgspec
from msgspec.structs import replace

from redea.config.declarations import ROLE
from redea.context.prompt import Environment, Instructions, render_instructions, system_prompt
from redea.engine.bench import Bench
from redea.engine.toolbox import Toolbox
from redea.inference.profile import Profile
from redea.inference.wire import ENCODER_VERSION
from redea.project.instructions import find_instructions
from redea.sandbox.settings import BACKEND
from redea.session.events import Alert, Epoch, Notice
from redea.session.files import digest_of

# The fields that make an epoch when they change, and the reason that each gives.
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


async def align(bench: Bench, toolbox: Toolbox, model: str, profile: Profile) -> None:
    """Begin an epoch if this model and these tools cannot go on with the recorded one."""
    log, short = bench.log, profile.prompt == "short"
    tools, env, warnings = toolbox.tools(profile), None, list(bench.warnings)
    instructions: list[Instructions] = []
    if bench.coding:
        found, left_out = find_instructions(bench.project, bench.services.paths.config)
        instructions = [Instructions(i.path, bench.redactor.text(i.text)) for i in found]
        box = await bench.sandbox.probe()
        confined, read_only = box.confined, bench.mode == "read-only"
        env = Environment(box.system, box.shell, box.workspace, box.programs, confined, read_only)
        warnings += [box.caveat, *left_out]
    rendered = render_instructions(instructions)
    wanted = Epoch(
        "start",
        model,
        bench.mode,
        bench.settings[BACKEND],
        bench.workspace,
        # Where a model is served from does not change what it is sent.
        msgspec.json.decode(msgspec.json.encode(replace(profile, base_url=""))),
        ENCODER_VERSION,
        system_prompt(bench.settings[ROLE], env, instructions, short=short),
        tuple(tool.spec for tool in tools),
        {tool.spec.name: tool.effect for tool in tools},
        _version(rendered),
        tuple(tool.spec.name for tool in tools if tool.parallel),
        tuple(tool.spec.name for tool in bench.options.tools),
        bench.settings[ROLE] or "",
    )
    if (known := log.state.epoch) is None:
        log.record(wanted)
    elif causes := [c for f, c in _CAUSES.items() if getattr(wanted, f) != getattr(known, f)]:
        log.record(replace(wanted, reason=causes[0]))
    for warning in filter(None, warnings):
        if warning not in log.state.alerted:
            log.record(Alert(warning, warning))

    today = time.strftime("%Y-%m-%d", time.localtime(bench.services.now()))
    _tell(bench, "date", "" if short else f"Today is {today}.")
    if bench.view and (borrowed := ", ".join(bench.view.borrowed[:20])):
        _tell(bench, "view", f"These cannot be removed or replaced in your copy: {borrowed}")
    for topic, text in toolbox.news().items():
        _tell(bench, topic, text)
    assert log.state.epoch is not None
    told = log.state.told.get("instructions")
    if _version(rendered) != (told.version if told else log.state.epoch.instructions):
        text = f"The project instructions changed.\n{rendered or 'There are none now.'}"
        log.record(Notice(text, "instructions", _version(rendered)))


def _version(text: str) -> str:
    return digest_of(text.encode(errors="replace"))[:16]


def _tell(bench: Bench, topic: str, text: str) -> None:
    told = bench.log.state.told.get(topic)
    if (told.version if told else _version("")) != _version(text) and (text or topic != "date"):
        words = bench.redactor.text(text) or f"There are no {topic} any more."
        bench.log.record(Notice(words, topic, _version(text)))
