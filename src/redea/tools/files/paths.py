"""Converts between the paths that the model reads and writes, and the sandbox's absolute ones."""

import posixpath
from difflib import get_close_matches

from redea.sandbox.contract import PathInfo
from redea.tools.contract import Context, Refused


def absolute(ctx: Context, path: str) -> str:
    """Return a path from the model as an absolute one. Raises Refused if it cannot be one."""
    if not path or "\0" in path or len(path) > 4096:
        raise Refused("Give a path, such as src/main.py.")
    if path == "~" or path.startswith("~/"):
        raise Refused("~ is not expanded here. Give an absolute or a relative path.")
    # Not normalised: what `..` means after a link is for the file system to say.
    return posixpath.join(ctx.cwd, path)


def display_path(ctx: Context, path: str) -> str:
    """Return the path relative to the working directory if it is inside, and else whole."""
    return path.removeprefix(ctx.cwd.rstrip("/") + "/")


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
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return Refused(
        f"{display_path(ctx, path)} does not exist (the working folder is {ctx.cwd}).{hint}"
    )
