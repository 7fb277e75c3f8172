"""Bash itself is the oracle: whatever it really runs, the rules must not have let through."""

import os
import random
import shlex
import subprocess

import pytest

from redea.policy.grammar import check_rule
from redea.policy.shell.effects import named_paths
from tests.policy.test_rules import policy, shell

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("REDEA_FUZZ_SEEDS", "8"))
FRAMES = [
    "ok; %s",
    "%s && ok",
    "! %s",
    "(%s)",
    "{ %s; }",
    "ok $(%s)",
    'ok "a $(%s)"',
    "ok `%s`",
    "ok <(%s)",
    "v=$(%s)",
    "ok ${u:-$(%s)}",
    'ok "${u:-`%s`}"',
    "ok ${PATH#$(%s)}",
    "ok $((1$(%s)))",
    "[[ $(%s) ]]",
    '[ "$(%s)" ]',
    "f() { %s; }; f",
    "for i in 1; do %s; done",
    "case a in a) %s;; esac",
    "if %s; then ok; fi",
    "time %s",
    "env a=1 %s",
    "command %s",
    "timeout 9 %s",
    "nice -n 1 %s",
    "xargs %s",
    "ok '%s'",
    "ok # %s",
    'ok "%s"',
    "a=($(%s))",
    "export v=$(%s)",
    "ok <<< $(%s)",
    "ok >$(%s)x",
    "2>&1 %s",
    "ok | %s",
    "ok <<E 2>&1 | %s\nE",
    "ok - <<E\nE\n%s",
    "ok\n%s",
    "ok <<E\n%s\nE",
    "ok <<E\n$(%s)\nE",
    "ok <<-E\n\t`%s`\n\tE",
    "ok <<'E'\na\nE\n%s",
    "ok <<E && %s\na\nE",
    "bash <<E\n%s\nE",
]
QUOTING_FRAMES = ["eval %s", "bash -c %s", "bash <<< %s", "trap %s EXIT"]
NOISE = [*" \t\n\r'\"`\\$#;&|(){}<>=!E[]-", "\\\n", "''", '""', "$'", "${", "$(", "<<", " >x "]


def spelled(rng, word):
    cut = rng.randrange(len(word))
    head, tail = word[:cut], word[cut:]
    forms = [f"{head}'{tail}'", f'"{head}"{tail}', f"{head}\\{tail}", f"{head}\\\n{tail}"]
    forms += [f"{head}$'{tail}'", f"{head}${{u}}{tail}", f"{head}{{{tail},}}"]
    return rng.choice([word] * 7 + forms)


def script(rng):
    text = f"{spelled(rng, 'vcs')} {rng.choice(['', '', '-C x ', '>x '])}{spelled(rng, 'push')}"
    for _ in range(rng.randrange(4)):
        quoting = rng.random() < 0.15
        text = (
            rng.choice(QUOTING_FRAMES) % shlex.quote(text) if quoting else rng.choice(FRAMES) % text
        )
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(NOISE) + text[at + (rng.random() < 0.2) :]
    return text


@pytest.fixture
def bash(tmp_path):
    """Runs a script in an empty folder and returns the arguments of each call of `vcs`."""
    programs, folder = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    folder.mkdir()
    for name, body in (("ok", ":"), ("vcs", "IFS=^; printf '%s\\0' \"$*^\" >&$REPORT")):
        (programs / name).write_text(f"#!/bin/bash\n{body}\n")
        (programs / name).chmod(0o755)

    def run(text):
        reader, writer = os.pipe()
        environ = {"PATH": f"{programs}:/usr/bin:/bin", "REPORT": str(writer)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = ["timeout", "-s", "KILL", "2", "bash", "-c", text]
        subprocess.run(command, cwd=folder, env=environ, pass_fds=[writer], **quiet)
        os.close(writer)
        with open(reader, "rb") as report:
            return report.read().split(b"\0")[:-1]

    return run


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nothing_that_bash_runs_slips_past_a_rule(seed, bash):
    rng = random.Random(seed)
    denying, allowing = policy(deny=["vcs push"]), policy("ask", allow=["ok", "edit(**)"])
    slipped, checked = [], 0
    for text in (script(rng) for _ in range(400)):
        passes = [rules.judge(shell(text)).decision == "allow" for rules in (denying, allowing)]
        if any(passes):
            checked += 1
            calls = bash(text)
            pushed = any(call.startswith((b"push^", b"-C^x^push^")) for call in calls)
            if (passes[0] and pushed) or (passes[1] and calls):
                slipped.append(text)
    assert not slipped, repr(slipped)
    assert checked > 20


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_text_gets_a_verdict_and_its_offer_is_enough(seed):
    rng = random.Random(seed)
    words = "a é \0 \x01 \ud800 * ? , ~ / .. sh -c env xargs -I find -exec cd rm"
    pieces = NOISE + words.split()
    for _ in range(400):
        text = "".join(rng.choice(pieces) + rng.choice(["", " "]) for _ in range(rng.randrange(9)))
        rules = {"deny": ["a b", "read(a/*)"], "ask": ["rm -r", "edit(*a)"]}
        verdict = policy("ask", **rules).judge(shell(text))
        if verdict.rules:
            assert policy("ask", verdict.rules, **rules).judge(shell(text)).decision == "allow", (
                repr(text)
            )
        assert all(path.startswith("/") for path in named_paths(text, "/ws"))
        for rule in (text, f"edit({text})", f"bash({text})", f"tool({text})"):
            try:
                check_rule(rule)
            except ValueError:
                continue
            assert policy(deny=[rule]).judge(shell("a >a; rm $a *")).decision
