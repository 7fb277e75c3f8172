"""Every field of an event says what it holds, and one that does not is treated as the worst."""

from typing import get_args

import pytest
from msgspec import Struct

from redea.maintenance import sanitizing
from redea.maintenance.archive import BadArchive
from redea.maintenance.blobs import BlobMarker
from redea.session import events as e
from redea.session.changes import digest_of
from redea.session.fields import Role, fields_of, leaf_types

BLOB = digest_of(b"new")
DESTINATION = sanitizing._Destination("s", "", "/here", {}, "salt")


class Later(e.Alert, frozen=True, tag="later"):
    attachments: tuple[str, ...] = ()
    may_push: bool = False


class Required(e.Base, frozen=True, tag="required"):
    folder: str


def undeclared(kind):
    for field in fields_of(kind):
        if field.role is Role.UNDECLARED:
            yield f"{kind.__name__}.{field.name}"
        elif field.role not in (Role.PLAIN, Role.ID):
            for inner in leaf_types(field.info.type):
                if isinstance(inner, type) and issubclass(inner, Struct):
                    yield from undeclared(inner)


def test_every_field_of_every_event_is_declared():
    assert {name for kind in get_args(e.Event) for name in undeclared(kind)} == set()


async def test_gc_keeps_what_an_undeclared_field_may_name(services):
    assert BlobMarker(services.store).mark_conversation(Later("", attachments=(BLOB,))) == {BLOB}


def test_an_import_takes_nothing_from_an_undeclared_field():
    armed = Later("Hello.", attachments=(BLOB,), may_push=True)
    assert sanitizing._sanitized(armed, DESTINATION) == Later("Hello.")
    with pytest.raises(BadArchive, match="`folder`"):
        sanitizing._sanitized(Required("/victim"), DESTINATION)
