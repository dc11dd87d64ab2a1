"""Encrypted session notes, and those that were stored without a key."""

from pathlib import Path

import pytest

from agentpool.manifest import Manifest
from agentpool.store import sessions
from agentpool.store.location import database_at
from agentpool.store.notes import SecretNotes, SessionNotes
from tests.support.runs import LOCAL

VALUE = {"token": "treasure"}


def with_key(database, key):
    return SecretNotes(database, Manifest(storage={"encryption_key": key}))


async def test_a_plain_note_is_read_and_then_encrypted(store, caplog):
    async with store.open() as database:
        session, plain = await database.write(sessions.create, LOCAL), SessionNotes(database)
        await plain.put(session.id, "hook", "old", VALUE)
        secrets = with_key(database, "a" * 32)
        await secrets.put(session.id, "hook", "new", VALUE)
        for _ in range(2):
            assert await secrets.find(LOCAL, "hook", session.id) == [VALUE] * 2
            await secrets.encrypt_earlier("hook")
            assert "treasure" not in str(await plain.find(None, "hook"))
        assert await with_key(database, "b" * 32).find(LOCAL, "hook", session.id) == []
        assert "encrypted with another key" in caplog.text


@pytest.mark.slow
async def test_replicas_without_a_key_still_share_their_notes(postgres, caplog):
    async with database_at(postgres.new_database(), Path()) as database:
        session = await database.write(sessions.create, LOCAL)
        await with_key(database, None).put(session.id, "hook", "new", VALUE)
        assert await with_key(database, None).find(LOCAL, "hook", session.id) == [VALUE]
    assert "until you set storage.encryption_key" in caplog.text
