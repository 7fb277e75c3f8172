"""The same set-up and replies through redea and Claude Code: python -m benchmarks.claude_code PATH

PATH is the `claude` program. Everything runs in a network namespace that has only a loopback. For
each case it compares the files that were left, what the hooks received, which marked words reached
the model, and whether the run succeeded.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.setup.cases import CASES, observe, prepare
from tests.support.cli import Redea


def through_claude(program, case, redea):
    script, flags = prepare(redea, case)
    redea.serve(script)
    quiet = {"ANTHROPIC_BASE_URL": redea.model.url, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    projects = {str(redea.workspace): {"hasTrustDialogAccepted": True}}
    (redea.root / "home/.claude.json").write_text(json.dumps({"projects": projects}))
    done = subprocess.run(
        [program, "-p", *flags],
        cwd=redea.workspace,
        env=redea.env | quiet,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=120,
    )
    return observe(redea, done.returncode)


def through_redea(case, redea):
    script, flags = prepare(redea, case)
    redea("trust")
    return observe(redea, redea("-p", *redea.serve(script), *flags, status=None).returncode)


def outcome(run, *arguments):
    with tempfile.TemporaryDirectory() as folder, (redea := Redea(Path(folder))).stack:
        return run(*arguments, redea)


def main():
    if "REDEA_OFFLINE" not in os.environ:
        inside = 'ip link set lo up && REDEA_OFFLINE=1 exec "$@"'
        again = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", inside, "sh", *again])
    program, *names = sys.argv[1:]
    chosen, different = {name: CASES[name] for name in names or CASES}, 0
    for name, case in chosen.items():
        theirs, ours = outcome(through_claude, program, case), outcome(through_redea, case)
        different += theirs != ours
        print(f"{'same' if theirs == ours else 'DIFFERS'}: {name}: {ours.summary}", flush=True)
        for field in (x for x in ours._fields if getattr(ours, x) != getattr(theirs, x)):
            print(f"  Claude Code's {field}: {getattr(theirs, field)}")
            print(f"  redea's {field}: {getattr(ours, field)}")
    print(f"{len(chosen) - different} of {len(chosen)} cases are the same.")


if __name__ == "__main__":
    main()
