"""Random working days on real files, with real git and the real sandbox.

The oracle is a plain copy of the tree and of git's state, taken before each of the model's steps.

- A rewind gives back that copy, but for the paths that someone else has changed since.
- Whatever someone else wrote last is still there afterwards.
- A rewind changes exactly the paths that it reports, and a failed one finishes when run again.
- What the sandbox hides stays as it is, and reaches neither the model nor the store.
"""

import contextlib
import os
import random
import re
import resource
import subprocess
from dataclasses import dataclass

import pytest

import redea as lib
from redea.journal.contract import StoreError
from redea.testing.crashing import Crash, _CrashingHarness
from redea.testing.scripted import ScriptedModel, call
from tests.engine.test_rewind import tree
from tests.support.cli import REDEA, Redea
from tests.support.repositories import commit, git, git_state, new_repository

pytestmark = pytest.mark.slow

FIRST_SEED, SEEDS = (int(os.environ.get(f"REDEA_TEST_{x}", 0)) for x in ("FIRST_SEED", "SEEDS"))
HIDDEN = "nobody-may-read-this"
SETTINGS = {"sandbox.hide": ["private"], "recording.max_file_mb": 1, "guards.loops": False}
NAMES = ["a.txt", "b", "d/a", "d/e/c", "é ü", "db.local", "notes/n", "big.bin"]
COMMANDS = [
    "mkdir -p d/e notes; echo {n} >> '{0}'",
    "rm -rf '{0}'",
    "mv '{0}' '{1}'",
    "chmod u+x '{0}'",
    "ln -sfn nowhere{n} '{0}'",
    "rm -rf d; echo file > d",
    "rm -f d; mkdir -p d/e/empty",
    "rm -f '{0}'; yes {n} | head -c 1200000 > '{0}'",
    "gzip big.bin",
    "cp -r d d{n}",
    "cat private/key; cp -r private/key '{0}'",
    "git add -A; git commit -qm {n}",
    "git checkout -qb branch{n}",
    "git checkout -q side",
    "git branch -D side",
    "git stash -u",
    "git stash pop",
    "git reset -q --hard HEAD~1",
    "git clean -fdx",
    "git reflog expire --expire=now --all; git gc -q --prune=now",
    "rm -rf .git",
]


class Model(ScriptedModel):
    """Follows the plan that the latest prompt names, and calls `on_step` before each reply."""

    def __init__(self):
        super().__init__()
        self.plans, self.on_step = {}, lambda plan: None

    def _answer(self, body):
        messages = body["messages"]
        named = (re.search(r"Follow plan (\d+)", str(x.get("content"))) for x in messages)
        prompts = [(n, x) for n, x in enumerate(named) if x and messages[n]["role"] == "user"]
        start, name = prompts[-1]
        self._replies = [*self.plans[name[1]], *["Done."] * 5]
        self.on_step(name[1])
        return super()._answer({"messages": messages[start:]})


@dataclass
class Moment:
    tree: dict
    git: list | None
    foreign: set  # the paths that need not go back, since others have changed them
    gone: set  # of what others had written by then, what the session had removed


def refs(root):
    """The refs, the stash, the index and HEAD, or None while there is no repository."""
    if not git(root, "rev-parse", "--git-dir", check=False):
        return None
    branches, stash, index, status, *rest = git_state(root)
    return [branches, stash, index, status.partition("\n")[0], *rest]


def differing(one, other):
    return {path for path in {*one, *other} if one.get(path) != other.get(path)}


def overlaps(path, others):
    return any(f"{path}/".startswith(f"{x}/") or x.startswith(f"{path}/") for x in others)


