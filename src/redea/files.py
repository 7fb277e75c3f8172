"""Turns bytes into text, and reads and writes small files such as settings.

Every file, argument and piped prompt is decoded through `encoding_of`. A command's output is not:
it is always UTF-8.
"""

import codecs
import os
import re
import stat
from pathlib import Path

from redea.errors import RedeaError, UsageError

_MAX_SETTINGS_BYTES = 1 << 20
# Each of these can be taken for plain ASCII's encoding, and would then misread it: the first three
# give escape bytes a meaning, and the last reads a backslash as a yen sign. cp932 covers Shift-JIS.
_NEVER_GUESSED = ("iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "shift_jis_2004")
_DECLARES = (rb"(?i)coding|charset", rb"(?i)charset")  # in the first two lines, and in later ones


def encoding_of(data: bytes) -> str | None:
    """Return the name of the codec that the data is in, or None if it does not look like text."""
    import chardet  # heavy: with its models, 85 ms and 30 MB

    data = _sample_for_detection(data)
    return chardet.detect(
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        exclude_encodings=_NEVER_GUESSED,
        max_bytes=len(data) + 1,
        prefer_superset=True,
        compat_names=False,
    )["encoding"]


def _sample_for_detection(data: bytes) -> bytes:
    """Return the words beyond ASCII, after any lines that declare an encoding.

    chardet weighs all that it is given, so a page of code would outweigh a comment in Japanese.
    Text with only a lone accent here and there is returned whole, since its other words are clues.
    """
    is_wide = b"\0" in data or data.startswith((b"\xff\xfe", b"\xfe\xff"))
    if data.isascii() or is_wide or not re.search(rb"[\x80-\xff][@-\xff][\x80-\xff][@-\xff]", data):
        return data
    head = data[:4096].split(b"\n")
    declared = [x for at, x in enumerate(head) if re.search(_DECLARES[at > 1], x)]
    lines = (line for line in data.split(b"\n") if not line.isascii())
    words = b" ".join(word for line in lines for word in line.split() if not word.isascii())
    bom = codecs.BOM_UTF8 * data.startswith(codecs.BOM_UTF8)
    end = b"\n" * data[-1:].isascii()  # a file's first piece may end inside a character
    return bom + b"\n".join([*declared, words]) + end


def decode(data: bytes) -> str:
    """Return the data as text, without a byte order mark and with LF for every line ending."""
    is_ascii = data.isascii() and b"\0" not in data  # which every guess would read alike
    text = data.decode("ascii" if is_ascii else encoding_of(data) or "utf-8", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_regular(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """Return up to `limit` bytes of a file, or None if it is missing or not a regular file.

    A named pipe at the path does not block this.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return None
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(limit)
    finally:
        os.close(descriptor)


def read_settings_file(path: Path) -> bytes | None:
    """Return a file's bytes, or None if there is none. Raises if it is unreadable or too large."""
    try:
        data = read_regular(path, _MAX_SETTINGS_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Correct or remove it.") from None
    if data and len(data) > _MAX_SETTINGS_BYTES:
        raise UsageError(f"{path} is over the limit of 1 MB. Shorten or remove it.")
    return data


def write_settings_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace a file atomically and sync it to disk, making its folder if needed."""
    fresh = path.with_name(f"{path.name}.{os.urandom(4).hex()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        fresh.replace(path)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}.") from None
