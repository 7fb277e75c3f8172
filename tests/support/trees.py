"""Folders of files for tests: making them, changing them at random and comparing them."""

import hashlib
import os
import shutil
import stat
import subprocess
from pathlib import Path

from redea.session.changes import Change, Version
from redea.workspace.manifests import ManifestBuilder, put_missing

NAMES = ["a", "b", "c.txt", "d d", "é", os.fsdecode(b"\xff\xfe"), 'q"\\\t', "new\nline", "-x "]
LINES = [
    b"one\n",
    b"two\n",
    b"three\r\n",
    b"\n",
    b"-- a\n",
    b"\\ x\n",
    b"\xe9\n",
    b"a\rb\n",
    b"end",
]


class MemoryBlobs:
    def __init__(self):
        self.held = {}
        self.reads = 0

    async def blob(self, digest):
        self.reads += 1
        return self.held.get(digest)

    async def missing(self, digests):
        return set(digests) - self.held.keys()

    async def put(self, blobs):
        assert all(hashlib.sha256(data).hexdigest() == digest for digest, data in blobs.items())
        self.held.update(blobs)

    def add(self, data, kind="file", mode=0o644):
        digest = hashlib.sha256(data).hexdigest()
        self.held[digest] = data
        return Version(kind, digest, 0o777 if kind == "link" else mode)


def fill(root, files):
    for path, data in files.items():
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).write_bytes(data.encode() if isinstance(data, str) else data)


def picture(root):
    """Every path's mode and content, read without the code under test."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (os.path.join(folder, name) for name in folders + files):
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            content = Path(path).read_bytes() if stat.S_ISREG(mode) else content
            found[os.path.relpath(path, root)] = (mode, content)
    return found


def shell(root, script):
    done = subprocess.run(["bash", "-ec", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def undone(changes):
    return [Change(change.path, change.after, change.before) for change in reversed(changes)]


def remove(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def some_bytes(random):
    if random.random() < 0.2:
        return b"\0" + random.randbytes(random.randrange(200))
    return b"".join(random.choices(LINES, k=random.choice([0, 1, 3, 30])))


def disturb(root, random):
    """One change of any kind that a command could make."""
    now = picture(root)
    folders = [".", *(path for path in sorted(now) if stat.S_ISDIR(now[path][0]))]
    files = [os.path.join(root, path) for path in sorted(now) if stat.S_ISREG(now[path][0])]
    fresh = os.path.normpath(os.path.join(root, random.choice(folders), random.choice(NAMES)))
    old = os.path.join(root, random.choice(sorted(now))) if now else None
    act = random.choice(
        ["file", "file", "folder", "link", "edit", "edit", "mode", "move", "remove"]
    )
    if act == "edit" and files:
        path = Path(random.choice(files))
        lines = path.read_bytes().splitlines(keepends=True)
        at = random.randrange(len(lines) + 1)
        lines[at : at + random.randrange(3)] = random.choices(LINES, k=random.randrange(3))
        path.write_bytes(b"".join(lines))
    elif act == "mode" and old and not os.path.islink(old):
        os.chmod(old, random.choice([0o755, 0o700] + [0o644, 0o600] * os.path.isfile(old)))
    elif act == "move" and old and os.path.commonpath([old, fresh]) not in (old, fresh):
        remove(fresh)
        os.rename(old, fresh)
    elif act == "remove" and old:
        remove(old)
    else:
        remove(fresh)
        if act == "folder":
            os.mkdir(fresh)
        elif act == "link":
            os.symlink(random.choice([*NAMES, "..", "../outside"]), fresh)
        else:
            Path(fresh).write_bytes(some_bytes(random))


async def save_tree(blobs, tree):
    nodes = {}
    top = ManifestBuilder(nodes).build(tree, 0)
    await put_missing(blobs, nodes)
    return top.digest


def git_ignores(root, paths):
    """Makes a repository, and returns those of the paths that `git check-ignore` names in it."""
    subprocess.run(["git", "init", "-q", root], check=True)
    command = ["git", "-c", "core.excludesFile=", "check-ignore", "-z", "--stdin"]
    asked = b"\0".join(map(os.fsencode, paths))
    done = subprocess.run(command, cwd=root, input=asked, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return set(os.fsdecode(done.stdout).split("\0")[:-1])
