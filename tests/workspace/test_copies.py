import os
import signal

import pytest

from redea.session.changes import Change, Version
from redea.settings.declare import Settings
from redea.workspace.copies import mounting
from redea.workspace.copies.builder import ParentFiles
from redea.workspace.copies.locks import CopyError
from redea.workspace.copies.manager import Copies
from redea.workspace.manifests import amend
from redea.workspace.merge import merge
from redea.workspace.restore import apply
from redea.workspace.tracked import TrackedFiles
from tests.support.trees import fill, picture, shell


@pytest.fixture
async def views(root, blobs, tmp_path):
    fill(root, {".gitignore": "build\n.env\n*.bin", "a": "1\n", "d/b": "2\n", ".env": "3\n"})
    fill(root, {".git/HEAD": "4\n", "model.bin": bytes(3 << 20)})
    fill(root, {f"build/{n}": "5\n" for n in range(70)})
    made, opened = Copies(str(root), tmp_path / "views", blobs, []), []
    bare = made.open

    async def opening(*arguments, **options):
        opened.append(await bare(*arguments, **options))
        return opened[-1]

    made.open = opening
    yield made
    for view in opened:
        await view.close()


@pytest.fixture(params=["overlay", "copy"])
def mount(request):
    return request.param == "overlay"


@pytest.fixture
def origin(blobs):
    async def of(recorder):
        noticed = await recorder.changes()
        await blobs.put(noticed.blobs)
        later = [*noticed.adopted, *noticed.changes]
        manifest = await amend(blobs, await recorder.baseline(), later)
        return ParentFiles(manifest, await recorder.unrecorded())

    return of


def checkouts(tmp_path):
    return list(tmp_path.glob("views/checkouts/*/files"))


async def test_a_child_starts_from_the_present_files(views, mount, root, record, origin, tmp_path):
    recorder = await record()
    await (await views.open("earlier", await origin(recorder), mount=mount)).close()
    shell(root, "echo uncommitted > a; rm -r d; ln -s a d; mkdir new; echo 6 > new/c")
    then = picture(root)
    view = await views.open("child", await origin(recorder), mount=mount)
    assert (view.path == str(root)) == mount
    assert list(view.description.borrowed) == ["build"] * mount
    assert len(checkouts(tmp_path)) == mount
    shell(root, "echo later | tee a new/c later .env; rm d")
    assert picture(view.root) == then


async def test_a_childs_changes_reach_the_parent_only_by_merging(
    views, mount, root, blobs, held, record, origin
):
    view = await views.open("child", await origin(await record()), mount=mount)
    before, recorder = picture(root), views.recorder(view, Settings(), held)
    await recorder.baseline()
    shell(view.root, "echo 2 >> a; mv d e; rm build/1; echo | tee build/2 .git/HEAD .env")
    noticed = await recorder.changes()
    await recorder.close()
    await blobs.put(noticed.blobs)
    assert picture(root) == before
    assert [c.path for c in noticed.changes if not c.ignored] == ["a", "d", "d/b", "e", "e/b"]
    await apply(str(root), (await merge(noticed.changes, str(root), blobs)).changes, blobs)
    assert shell(root, "cat a e/b build/2; test ! -e build/1") == "1\n2\n2\n\n"


async def test_a_view_survives_a_crash(views, mount, root, record, origin):
    view = await views.open("child", await origin(await record()), mount=mount)
    shell(view.root, "rm a; echo 6 | tee d/b build/new")
    then = picture(view.root)
    with pytest.raises(CopyError, match="in use"):
        await views.remove("child")
    if view.namespace:
        os.kill(view.namespace, signal.SIGKILL)
    await view.close()
    shell(root, "echo later > a")
    assert picture((await views.open("child", None, mount=mount)).root) == then


async def test_views_nest(views, mount, root, blobs, held, record, origin):
    view, recorder = None, await record()
    for depth in "123":
        parent = view
        view = await views.open(depth, await origin(recorder), parent=parent, mount=mount)
        await recorder.close()
        assert picture(view.root) == picture(parent.root if parent else root)
        recorder = views.recorder(view, Settings(), held)
        await recorder.baseline()
        shell(view.root, f"echo {depth} | tee -a a build/1")
    noticed = await recorder.changes()
    await recorder.close()
    await blobs.put(noticed.blobs)
    await apply(parent.root, (await merge(noticed.changes, parent.root, blobs)).changes, blobs)
    assert shell(parent.root, "cat a build/1").split() == list("11235123")
    assert shell(root, "cat a build/1").split() == list("15")


async def test_an_ignored_folder_swapped_for_a_link_is_not_followed(
    views, root, record, origin, tmp_path
):
    view = await views.open("child", await origin(await record()))
    await view.close()
    fill(tmp_path, {"outside/key": "secret"})
    shell(root, "rm -r build; ln -s ../outside build")
    assert os.listdir(f"{(await views.open('child', None)).root}/build") == []


async def test_where_mounts_are_refused_it_is_a_copy(
    views, root, record, origin, tmp_path, monkeypatch
):
    start = await origin(await record())
    await (await views.open("earlier", start)).close()
    monkeypatch.setattr(mounting, "_HELPER_SOURCE", "raise SystemExit")
    view = await views.open("child", start)
    assert view.namespace is None and picture(view.path) == picture(root)
    with pytest.raises(CopyError, match="cannot be mounted again"):
        await views.open("earlier", None)


async def test_a_store_inside_the_workspace_is_not_copied(root, blobs, record, origin):
    fill(root, {"a": "1", "home/journal": "private"})
    private = [str(root / "home")]
    views = Copies(str(root), root / "home/views", blobs, private)
    view = await views.open("child", await origin(await record(private=private)))
    assert list(picture(view.root)) == ["a"]
    await view.close()


async def test_a_copy_has_every_file_although_gits_objects_are_lost(root, blobs, record, tmp_path):
    fill(root, {"a": "1\n"})
    lost = Change("a", None, Version("tracked", "0" * 64, 0o644, kept=False))
    manifest = await amend(blobs, await (await record()).baseline(), [lost])
    tracked = TrackedFiles(tmp_path / "held", "/", is_wanted=True)
    copies = Copies(str(root), tmp_path / "views", blobs, [], tracked)
    copy = await copies.open("child", ParentFiles(manifest, []))
    found = picture(copy.root)
    await copy.close()
    assert found == picture(root)


async def test_sweeping_keeps_only_what_is_needed(views, record, origin, tmp_path):
    start = await origin(await record())
    for name in ("kept", "dropped"):
        await (await views.open(name, start)).close()
    running = await views.open("running", start)
    fill(tmp_path, {"views/view-half/layer/a": "", "views/checkouts/partial/files/a": ""})
    await views.remove("dropped")
    await views.sweep()
    assert len(views.folders()) == 2
    assert [views.exists(name) for name in ("kept", "dropped", "running")] == [True, False, True]
    assert len(checkouts(tmp_path)) == 1
    await running.close()
    await views.remove("running")
    await views.remove("kept")
    await views.sweep()
    assert not checkouts(tmp_path) and not list(tmp_path.glob("views/*/[0-9a-f]*"))
    with pytest.raises(CopyError, match="gone"):
        await views.open("kept", None)
