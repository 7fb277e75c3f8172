"""Converts between the paths that the model reads and writes, and the sandbox's absolute ones."""

import posixpath
import re
from contextlib import suppress
from difflib import get_close_matches
from unicodedata import normalize

from redea.sandbox.contract import FileError, PathInfo
from redea.tools.contract import Context, Refused

_MAY_LOOK_ALIKE = r"""[ '"]|[^\x00-\x7f]"""
_PLAIN = str.maketrans("\u00a0\u2007\u2009\u202f\u2018\u2019\u201c\u201d", "    ''\"\"")


def absolute(ctx: Context, path: str) -> str:
    """Return a path from the model as an absolute one. Raises Refused if it cannot be one."""
    if not path or "\0" in path or len(path) > 4096:
        raise Refused("Give a path, such as src/main.py.")
    if path == "~" or path.startswith("~/"):
        raise Refused("~ is not expanded here. Give an absolute or a relative path.")
    # Not normalised: what `..` means after a link is for the file system to say.
    return posixpath.join(ctx.cwd, path)


def display_path(ctx: Context, path: str) -> str:
    """Return a path for the model, which is relative only if that can mean just one place."""
    return path.removeprefix(ctx.cwd.rstrip("/") + "/") if ctx.cwd == ctx.workspace else path


async def locate(ctx: Context, path: str, *, creating: bool = False) -> str:
    """Return a path from the model as an absolute one, spelled as it is on disk.

    A name that does not exist stands for the one in its folder that looks the same, since a model
    cannot tell those apart. The name of a file that it is `creating` may differ only in how its
    accents are composed: it may mean to replace a curly quote, and then delete the old file.
    """
    given = absolute(ctx, path)
    if re.search(_MAY_LOOK_ALIKE, path) and given.count("/") < 100:
        with suppress(FileError):  # the call meets the same error, after the rules have judged it
            return await _as_on_disk(ctx, given, creating=creating)
    return given


async def _as_on_disk(ctx: Context, path: str, *, creating: bool = False) -> str:
    if not re.search(_MAY_LOOK_ALIKE, path) or (await ctx.sandbox.look(path)).kind != "missing":
        return path
    folder, name = posixpath.split(path.rstrip("/"))
    folder = await _as_on_disk(ctx, folder)
    alike = await look_alikes(ctx, posixpath.join(folder, name))
    if creating:
        alike = [other for other in alike if normalize("NFC", other) == normalize("NFC", name)]
    return posixpath.join(folder, alike[0] if len(alike) == 1 else name)


async def look_alikes(ctx: Context, path: str) -> list[str]:
    """Return the names in a path's folder that look like its own, if the folder may be read."""
    folder, name = posixpath.split(path)
    if not re.search(_MAY_LOOK_ALIKE, name):
        return []
    entry = await ctx.sandbox.look(folder)
    names = [other.rstrip("/") for other in entry.names] if ctx.readable(entry.path) else []
    return [other for other in names if _plain(other) == _plain(name)]


def _plain(name: str) -> str:
    return normalize("NFC", name).translate(_PLAIN)


async def look_again(ctx: Context, path: str, limit: int = 0) -> PathInfo:
    """Look at a path that `plan` resolved, and refuse if it has become a link since.

    The rules judged the resolved path, so it must not lead anywhere else.
    """
    entry = await ctx.sandbox.look(path, limit=limit)
    if entry.path != path:
        raise Refused(f"{display_path(ctx, path)} has just become a link. Try again.")
    return entry


async def not_found(ctx: Context, path: str) -> Refused:
    """Return the error for a missing file, which suggests similar names in its folder."""
    folder, name = posixpath.split(path)
    names = (await ctx.sandbox.look(folder)).names if ctx.readable(folder) else ()
    near = [
        display_path(ctx, posixpath.join(folder, n)) for n in get_close_matches(name, names, 3, 0.7)
    ]
    # After a `cd`, a model often goes on giving paths from the top of the workspace.
    from_top = posixpath.join(ctx.workspace, path.removeprefix(f"{ctx.cwd}/"))
    with suppress(FileError):
        if from_top != path and (other := await ctx.sandbox.look(from_top)).kind != "missing":
            near = [from_top] if ctx.readable(other.path) else near
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return Refused(
        f"{display_path(ctx, path)} does not exist (the working folder is {ctx.cwd}).{hint}"
    )
