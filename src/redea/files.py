"""Small text files, such as settings, which anyone may have written."""

import codecs
import os
import stat
from pathlib import Path

from redea.errors import RedeaError, UsageError

_SETTINGS = 1 << 20


def read_regular(path: str | os.PathLike[str], limit: int) -> bytes | None:
    """Up to `limit` bytes, or None unless it is a regular file. A pipe never blocks this."""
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


def decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        text = data.decode("utf-32", errors="replace")
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        text = data.decode("utf-8-sig", errors="replace")
        # UTF-8 with a flaw has more good characters than bad ones. A legacy encoding has none.
        bad = text.count("\ufffd")
        if bad and bad * 2 > len(text) - len(text.encode("ascii", "ignore")):
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_settings_file(path: Path) -> bytes | None:
    try:
        data = read_regular(path, _SETTINGS + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Correct or remove it.") from None
    if data and len(data) > _SETTINGS:
        raise UsageError(f"{path} is over the limit of 1 MB. Shorten or remove it.")
    return data


def write_settings_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Whole or not at all, and durably."""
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
