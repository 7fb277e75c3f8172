"""A repository's objects outlive whatever a command does to the repository."""

import shutil
import zlib

import pytest

from redea.workspace.git import objects
from redea.workspace.git.objects import HeldObjects
from tests.support.repositories import commit, git, new_repository


@pytest.fixture
def held(tmp_path):
    return HeldObjects(tmp_path / "held")


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("copied", [1000, 0])
def test_packed_and_loose_objects_outlive_the_repository(
    root, held, algorithm, copied, monkeypatch
):
    monkeypatch.setattr(objects, "_COPIED_FILES", copied)
    new_repository(root, f"--object-format={algorithm}")
    git(root, "gc", "-q")
    held.keep(str(root), ".git")
    commit(root, "b.txt", "two\n")
    held.keep(str(root), ".git")
    ids = git(root, "rev-parse", "HEAD:a.txt", "HEAD:b.txt").split()
    shutil.rmtree(root / ".git")
    assert held.read([*ids, "1" * len(ids[0]), "HEAD"]) == {ids[0]: b"one\n", ids[1]: b"two\n"}


def test_objects_that_were_overwritten_in_place_are_put_back(root, held):
    new_repository(root)
    held.keep(str(root), ".git")
    for path in (root / ".git/objects").glob("??/*"):
        path.chmod(0o644)
        path.write_bytes(bytes(path.stat().st_size))
    held.put_back(str(root), ".git")
    git(root, "fsck", "--strict")


def test_a_forged_object_is_not_returned(root, held):
    name = git(new_repository(root), "rev-parse", "HEAD:a.txt")
    (path := root / ".git/objects" / name[:2] / name[2:]).unlink()
    path.write_bytes(zlib.compress(b"blob 4\0bad\n"))
    held.keep(str(root), ".git")
    assert held.read([name]) == {}


def test_borrowed_objects_can_be_read_but_are_never_handed_to_the_borrower(root, held, tmp_path):
    name = git(new_repository(tmp_path / "lender"), "rev-parse", "HEAD:a.txt")
    git(root, "clone", "-q", "--shared", tmp_path / "lender", ".")
    held.keep(str(root), ".git")
    shutil.rmtree(tmp_path / "lender")
    assert held.read([name]) == {name: b"one\n"}
    held.put_back(str(root), ".git")
    assert not list((root / ".git/objects").glob("??/*"))


def test_links_lead_nowhere(root, held, tmp_path):
    name = git(new_repository(tmp_path / "other"), "rev-parse", "HEAD:a.txt")
    (root / ".git").symlink_to(tmp_path / "other/.git")
    held.keep(str(root), ".git")
    assert held.read([name]) == {}
