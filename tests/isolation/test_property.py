"""The random working days of `test_rewind_property`, with isolation, merges and attempts.

- An isolated session starts from the present files, and changes nothing in the real folder.
- A merge gives the copy's version of what only the copy changed, and touches nothing else.
- What the user had is still there afterwards, and an undo gives back the folder as it was.
"""

from dataclasses import dataclass
from pathlib import Path

import pytest

import redea as lib
from tests.engine.test_rewind import tree
from tests.engine.test_rewind_property import (
    FIRST_SEED,
    SEEDS,
    SETTINGS,
    Day,
    differing,
    live,
    overlaps,
    refs,
)
from tests.support.cli import Redea
from tests.support.repositories import git

pytestmark = pytest.mark.slow


@dataclass
class Unmerged:
    name: str
    base: dict
    sets_aside: bool  # it stashed or switched, so some of its removals are no changes


def visible(root):
    return {path: found for path, found in tree(root).items() if not path.startswith("private")}


class DayWithCopies(Day):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unmerged = []

    def actions(self):
        more = self.random.choices([self.isolate, self.others_work, self.attempts, self.work], k=2)
        return [
            self.work,
            self.isolate,
            *more,
            self.others_work,
            self.merge,
            self.merge,
            self.rewind,
        ]

    async def finish(self, session):
        while (result := await session.wait()).outcome == "waiting":
            await session.decide(False)
        assert result.outcome == "done", result

    async def with_settings(self, settings, work):
        self.model.on_step, usual = lambda plan: None, self.options
        self.options = usual | {"settings": SETTINGS | settings}
        await self.surviving_a_crash(work)
        self.options = usual

    async def isolate(self):
        name, before = f"i{self.unique()}", (tree(self.root), refs(self.root))
        known = len(self.model.plans)
        prompt = self.plan(*(self.step() for _ in range(3)))

        async def work(harness):
            await self.finish(await harness.start(prompt, session=name))

        await self.with_settings({"isolate": True}, work)
        assert (tree(self.root), refs(self.root)) == before
        commands = str([*self.model.plans.values()][known:])
        sets_aside = "git stash" in commands or "git checkout" in commands
        self.unmerged.append(Unmerged(name, visible(self.root), sets_aside))

    async def attempts(self):
        prompt = self.plan(*(self.step(may_delegate=False) for _ in range(2)))

        async def work(harness):
            session = await harness.open("s")
            if prompt not in [event["text"] for event in self.redea.events("user_message")]:
                await session.steer(prompt)
            else:
                await session.resume()
            await self.finish(session)

        await self.with_settings({"attempts.count": 2, "verify.command": "true"}, work)
        assert self.redea.events("attempt_chosen")
        self.remember()

    async def merge(self):
        if not self.unmerged:
            return
        one = self.unmerged.pop(self.random.randrange(len(self.unmerged)))
        async with lib.Harness(workspace=self.root, **self.options) as harness:
            async with harness._client.entered_copy(one.name) as files:
                theirs = visible(Path(files.root))
            preview = await (await harness.open(one.name)).merge(preview=True)
        whole, in_git, before = tree(self.root), refs(self.root), visible(self.root)
        commits, seq = self.commits(), self.redea.events(session=one.name)[-1]["seq"]

        async def merge(harness):
            return await (await harness.open(one.name)).merge()

        done, crashed = await self.surviving_a_crash(merge)
        now, its, ours = (
            visible(self.root),
            differing(one.base, theirs),
            differing(one.base, before),
        )
        if not crashed:
            assert (done.files, done.conflicts) == (preview.files, preview.conflicts)
        assert all(overlaps(x.partition("~")[0], its) for x in differing(before, now)), done
        assert all(overlaps(path, ours) for path in {*done.conflicts, *done.left}) or one.sets_aside
        wrong = {path for path in its & differing(now, theirs) if not overlaps(path, ours)}
        assert not wrong or one.sets_aside, done
        for path in (path for path in ours if path in before and path not in its):
            assert now.get(path) == before[path], done
        assert commits <= self.commits()
        if self.random.random() < 0.5:
            await self.undo(one.name, seq)
            assert tree(self.root) == whole and (crashed or refs(self.root) == in_git)
        changed = differing(whole, tree(self.root)) | (
            {".git"} if refs(self.root) != in_git else set()
        )
        for moment in self.moments.values():
            moment.foreign.update(changed)
        self.foreign |= {path: tree(self.root).get(path, [None])[0] for path in changed}
        self.remember()

    async def undo(self, name, seq):
        async def go_back(harness):
            return await (await harness.open(name)).rewind(seq, git=True)

        await self.surviving_a_crash(go_back)

    def commits(self):
        return set(git(self.root, "rev-list", "--all", check=False).split())


@pytest.mark.parametrize("seed", range(FIRST_SEED, FIRST_SEED + SEEDS) or range(5))
async def test_a_day_with_copies_loses_nothing(redea, monkeypatch, seed):
    await live(redea, monkeypatch, seed, DayWithCopies)


async def test_a_merge_that_drops_the_work_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr("redea.workspace.copies.manager.Copies.own_changes", lambda *_: [])
    with pytest.raises(AssertionError):
        for seed in range(20):
            (root := tmp_path / str(seed)).mkdir()
            await live(Redea(root), monkeypatch, seed, DayWithCopies)
