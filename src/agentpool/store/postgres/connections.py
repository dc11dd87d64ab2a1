"""Connections that notice a dead peer, from either end.

A second connection, which hears what other replicas commit. It also beats, since it never waits for a lock.
"""

from __future__ import annotations

import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from agentpool.errors import InvalidRequest, Unavailable

logger = logging.getLogger(__name__)

IDLE_TIMEOUT = 5
"""Seconds after which the server ends a transaction that stands still: a frozen replica must not keep its locks."""

PROBE_TIMEOUT = 3
"""Seconds for which a notification may take to come back through a pooler."""

FAILURES = (psycopg.Error, DBAPIError)

_DEFAULTS = {
    "application_name": "agentpool",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "keepalives_idle": "3",
    "keepalives_interval": "1",
    "target_session_attrs": "read-write",
    "tcp_user_timeout": "5000",
}
_SETTINGS = f"SET idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}s'; SET tcp_user_timeout = '{IDLE_TIMEOUT}s'"


def parse_url(text: str) -> URL:
    """A URL in SQLAlchemy's syntax or in libpq's, which may have several hosts or a socket's folder as its host."""
    url = None
    with suppress(ArgumentError, ValueError):
        url = make_url(text)
    if url and not {",", "%"} & {*(url.host or ""), *url.query.get("host", "")}:
        return url
    try:
        parts = {key: str(value) for key, value in conninfo_to_dict("postgresql://" + text.partition("://")[2]).items()}
    except psycopg.ProgrammingError:  # its message may quote the password
        raise InvalidRequest("The database's URL is not valid; write postgresql://user@host:5432/name.") from None
    ports, hosts = parts.get("port", "").split(","), parts.get("host", "").split(",")
    if len(ports) not in (1, len(hosts)) or not all(port.isdecimal() for port in ports if port):
        raise InvalidRequest("The database's URL must have a number as its port: one for all hosts, or one for each.")
    if "port" in parts and len(ports) == 1:
        parts["port"] = ",".join(ports * len(hosts))
    user, password, name = (parts.pop(key, None) for key in ("user", "password", "dbname"))
    return URL.create("postgresql", user, password, database=name, query=parts)


def location_of(url: URL) -> str:
    """Without the password, and without the options that do not say where the database is."""
    where = "&".join(f"{key}={value}" for key in ("host", "port") for value in url.normalized_query.get(key, ()))
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True) + (where and f"?{where}")


def check_own_session(engine: Engine) -> None:
    """Raises `Unavailable` behind a pooler that does not keep a client on one server connection."""
    with engine.connect() as listening:
        driver = driver_of(listening)
        if listening.exec_driver_sql("SELECT pg_backend_pid()").scalar() == driver.info.backend_pid:
            return  # a pooler gives its clients process ids of its own making
        channel = f"agentpool_{uuid.uuid4().hex}"
        send(listening, f"LISTEN {channel}")
        with engine.connect() as notifying:
            send(notifying, f"NOTIFY {channel}")
        heard = list(driver.notifies(timeout=PROBE_TIMEOUT, stop_after=1))
        send(listening, f"UNLISTEN {channel}")
    if not heard:
        raise Unavailable(
            "it is behind a connection pooler in transaction mode, such as PgBouncer, where LISTEN does not work. "
            "Connect to PostgreSQL directly, or set the pooler's pool_mode to session."
        )


def completed(url: URL) -> URL:
    """With our driver, and our options wherever it has none of its own."""
    return url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **url.query})


def engine_for(url: URL) -> Engine:
    """Its connections begin no transaction by themselves, so that BEGIN can share a round trip with what follows."""
    return create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT", hide_parameters=True)


def connect(engine: Engine) -> Connection:
    connection = engine.connect()
    try:
        send(connection, _SETTINGS)
    except BaseException:
        discard(connection)
        raise
    return connection


def driver_of(connection: Connection) -> psycopg.Connection[Any]:
    driver: Any = connection.connection.driver_connection
    return driver


def send(connection: Connection, statements: str) -> None:
    """Run statements of our own making in one round trip."""
    driver_of(connection).execute(statements.encode(), prepare=False)


def is_lost(connection: Connection, error: Exception) -> bool:
    """Whether the connection is of no more use. After a failover it may lead to a server that only reads."""
    demoted = isinstance(cause_of(error), psycopg.errors.ReadOnlySqlTransaction)
    return demoted or connection.invalidated or driver_of(connection).closed


def discard(connection: Connection) -> None:
    connection.invalidate()
    connection.close()


def cause_of(error: BaseException) -> BaseException:
    return error.orig if isinstance(error, DBAPIError) and error.orig else error


def reason_of(error: BaseException) -> str:
    return str(cause_of(error)).partition("\n")[0]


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
