"""`redea diff` gives what `git apply` expects, in repositories that convert their files."""

import shutil

import pytest

from tests.support.cli import bash, say
from tests.support.repositories import git, new_repository

LFS = {"clean": "git-lfs clean -- %f", "smudge": "git-lfs smudge -- %f", "required": "true"}


def commit_all(redea, files):
    for name, data in files.items():
        redea.write(name, data)
    git(redea.workspace, "add", "-A")
    git(redea.workspace, "commit", "-qm", "More")


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def applies(redea, script, below=""):
    """Runs a script as a session, and applies its patch both ways. Returns the warnings."""
    top, ways = redea.workspace, {"plain": [], "staged": ["--index"]}
    for way in ways:
        shutil.copytree(top, redea.root / way, symlinks=True)
    redea.run([bash(script), say("Done.")], "-C", top / below)
    diff = redea("diff", "s")
    (patch := redea.root / "patch").write_bytes(diff.stdout.encode())
    for way, flags in ways.items():
        git(redea.root / way, "update-index", "-q", "--refresh")
        git(redea.root / way, "apply", *flags, f"--directory={below}", patch)
        assert files_in(redea.root / way) == files_in(top)
    if "--renormalize" in diff.stderr:
        git(redea.root / "staged", "add", "--renormalize", ".")
    git(top, "add", "-A")
    assert git(redea.root / "staged", "write-tree") == git(top, "write-tree")
    return diff.stderr


@pytest.mark.parametrize("hashes", ["sha1", "sha256"])
def test_line_ends_encodings_and_hashes(redea, hashes):
    new_repository(redea.workspace, f"--object-format={hashes}")
    commit_all(redea, {"legacy.bat": "one\r\n", "legacy.txt": "one\r\n", "picture": b"\0one"})
    rules = "* text=auto\n*.bat eol=crlf\n*.ps1 working-tree-encoding=UTF-16LE eol=lf\n"
    commit_all(
        redea,
        {
            ".gitattributes": rules,
            "sub/.gitattributes": "*.ini eol=crlf\n",
            "sub/a b.ini": "one\r\n",
        }
        | {"a.bat": "one\r\n", "gone.bat": "old\r\n", "a.ps1": "é\n".encode("utf-16le")},
    )
    script = r"""printf 'two\r\n' | tee -a a.bat new.bat legacy.* sub/*.ini picture; rm gone.bat
        printf 't\0\n\0' | tee -a a.ps1 new.ps1"""
    assert applies(redea, script) == ""
    assert " é\n+t\n" in redea("diff", "s").stdout


def test_rules_from_outside_the_workspace(redea):
    new_repository(redea.workspace)
    git(redea.workspace, "config", "core.attributesFile", redea.write("../rules", "*.a eol=crlf"))
    redea.write(".git/info/attributes", "*.b eol=crlf\n")
    files = {f"x/y/file.{letter}": "one\r\n" for letter in "abc"}
    commit_all(redea, files | {"x/.gitattributes": "y/*.c eol=crlf\n"})
    applies(redea, r"printf 'two\r\n' | tee -a file.*", below="x/y")


def test_autocrlf(redea):
    git(new_repository(redea.workspace), "config", "core.autocrlf", "true")
    commit_all(redea, {"b.txt": "one\r\n"})
    applies(redea, r"printf 'two\r\n' >> b.txt")


@pytest.mark.system
def test_lfs(redea):
    new_repository(redea.workspace)
    for key, value in LFS.items():
        git(redea.workspace, "config", f"filter.lfs.{key}", value)
    files = {"a.big": b"\0one", "text.big": "one\n", "gone.big": b"\0old", "old.big": b"\0moves"}
    commit_all(redea, files | {".gitattributes": "*.big filter=lfs diff=lfs merge=lfs -text\n"})
    script = "echo two | tee -a a.big text.big new.big; rm gone.big; mv old.big moved.big"
    assert "Git LFS: a.big, new.big, text.big." in applies(redea, script)


def test_no_filter_is_run_and_what_cannot_be_converted_is_named(redea):
    new_repository(redea.workspace)
    rules = "*.nb filter=strip text\n*.ps1 working-tree-encoding=UTF-16\n*.bat eol=crlf\n"
    commit_all(redea, {".gitattributes": rules, "a.nb": "one\n", "a.bat": "one\r\n"})
    redea.run([bash(r"printf 'two\r\n' | tee -a a.nb a.ps1; echo one > a.bat"), say("Done.")])
    git(redea.workspace, "config", "filter.strip.clean", f"touch {redea.root}/ran; cat")
    warnings = redea("diff", "s").stderr
    assert "alter them: a.nb, a.ps1." in warnings and "alike: a.bat." in warnings
    assert not (redea.root / "ran").exists()
