"""The address at which a browser reaches the pool, for links that any of its processes may write."""

from __future__ import annotations

from agentpool.manifest import Manifest
from agentpool.messages import now
from agentpool.store import shared_timestamps
from agentpool.store.database import Database
from agentpool.store.shared_timestamps import TimestampKey

_DAEMON = TimestampKey("daemon")
_DEFAULT_URL = "http://127.0.0.1:8000"  # where `agentpool serve` will listen, unless it is told otherwise


async def record(database: Database, url: str) -> None:
    await database.write(shared_timestamps.put, _DAEMON, now(), url)


async def base_url(database: Database, manifest: Manifest) -> str:
    """`server.public_url`, or else the address of the daemon that started last."""
    if not (base := manifest.server.public_url):
        daemon = await database.read(shared_timestamps.get, _DAEMON)
        base = (daemon and daemon.note) or _DEFAULT_URL
    return base.rstrip("/")
