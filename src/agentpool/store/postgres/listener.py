"""A second connection, which hears what other replicas commit. It also beats, since it never waits for a lock."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Collection

from sqlalchemy import Connection, Engine

from agentpool.store.postgres.connections import FAILURES, connect, discard, driver_of, reason_of, send

logger = logging.getLogger(__name__)

CHANNEL = "agentpool"
EVERYTHING = "*"
MAX_PAYLOAD = 7000
TICK = 0.2
RECHECK = 5
"""A notification is only a hint, so everyone looks for news this often."""


def notification(sender: str, topics: Collection[str]) -> str:
    """The statement that tells the others, once its transaction commits."""
    told = " ".join(topics)
    plain = told.isascii() and told.replace(" ", "").replace("_", "").isalnum()
    return f"NOTIFY {CHANNEL}, '{sender} {told if plain and len(told) < MAX_PAYLOAD else EVERYTHING}'"


class NotificationListener(threading.Thread):
    def __init__(
        self,
        engine: Engine,
        own_id: str,
        tell: Callable[[list[str]], None],
        repeated: Callable[[], tuple[Callable[[Connection], object], float] | None],
    ) -> None:
        super().__init__(name="store-listener", daemon=True)
        self._engine = engine
        self._own_id = own_id
        self._tell = tell
        self._repeated = repeated
        self._closing = threading.Event()

    def close(self) -> None:
        self._closing.set()
        self.join(5 * TICK)  # it may be stuck on a server that does not answer

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                connection = connect(self._engine)
                try:
                    self._listen(connection)
                finally:
                    discard(connection)
            except FAILURES as error:
                logger.debug("Cannot listen to the database: %s", reason_of(error))
                self._closing.wait(TICK)

    def _listen(self, connection: Connection) -> None:
        send(connection, f"LISTEN {CHANNEL}")
        next_recheck = next_repeat = 0.0
        while not self._closing.is_set():
            if (repeated := self._repeated()) and time.monotonic() >= next_repeat:
                next_repeat = time.monotonic() + repeated[1]
                send(connection, "BEGIN")
                repeated[0](connection)
                connection.commit()
            if time.monotonic() >= next_recheck:
                next_recheck = time.monotonic() + RECHECK
                self._tell([EVERYTHING])
            for heard in driver_of(connection).notifies(timeout=TICK):
                sender, *topics = heard.payload.split(" ")
                if sender != self._own_id:
                    self._tell(topics)