class Day:
    """One session in one repository, and what the test knows of its past."""

    def __init__(self, redea, seed, model):
        self.redea, self.root, self.model = redea, redea.workspace, model
        self.random = random.Random(seed)
        self.options = {"model": model.name, "base_url": model.url, "settings": SETTINGS}
        self.moments = {}  # by the number of the last event
        self.foreign = {}  # what others last wrote, by path; under ".git", their commit
        self.made_by_jobs = []  # which a rewind leaves, unless they are included
        self.first_prompt = self.plan()
        new_repository(self.root)
        commit(self.root, ".gitignore", "*.local\nnotes/\nprivate/\n")
        git(self.root, "branch", "side")
        for name in ("b", "d/a", "db.local", "notes/n"):
            redea.write(name, f"{name}\n")
        redea.write("big.bin", self.random.randbytes(1_100_000))
        redea.write("private/key", HIDDEN)

    def actions(self):
        between = self.random.choices([self.work, self.others_work, self.rewind], k=3)
        return [self.work, *between, self.rewind]

    def unique(self):
        return str(self.random.randrange(10**9))

    def remember(self):
        # The way back to a moment may lead over another branch, and so over any change by others.
        events = self.redea.events()
        foreign = {*self.foreign} if any(x["kind"] == "rewound" for x in events) else set()
        gone = {self.foreign[path] for path in self.foreign.keys() - self.what_others_have()}
        self.moments[events[-1]["seq"]] = Moment(tree(self.root), refs(self.root), foreign, gone)

    def plan(self, *replies):
        name = str(len(self.model.plans))
        self.model.plans[name] = replies
        return f"Follow plan {name}."

    def step(self, *, may_delegate=True):
        chance, names = self.random.random(), self.random.sample(NAMES, 2)
        if chance < 0.15:
            return call("write", path=names[0], content=f"{self.unique()}\n")
        if chance < 0.25 and may_delegate:
            return call("task", prompt=self.plan(*(self.step(may_delegate=False) for _ in "ab")))
        if chance < 0.3:
            name = f"job{self.unique()}"
            self.made_by_jobs.append(name)
            wait = f"for _ in $(seq 200); do test -e {name} && break; sleep 0.01; done"
            job = call("bash", command=f"sleep 0.02; touch {name}", background=True)
            return [job, call("bash", command=wait)]
        return call("bash", command=self.random.choice(COMMANDS).format(*names, n=self.unique()))

    async def surviving_a_crash(self, work):
        """Perhaps crash at a random write and do the work again. Also returns whether it did."""

        async def attempt(point):
            crash = Crash(point, str(self.redea.home))
            async with _CrashingHarness(crash, workspace=self.root, **self.options) as harness:
                return await work(harness)

        with contextlib.suppress(StoreError):
            return await attempt(self.random.choice([0, self.random.randrange(1, 14)])), False
        return await attempt(0), True

    async def work(self):
        prompt = self.plan(*(self.step() for _ in range(4)))
        self.model.on_step = lambda plan: f" {plan}." in prompt and self.remember()

        async def turn(harness):
            session = await harness.start(self.first_prompt, session="s")
            await session.wait()
            if prompt not in [event["text"] for event in self.redea.events("user_message")]:
                await session.steer(prompt)
            while (result := await session.wait()).outcome == "waiting":
                await session.decide(False)
            assert result.outcome == "done", result

        await self.surviving_a_crash(turn)
        self.remember()

    async def others_work(self):
        """The user edits a file and may commit it, or a second session writes one."""
        name, text = self.random.choice([*NAMES, "mine"]), f"mine {self.unique()}\n"
        path, chance = self.root / name, self.random.random()
        if not path.parent.is_dir() or path.is_dir() or path.is_symlink():
            name = "mine"
        changed = {name: text.encode()}
        if chance < 0.25:
            prompt = self.plan(call("bash", command=f"printf '{text}' > '{name}'"))
            async with lib.Harness(workspace=self.root, **self.options) as harness:
                assert (await (await harness.start(prompt)).wait()).outcome == "done"
        else:
            self.redea.write(name, text)
        if chance > 0.75 and refs(self.root):
            git(self.root, "commit", "--allow-empty", "-m", text, check=False)
            changed[".git"] = git(self.root, "log", "-1", "--format=%H", "--grep", text.strip())
        self.foreign |= changed
        for moment in self.moments.values():
            moment.foreign.update(changed)
        self.remember()

    def what_others_have(self):
        """The paths whose latest content by others is somewhere in the tree, or in git."""
        contents = {content for content, _ in tree(self.root).values()}
        contents.update(git(self.root, "rev-list", "--all", check=False).split())
        return {path for path, content in self.foreign.items() if content in contents}

    async def rewind(self):
        target = self.random.choice(list(self.moments))
        moment = self.moments[target]
        options = {"restore_uncertain": True, "include": self.made_by_jobs}
        async with lib.Harness(workspace=self.root, **self.options) as harness:
            session = await harness.open("s")
            preview = await session.rewind(target, preview=True, git=True, **options)
            with_git = not any(path.startswith(".git") for path in preview.conflicts)
        assert all(overlaps(path, moment.foreign) for path in preview.conflicts), preview
        options |= {"git": with_git, "keep": list(preview.conflicts)}
        before, theirs = tree(self.root), self.what_others_have()
        if on_full_disk := self.random.random() < 0.15:
            self.rewind_without_room(target, options)

        async def go_back(harness):
            return await (await harness.open("s")).rewind(target, **options)

        done, crashed = await self.surviving_a_crash(go_back)
        now, staying = tree(self.root), {*moment.foreign, *options["keep"]}
        wrong = {x for x in differing(now, moment.tree) if not overlaps(x, staying)}
        assert not wrong, done
        assert ".git" in moment.foreign or refs(self.root) == moment.git, done
        # A file of theirs that the session moved can only go back to a path that is not kept.
        lost = (x for x in theirs - self.what_others_have() if self.foreign[x] not in moment.gone)
        assert all(overlaps(path, options["keep"]) for path in lost), done
        if not (crashed or on_full_disk):  # a bulky file also counts as changed by its time
            bulky = {path for path, (data, _) in now.items() if len(data or "") > 1_000_000}
            assert differing(before, now) <= {*done.files} <= differing(before, now) | bulky
        for earlier in self.moments.values():
            earlier.foreign.update(self.foreign)
        self.remember()

    def rewind_without_room(self, target, options):
        """Run the command with a limit on the size of files, at which a write fails."""
        limit = self.random.choice([4096, 500_000, 1_000_000])
        flags = [f"--{flag}={path}" for flag in ("keep", "include") for path in options[flag]]
        flags += ["--yes", "--restore-uncertain", *["--git"] * options["git"]]
        done = subprocess.run(
            [*REDEA, "rewind", "s", str(target), *flags],
            env=self.redea.env | {"PYTHONDONTWRITEBYTECODE": "1"},  # it would be cut short too
            capture_output=True,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        )
        moment = self.moments[target]
        wrong = differing(tree(self.root), moment.tree)
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode or all(
            overlaps(x, {*moment.foreign, *options["keep"]}) for x in wrong
        )


