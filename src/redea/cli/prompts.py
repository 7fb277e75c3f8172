"""Reads the user's message from arguments, standard input and image files."""

import fcntl
import os
import sys
import termios

from redea.cli.command import Arguments, argument, text_of
from redea.errors import RedeaError, UsageError
from redea.files import decode, read_regular
from redea.service.client import envelope
from redea.session.commands import Prompt
from redea.tools.images import LARGEST_FILE, prepare

IMAGE = argument("--image", action="append", default=[], metavar="FILE", help="attach a picture")
_TEXT_LIMIT = 4 << 20


def read_prompt(args: Arguments, given: str | None) -> tuple[Prompt | None, dict[str, bytes]]:
    """The prompt, and the bytes of its images by blob."""
    if given is None:
        if args.image:
            raise UsageError("--image needs a prompt to go with it.")
        return None, {}
    text = _standard_input() if given == "-" else text_of(given)
    if not text.strip():
        raise UsageError("The prompt is empty. Say what to do.")
    images, blobs = [], {}
    for path in args.image:
        try:
            data, image = prepare(_picture(path))
        except RedeaError as error:
            raise UsageError(f"--image {path}: {error}") from None
        images.append(image)
        blobs[image.blob] = data
    return Prompt(text, tuple(images), **envelope()), blobs


def has_unread_input() -> bool:
    """Whether a pipe holds input. Reading it unasked could hang, or eat a shell loop's lines."""
    try:
        waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
    except OSError:
        return False
    return any(waiting) and not os.isatty(0)


def _standard_input() -> str:
    data = sys.stdin.buffer.read(_TEXT_LIMIT + 1) if sys.stdin else b""
    if len(data) > _TEXT_LIMIT:
        raise UsageError("The prompt is over 4 MB. Save it in the workspace and name the file.")
    text = decode(data)
    if "\0" in text:
        raise UsageError("The prompt is not text. Save it in the workspace and name the file.")
    return text.strip("\n")


def _picture(path: str) -> bytes:
    try:
        data = read_regular(os.path.expanduser(path), LARGEST_FILE + 1)
    except OSError as error:
        raise RedeaError(f"{error.strerror}.") from None
    if data is None:
        raise RedeaError("there is no such file.")
    return data
