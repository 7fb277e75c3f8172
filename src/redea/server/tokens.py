"""Keeps the server's tokens, in `server.db` beside the store. Only their hashes are stored."""

import contextlib
import hashlib
import os
import secrets
import sqlite3
import time
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from redea.errors import RedeaError, UsageError

Role = Literal["driver", "spectator"]

FORMAT = 2
DAY = 86400.0
# This also upgrades format 1, whose table `runs` stays until `take_format_1_runs` has emptied it.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS tokens (id TEXT PRIMARY KEY, name TEXT NOT NULL, role TEXT NOT NULL,
    session TEXT, expires REAL NOT NULL, digest BLOB NOT NULL UNIQUE, maker TEXT);
DROP TABLE IF EXISTS decisions;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_TOKENS = "SELECT id, name, role, session, expires FROM tokens WHERE expires > ?"


class Token(Struct, frozen=True):
    id: str
    name: str  # the actor of its commands
    role: Role
    session: str | None  # None for all
    expires: float


class TokenStore:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "server.db"
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._path.exists():  # SQLite gives its other files the same mode
                os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
            self._sql = sqlite3.connect(self._path, isolation_level=None)
            self._prepare()
        except (OSError, sqlite3.Error) as error:
            raise self._failure(error) from error

    def _prepare(self) -> None:
        [(version,)] = self._run("PRAGMA user_version")
        if version > FORMAT:
            raise RedeaError(f"{self._path} was written by a newer redea. Upgrade redea.")
        # Writes are rare, and a rollback journal is safe on any disk and with any SQLite. An
        # earlier release's write-ahead log stays for as long as another server has it open.
        with contextlib.suppress(sqlite3.OperationalError):
            self._sql.execute("PRAGMA journal_mode = DELETE")
        if version < FORMAT:
            self._sql.executescript(_SCHEMA)

    def _failure(self, error: Exception) -> RedeaError:
        return RedeaError(
            f"Cannot use {self._path}: {error}. Check its disk, or remove the file, which revokes "
            "all tokens and loses no session."
        )

    def _run(self, query: str, *values: object) -> list[Any]:
        try:
            return self._sql.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from error

    def close(self) -> None:
        self._sql.close()

    def issue(
        self,
        role: Role,
        name: str | None,
        session: str | None,
        seconds: float,
        maker: Token | None = None,
    ) -> tuple[str, Token]:
        """Make a token, and return its secret with it. It expires no later than its `maker`."""
        key, now = secrets.token_hex(4), time.time()
        name = f"{role}-{key}" if name is None else name
        if not (name.strip() and name.isprintable() and len(name) <= 64):
            raise UsageError("A token's name is 1 to 64 printable characters.")
        expires = min(now + seconds, maker.expires) if maker else now + seconds
        secret = f"redea_{secrets.token_urlsafe(32)}"
        self._run("DELETE FROM tokens WHERE expires <= ?", now)
        row = (key, name, role, session, expires, _digest(secret), maker and maker.id)
        self._run("INSERT INTO tokens VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
        return secret, Token(key, name, role, session, expires)

    def find(self, secret: str) -> Token | None:
        found = self._run(f"{_TOKENS} AND digest = ?", time.time(), _digest(secret))
        return Token(*found[0]) if found else None

    def in_force(self) -> list[Token]:
        return [Token(*row) for row in self._run(f"{_TOKENS} ORDER BY rowid", time.time())]

    def revoke(self, token: Token) -> None:
        """Remove a token, and those that it made."""
        self._run("DELETE FROM tokens WHERE ? IN (id, maker)", token.id)

    def take_format_1_runs(self, workspace: str) -> dict[str, int]:
        """The sessions that a server of format 1 was running, each with the `seq` before its run.

        Those servers listed their runs here, where later ones mark them in the log.
        """
        if not self._run("SELECT 1 FROM sqlite_master WHERE name = 'runs'"):
            return {}
        runs = dict(self._run("SELECT session, after FROM runs WHERE workspace = ?", workspace))
        self._run("DELETE FROM runs WHERE workspace = ?", workspace)
        return runs


def _digest(secret: str) -> bytes:
    # A secret has 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).digest()
