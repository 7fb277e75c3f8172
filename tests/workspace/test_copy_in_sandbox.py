import contextlib
import os
import signal

import pytest

from redea.sandbox.client import SandboxClient
from redea.sandbox.contract import SandboxError, SandboxOptions
from redea.settings.declare import Settings
from redea.workspace.copies.builder import ParentFiles
from redea.workspace.copies.manager import Copies
from tests.support.box import Doorman, run, until, use_landlock
from tests.support.trees import fill, picture, shell


@pytest.fixture(params=["namespaces", "landlock"])
def tier(request, monkeypatch):
    if request.param == "landlock":
        use_landlock(monkeypatch)
    return request.param


@pytest.fixture
async def child(root, blobs, held, record, tmp_path):
    fill(root, {".gitignore": "build", "a": "committed\n", "a.key": "secret"})
    fill(root, {f"build/{n}": "built\n" for n in range(70)})
    shell(root, "git init -qb work; git add .; git -c user.name=n -c user.email=e commit -qm a")
    fill(root, {"a": "uncommitted\n"})
    parent, views = await record(), Copies(str(root), tmp_path / "views", blobs, [])
    view = await views.open(
        "child", ParentFiles(await parent.baseline(), await parent.unrecorded())
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(view.close)
        stack.push_async_callback((recorder := views.recorder(view, Settings(), held)).close)
        await recorder.baseline()

        def box(**settings):
            options = SandboxOptions(
                Settings({f"sandbox.{key}": value for key, value in settings.items()}),
                view.path,
                read_only=False,
                private=[str(tmp_path / "views")],
                cache=str(tmp_path / "packages"),
                environ=os.environ,
                gate=Doorman(),
                namespace=view.namespace,
            )
            opened = SandboxClient(options)
            stack.push_async_callback(opened.close)
            return opened

        yield view, recorder, box


async def test_a_child_works_at_its_parents_path(tier, child, root):
    _, recorder, opener = child
    fill(root, {"a": "later\n"})
    before, box = picture(root), opener()
    assert (await box.probe()).confinement == tier
    output, _ = await run(box, "pwd; cat a build/1; git status -sb; echo > b; echo > build/1")
    assert output == f"{root}\nuncommitted\nbuilt\n## work\n M a\n"
    await box.write(f"{root}/c", b"new", expect=None)
    noticed = await recorder.changes()
    assert [change.path for change in noticed.changes] == ["b", "build/1", "c"]
    assert [change.path for change in noticed.changes if change.ignored] == ["build/1"]
    assert picture(root) == before


async def test_a_view_is_no_way_around_protected_or_hidden_files(tier, child, root):
    view, recorder, opener = child
    (root / "a.key").unlink()
    script = "mkdir .redea; echo x > .redea/config.toml; echo x >> .git/config; cat a.key"
    output, _ = await run(opener(hide=("*.key",)), script)
    assert "secret" not in output
    assert not [c for c in (await recorder.changes()).changes if c.path.endswith("config.toml")]
    assert shell(view.root, "cat .git/config") == (root / ".git/config").read_text()


async def test_without_its_view_a_box_does_not_start(child):
    view, _, opener = child
    os.kill(view.namespace, signal.SIGKILL)
    await until(lambda: not os.path.exists(view.root))
    for box in (opener(), opener(backend="none")):
        with pytest.raises(SandboxError):
            await box.probe()
