import subprocess
import sys
from pathlib import Path

import pytest

# Each prints what is offered after `redea ses`, `redea run --max-c` and `redea --mode as`.
BASH = """eval "$(redea completion bash)"
try() { COMP_WORDS=(redea "$@"); COMP_CWORD=$#; _redea; echo "${COMPREPLY[*]}"; }
try ses; try run --max-c; try --mode as"""
ZSH = """autoload -U compinit; compinit -uD; eval "$(redea completion zsh)"
compadd() { print -l -- ${(P)2} }
try() { words=(redea "$@"); CURRENT=$#words; $_comps[redea] }
try ses; try run --max-c; try --mode as"""
FISH = """redea completion fish | source
complete -C "redea ses"; complete -C "redea run --max-c"; complete -C "redea --mode as"
"""


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        pytest.param("bash", BASH, id="bash"),
        pytest.param("zsh", ZSH, id="zsh", marks=pytest.mark.system),
        pytest.param("fish", FISH, id="fish", marks=pytest.mark.system),
    ],
)
def test_a_shell_completes_commands_flags_and_values(redea, shell, script):
    env = redea.env | {"PATH": f"{Path(sys.executable).parent}:{redea.env['PATH']}"}
    shown = subprocess.check_output([shell, "-c", script], cwd=redea.workspace, env=env, text=True)
    assert shown.splitlines() == ["sessions", "--max-cost", "ask"]
