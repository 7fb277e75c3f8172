"""The URL of a store, and messages about it that never hold its password."""

from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from redea.errors import UsageError
from redea.journal.contract import StoreError

# Without these, a server that vanishes is noticed only after many minutes.
_DEFAULTS = {
    "application_name": "redea",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "5",
    "tcp_user_timeout": "15000",
}
# libpq gives no code for a failed connection, so these are found in its text.
_REMEDIES = {
    "password": "Check the user and the password in REDEA_STORE",
    'role "': "Check the user in REDEA_STORE",
    'database "': "Make the database with `createdb`, or correct REDEA_STORE",
    "pg_hba.conf": "Let this machine in, in the server's pg_hba.conf",
    "too many": "Raise the server's max_connections",
}
_REMEDIES_BY_CODE = {
    "42501": "Give the user in REDEA_STORE the right to create and use the schema `redea`",
    "53100": "Free some disk space on the server",
    "25006": "Point REDEA_STORE at the primary server",
}


class Address:
    def __init__(self, url: str) -> None:
        given = _parse(url)
        self.parameters: dict[str, Any] = {**_DEFAULTS, **given, "client_encoding": "UTF8"}
        port = f":{given['port']}" if "port" in given else ""
        self.name = f"postgresql://{given.get('host', '')}{port}/{given.get('dbname', '')}"

    def failure(self, error: psycopg.Error) -> StoreError:
        cause = error.diag.message_primary or str(error).strip().partition("\n")[0]
        cause = cause.rpartition("failed: ")[2].removeprefix("FATAL:").strip(" .")
        if error.sqlstate:
            remedy = _REMEDIES_BY_CODE.get(error.sqlstate, "The server's log may say more")
        else:
            known = (remedy for sign, remedy in _REMEDIES.items() if sign in cause)
            remedy = next(known, "Check that the server runs, and that REDEA_STORE names it")
        return StoreError(f"Cannot use the store {self.name}: {cause}. {remedy}.")


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes what it cannot read, and takes a piece of an unescaped password for the host."""
    bad = UsageError(
        "REDEA_STORE is not a valid URL. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with any @, /, % or space in the password as %40, %2F, %25 or %20."
    )
    user = url.partition("://")[2].rpartition("@")[0]
    if "@" in user or "/" in user:
        raise bad
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, UnicodeError):
        raise bad from None
    if str(given.get("port", "")).strip("0123456789,"):
        raise bad
    return given
