"""PostgreSQL connections: URLs, timeouts that detect a dead peer from either end, and LISTEN/NOTIFY."""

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
from sqlalchemy.exc import ArgumentError, DBAPIError, StatementError

from agentpool.errors import AgentPoolError, InvalidRequest, Unavailable
from agentpool.store.statements import cause_of

logger = logging.getLogger(__name__)

IDLE_TIMEOUT = 5
"""Seconds after which the server ends an idle transaction: a frozen replica must not keep its locks."""

PROBE_TIMEOUT = 3
"""Seconds for which a notification may take to come back through a pooler."""

CHANNEL = "agentpool"
ALL_TOPICS = "*"
MAX_PAYLOAD = 7000
LISTEN_TIMEOUT = 0.2
RECHECK_INTERVAL = 5
"""A notification may be lost, so all followers are woken this often, in seconds."""

BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ"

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
_SETTINGS = (
    f"SET idle_in_transaction_session_timeout = '{IDLE_TIMEOUT}s'; SET tcp_user_timeout = '{IDLE_TIMEOUT}s'; "
    # With the defaults, which suit spinning disks, a search reads a whole table on several cores instead of an index.
    "SET random_page_cost = 1.1; SET max_parallel_workers_per_gather = 0"
)


def parse_url(text: str) -> URL:
    """Parse SQLAlchemy's syntax or libpq's, which allows several hosts, or a socket's folder as the host."""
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


def display_url(url: URL) -> str:
    """The URL without its password, and without options other than the host and port."""
    where = "&".join(f"{key}={value}" for key in ("host", "port") for value in url.normalized_query.get(key, ()))
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True) + (where and f"?{where}")


def check_pooler(engine: Engine) -> None:
    """Raises `Unavailable` behind a pooler that does not keep a client on one server connection."""
    with engine.connect() as listening:
        driver = driver_of(listening)
        if listening.exec_driver_sql("SELECT pg_backend_pid()").scalar() == driver.info.backend_pid:
            return  # a pooler gives its clients made-up process ids
        channel = f"agentpool_{uuid.uuid4().hex}"
        send(listening, f"LISTEN {channel}")
        with engine.connect() as notifying:
            send(notifying, f"NOTIFY {channel}")
        received = list(driver.notifies(timeout=PROBE_TIMEOUT, stop_after=1))
        send(listening, f"UNLISTEN {channel}")
    if not received:
        raise Unavailable(
            "it is behind a connection pooler in transaction mode, such as PgBouncer, where LISTEN does not work. "
            "Connect to PostgreSQL directly, or set the pooler's pool_mode to session."
        )


def with_defaults(url: URL) -> URL:
    """The URL with the psycopg driver, and the default for each option that it does not set."""
    return url.set(drivername="postgresql+psycopg", query={**_DEFAULTS, **url.query})


def engine_for(url: URL) -> Engine:
    """An engine in autocommit mode, so that an explicit BEGIN can share a round trip with what follows it."""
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
    """Run statements in one round trip. They take no parameters, so they must hold no user's input."""
    driver_of(connection).execute(statements.encode(), prepare=False)


def is_lost(connection: Connection, error: Exception) -> bool:
    """Whether the connection is unusable. After a failover it may lead to a read-only server."""
    demoted = isinstance(cause_of(error), psycopg.errors.ReadOnlySqlTransaction)
    return demoted or connection.invalidated or driver_of(connection).closed


def discard(connection: Connection) -> None:
    connection.invalidate()
    connection.close()


def reason_of(error: BaseException) -> str:
    return str(cause_of(error)).partition("\n")[0]


def translate_error(error: Exception) -> Exception:
    """The error that a job's caller gets."""
    if isinstance(error, StatementError) and isinstance(error.orig, AgentPoolError):  # a column refused a value
        return error.orig
    match cause_of(error):
        case psycopg.DataError() | psycopg.errors.ProgramLimitExceeded():
            return InvalidRequest("A name or value is too long for the database, or has a character that it refuses.")
        case psycopg.Error() if not isinstance(cause_of(error), psycopg.IntegrityError):
            return Unavailable(f"The database failed: {reason_of(error)}.")
        case _:
            return error


def notify_statement(sender: str, topics: Collection[str]) -> str:
    """The statement that sends topics to the other replicas when its transaction commits."""
    payload = " ".join(topics)
    is_plain = payload.isascii() and payload.replace(" ", "").replace("_", "").isalnum()
    return f"NOTIFY {CHANNEL}, '{sender} {payload if is_plain and len(payload) < MAX_PAYLOAD else ALL_TOPICS}'"


class NotificationListener(threading.Thread):
    """Receives other replicas' topics on a connection of its own.

    It also runs the work of `Database.repeat`, such as the heartbeat, since this connection never waits for a lock.
    """

    def __init__(
        self,
        engine: Engine,
        own_id: str,
        on_topics: Callable[[list[str]], None],
        repeated: Callable[[], tuple[Callable[[Connection], object], float] | None],
    ) -> None:
        super().__init__(name="store-listener", daemon=True)
        self.busy_since: float | None = None
        """When the repeated work that is under way began."""
        self._engine = engine
        self._own_id = own_id
        self._on_topics = on_topics
        self._repeated = repeated
        self._closing = threading.Event()

    def close(self) -> None:
        self._closing.set()
        self.join(5 * LISTEN_TIMEOUT)  # it may be stuck on a server that does not answer

    def run(self) -> None:
        while not self._closing.is_set():
            try:
                connection = connect(self._engine)
                try:
                    self._listen(connection)
                finally:
                    self.busy_since = None
                    discard(connection)
            except FAILURES as error:
                logger.debug("Cannot listen to the database: %s", reason_of(error))
                self._closing.wait(LISTEN_TIMEOUT)

    def _listen(self, connection: Connection) -> None:
        send(connection, f"LISTEN {CHANNEL}")
        next_recheck = next_repeat = 0.0
        while not self._closing.is_set():
            if (repeated := self._repeated()) and time.monotonic() >= next_repeat:
                next_repeat = time.monotonic() + repeated[1]
                self.busy_since = time.monotonic()
                send(connection, "BEGIN")
                repeated[0](connection)
                connection.commit()
                self.busy_since = None
            if time.monotonic() >= next_recheck:
                next_recheck = time.monotonic() + RECHECK_INTERVAL
                self._on_topics([ALL_TOPICS])
            for received in driver_of(connection).notifies(timeout=LISTEN_TIMEOUT):
                sender, *topics = received.payload.split(" ")
                if sender != self._own_id:
                    self._on_topics(topics)