async def live(redea, monkeypatch, seed, kind=Day):
    monkeypatch.setenv("HOME", redea.env["HOME"])
    monkeypatch.setenv("REDEA_HOME", str(redea.home))
    with Model() as model:
        for action in kind(redea, seed, model).actions():
            await action()
            assert redea.read("private/key") == HIDDEN
    assert HIDDEN not in str(model.requests) and HIDDEN.encode() not in redea.stored()


@pytest.mark.parametrize(
    "seed", range(FIRST_SEED, FIRST_SEED + SEEDS) or [*range(9), 618, 928, 1827]
)
async def test_a_day_of_work_loses_nothing(redea, monkeypatch, seed):
    await live(redea, monkeypatch, seed)


async def do_nothing(*_):
    pass


@pytest.mark.parametrize(
    ("target", "fault"),
    [
        ("redea.workspace.held.HeldFiles.find", lambda *_: None),
        ("redea.engine.history.rewind.plan_git", do_nothing),
        ("redea.session.events.FilesChanged.ours", True),
        ("redea.sandbox.hidden.HiddenPaths.hides", lambda *_: False),
    ],
    ids=["bulky files are lost", "git stays", "others' changes are ours", "nothing is hidden"],
)
async def test_a_planted_fault_is_noticed(tmp_path, monkeypatch, target, fault):
    monkeypatch.setattr(target, fault)
    with pytest.raises(AssertionError):
        for seed in (1, 9, 0, *range(10, 27)):  # the first few notice these faults soonest
            (root := tmp_path / str(seed)).mkdir()
            await live(Redea(root), monkeypatch, seed)
