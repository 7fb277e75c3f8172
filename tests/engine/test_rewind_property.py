"""Random edits, commands, outside edits, crashes, rewinds and forks, on real files."""

import contextlib
import os
import random

import pytest

import redea as lib
from redea.journal.contract import StoreError
from redea.testing.crashing import Crash, _CrashingHarness
from redea.testing.scripted import ScriptedModel, call
from tests.engine.test_rewind import tree

NAMES = ["a", "b", "d/a", "d/e/c", "é ü"]
COMMANDS = [
    "mkdir -p d/e; echo $RANDOM >> '{0}'",
    "rm -rf '{0}'",
    "mv '{0}' '{1}'",
    "chmod u+x '{0}'",
    "ln -sfn nowhere$RANDOM '{0}'",
    "rm -rf d; echo file > d",
    "rm -f d; mkdir -p d/e/empty",
    "head -c 99 /dev/urandom > '{0}'",
    "cp -r d d$RANDOM",
]


def random_call(chance):
    if chance.random() < 0.3:
        return call("write", path=chance.choice(NAMES), content=f"{chance.random()}\n")
    return call("bash", command=chance.choice(COMMANDS).format(*chance.sample(NAMES, 2)))


def ours(root):
    return {name: found for name, found in tree(root).items() if not name.startswith("outside")}


@pytest.mark.parametrize("seed", range(int(os.environ.get("REWIND_SEEDS", 6))))
async def test_after_a_rewind_the_tree_is_that_of_the_moment(redea, monkeypatch, seed):
    monkeypatch.setenv("HOME", redea.env["HOME"])
    chance, root = random.Random(seed), redea.workspace
    redea.write("a", "first\n")
    moments, outside, rewinds = {}, {}, 0

    async def surviving(work):
        """Crash at a random write, perhaps, and then do it again as a new process would."""
        for point in (chance.choice([0, chance.randrange(1, 12)]), 0):
            with contextlib.suppress(StoreError):
                async with _CrashingHarness(
                    Crash(point, str(redea.home)), workspace=root, **options
                ) as harness:
                    await work(harness)
                return

    async def turn(harness):
        session = await harness.start("Go.", session="s")
        await session.wait()
        await session.steer("More.")
        assert (await session.wait()).outcome == "done"

    async def go_back(harness):
        await (await harness.open("s")).rewind(target)

    script = [
        reply for _ in range(40) for reply in ([random_call(chance) for _ in range(3)], "Done.")
    ]
    with ScriptedModel(*script) as model:
        options = {"model": model.name, "base_url": model.url}
        for round_ in range(8):
            if round_ % 2 == 0:
                await surviving(turn)
            elif chance.random() < 0.25:
                target, copy = chance.choice(list(moments)), redea.root / f"fork{round_}"
                monkeypatch.setenv("REDEA_HOME", str(redea.home))
                async with lib.Harness() as harness:
                    await (await harness.open("s")).fork(target, workspace=copy)
                assert ours(copy) == moments[target]
            else:
                target, rewinds = chance.choice(list(moments)), rewinds + 1
                await surviving(go_back)
                assert ours(root) == moments[target]
            moments[redea.events()[-1]["seq"]] = ours(root)
            assert {name: redea.read(name) for name in outside} == outside
            name = f"outside{chance.randrange(3)}"
            redea.write(name, outside.setdefault(name, "") + "mine\n")
            outside[name] += "mine\n"
    assert rewinds
