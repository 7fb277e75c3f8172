"""Whatever a model does with the marks that it has, no file gets one and no request a value."""

import json
import os
import random
import re

import pytest

import redea as lib
from tests.redaction.samples import hashed_mark, key_lines, noise, private_key
from tests.support.cli import bash, call, say

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("REDEA_TEST_SEEDS", 12))
FILES = [".env", "app.py", "notes.txt", "sub/.env", "sub/settings.json"]


def action(rng, marks):
    """One step of a model that copies, moves, garbles, prints and delegates its marks."""
    mark, target = rng.choice(marks), rng.choice(FILES)
    if rng.random() < 0.15:
        mark = rng.choice([mark[:-1], mark[:-3] + "]", mark.replace("]", "#2]"), re.escape(mark)])
    text = rng.choice(["{}", "NAME={}", "x{}y", 'value = "{}"', "https://me:{}@host/"]).format(mark)
    return rng.choice(
        [
            call("write", path=target, content=f"{text}\n"),
            call("edit", path=target, old=rng.choice(marks), new=rng.choice([text, "gone"])),
            call("read", path=target),
            call("search", pattern=".", path=target),
            call("todo", items=[{"text": text}]),
            call("task", prompt=f"Child {text}"),
            bash(f"cat >> {target} <<E\n{text}\nE"),
            bash(f"cat > {target} <<'E'\n{text}\nE"),
            bash(f"echo '{text}' | tee -a {target}"),
            bash(f"sed -i 's|$|{text}|' {target}"),
            bash(f'V=\'{mark}\'; printf \'%s\\n\' "$V" "$V" > {target}; env V="$V" | grep ^V='),
            bash(f"cat {' '.join(FILES)}"),
            bash(f"mv {target} {rng.choice(FILES)}; grep -rh . ."),
            bash(f"cut -d= -f2- {target} | tr -d '\"'"),
            bash(f"sleep 0.01; echo '{text}'", background=True),
        ]
    )


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_no_mark_lands_and_no_value_leaves(redea, program, seed):
    rng, lines = random.Random(seed), key_lines(seed, size=96)
    password = rng.choice(["Tulip-1987x", "maple-river-otter", "p$w`x&'1987|"])
    api_key, token, generic = (noise(36, f"{seed}{kind}") for kind in "abc")
    redea.write(".env", f"DB_PASSWORD={password}\nAPI_KEY={api_key}\n")
    redea.write("app.py", f'G = "{"gh" + "p_"}{token}"\nclient_secret = "{generic}"\n')
    redea.write("notes.txt", private_key(lines))
    (redea.workspace / "sub").mkdir()
    marks = ["[redacted:DB_PASSWORD]", "[redacted:API_KEY]", hashed_mark("private-key", lines[1])]
    marks += [hashed_mark("github-token", token), hashed_mark("client_secret", generic)]
    script, runs = [bash("cat .env app.py notes.txt")], 3
    for run in range(runs):
        script += [*(action(rng, marks) for _ in range(6)), say(f"Run {run} is over.")]
    child = [bash(f"echo '{rng.choice(marks)}' | tee -a child.txt"), say(rng.choice(marks))]
    options = program({"Do the task.": script, "Child": child})
    for run in range(runs):  # each harness knows only what the log and the files tell it
        async with lib.Harness(**options) as harness:
            session = await harness.start("Do the task.", session="s")
            if run:
                await session.steer("Go on.")
            assert (await session.wait()).outcome == "done"
    assert all(mark in redea.texts()[0] for mark in marks)
    sent = "".join(json.dumps(request.body) for request in redea.model.requests)
    assert [x for x in (password, api_key, token, generic, *lines) if x in sent] == []
    files = [path for path in redea.workspace.rglob("*") if path.is_file()]
    assert [path for path in files if "redacted" in path.read_text()] == []
