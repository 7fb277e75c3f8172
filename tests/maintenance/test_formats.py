"""What any release has written must open for ever."""

import gzip
import json
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from redea.config.loading import REGISTRY
from redea.engine.inspecting import replay
from redea.engine.log import load
from redea.journal import database as sqlite
from redea.journal.postgres import database
from redea.journal.postgres.store import PostgresStore
from redea.journal.sqlite import SqliteStore
from redea.maintenance import archive
from redea.maintenance.blobs import sweep_blobs
from redea.maintenance.importing import import_archive
from redea.session import upgrades
from redea.session.commands import Command
from redea.session.events import Event
from tests.support.stores import batch, said

FIXTURES = Path(__file__).parents[1] / "fixtures"
SESSIONS = {1: 4, 2: 5}  # in the store of each format


async def assert_whole(store, sessions):
    assert await store.check() == [] and len(await store.sessions()) == sessions
    for summary in await store.sessions():
        assert {check.verdict async for check in replay(store, summary.id)} == {"matches"}
    assert (await load(store, "first")).state.answer == "Done."
    assert await sweep_blobs(store, dry=True) == {}


@pytest.mark.parametrize("number", range(1, sqlite.FORMAT + 1))
async def test_a_store(tmp_path, number):
    data = gzip.decompress((FIXTURES / f"store-{number}.db.gz").read_bytes())
    (tmp_path / "journal.db").write_bytes(data)
    store = await SqliteStore.open(tmp_path)
    await assert_whole(store, sessions=SESSIONS[number])
    await store.close()


@pytest.mark.system
@pytest.mark.parametrize("number", range(1, database.FORMAT + 1))
async def test_a_postgres_store(postgres, tmp_path, number):
    url = postgres.new_database()
    postgres.sql(url, gzip.decompress((FIXTURES / f"postgres-{number}.sql.gz").read_bytes()))
    store = await PostgresStore.open(url, tmp_path, {})
    await assert_whole(store, sessions=SESSIONS[number])
    assert [entry.command.text for entry in await store.inbox("fork")] == ["Go on."]
    more = batch(said(await store.head("fork") + 1), session="fork", taken={"waiting"})
    await store.append(await store.acquire("fork", "me"), more)
    assert await store.pending_inboxes() == {}
    await store.close()


@pytest.mark.parametrize("number", range(1, archive.FORMAT + 1))
async def test_an_archive(services, tmp_path, number):
    folder = tmp_path / "files"
    await import_archive(services, str(FIXTURES / f"archive-{number}.redea"), folder=str(folder))
    await assert_whole(services.store, sessions=2)
    assert (folder / "link").read_text() == "two\n" and (folder / "child.txt").exists()


@pytest.mark.parametrize(("name", "union"), [("events", Event), ("commands", Command)])
def test_every_kind_keeps_its_fields(name, union):
    """The stores lack the rarer kinds. Lines may be added to these files, but never changed."""
    lines = (FIXTURES / f"{name}.jsonl").read_text().splitlines()
    for line in lines:
        again = json.loads(msgspec.json.encode(msgspec.json.decode(line, type=union)))
        assert json.loads(line).keys() <= again.keys()
    kinds = {kind.__struct_config__.tag for kind in get_args(union)}
    assert kinds == {json.loads(line)["kind"] for line in lines}


def test_a_field_of_a_later_release_is_not_dropped_in_silence():
    with pytest.raises(msgspec.ValidationError, match="unknown field `later`"):
        upgrades.decode_event(b'{"kind": "alert", "text": "", "later": 1}')


def test_what_was_renamed_or_removed_still_opens(monkeypatch):
    monkeypatch.setitem(upgrades.RENAMED_FIELDS, "configured", {"old": "values", "gone": None})
    monkeypatch.setattr(upgrades, "RENAMED_SETTINGS", {"steps": "budget.steps", "gone": None})
    stored = b'{"kind": "configured", "old": {"steps": 1, "gone": 2}, "gone": 3}'
    assert upgrades.decode_event(stored).values == {"budget.steps": 1}


def test_every_released_setting_still_exists_or_is_upgraded():
    for key in (FIXTURES / "settings.txt").read_text().split():
        key = upgrades.RENAMED_SETTINGS.get(key, key)
        assert key is None or key in REGISTRY
