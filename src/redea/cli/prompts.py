"""Reads the user's message from arguments, standard input and image files."""

import fcntl
import os
import select
import stat
import sys
import termios

from redea.cli.command import Arguments, argument, remark, text_of, warn
from redea.errors import RedeaError, UsageError
from redea.files import decode, read_regular
from redea.service.client import envelope
from redea.session.commands import Prompt
from redea.tools.images import LARGEST_FILE, prepare

IMAGE = argument("--image", action="append", default=[], metavar="FILE", help="attach a picture")
_TEXT_LIMIT = 4 << 20
# A parent process may leave a pipe open and never write to it. That looks just like a slow
# writer, so the wait for input has a limit.
_PIPE_PATIENCE = 10.0  # seconds
_WAIT_BEFORE_SAYING = 1.0  # seconds


def read_prompt(
    args: Arguments, given: str | None, *, adds_input: bool = False
) -> tuple[Prompt | None, dict[str, bytes]]:
    """The prompt, and the bytes of its images by blob.

    A prompt of `-` is standard input. With `adds_input`, piped input follows any other prompt.
    """
    text = _standard_input(None) if given == "-" else text_of(given or "")
    if given != "-" and text.strip() and adds_input and _is_piped():
        if piped := _standard_input(_PIPE_PATIENCE):
            remark("Standard input was added to the prompt. In a shell loop, add </dev/null.")
            text = f"{text}\n\n{piped}"
    elif given != "-" and has_unread_input():
        warn("Standard input is not read. To send it, pass - as the prompt.")
    if given is None:
        if args.image:
            raise UsageError("--image needs a prompt to go with it.")
        return None, {}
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
    """Whether a pipe or a file holds input now."""
    try:
        waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
    except OSError:
        return False
    return any(waiting) and not os.isatty(0)


def _is_piped() -> bool:
    """Whether standard input is meant for this command.

    A file that is already partly read belongs to a shell's `while read` loop, and is left alone.
    """
    if not sys.stdin or os.isatty(0):
        return False
    return not (stat.S_ISREG(os.fstat(0).st_mode) and os.lseek(0, 0, os.SEEK_CUR))


def _standard_input(patience: float | None) -> str:
    """Read to the end of the input, or until it has been silent for `patience` seconds."""
    data = bytearray()
    while sys.stdin and len(data) <= _TEXT_LIMIT and _input_arrives(patience):
        try:
            chunk = os.read(0, 1 << 16)
        except OSError:  # it is not open for reading, as under `nohup`
            break
        if not chunk:
            break
        data += chunk
    if len(data) > _TEXT_LIMIT:
        raise UsageError("The prompt is over 4 MB. Save it in the workspace and name the file.")
    text = decode(bytes(data))
    if "\0" in text:
        raise UsageError("The prompt is not text. Save it in the workspace and name the file.")
    return text.strip("\n")


def _input_arrives(patience: float | None) -> bool:
    if select.select([0], [], [], None if patience is None else _WAIT_BEFORE_SAYING)[0]:
        return True
    assert patience is not None
    remark("Waiting for standard input. If none is to come, add </dev/null.")
    if select.select([0], [], [], patience - _WAIT_BEFORE_SAYING)[0]:
        return True
    warn(f"Standard input was silent for {patience:g} s, so the run starts without more of it.")
    return False


def _picture(path: str) -> bytes:
    try:
        data = read_regular(os.path.expanduser(path), LARGEST_FILE + 1)
    except OSError as error:
        raise RedeaError(f"{error.strerror}.") from None
    if data is None:
        raise RedeaError("there is no such file.")
    return data
