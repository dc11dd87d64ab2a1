"""Connections that notice a dead peer, from either end."""

from __future__ import annotations

from typing import Any

import psycopg
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

IDLE_TIMEOUT = 5
"""Seconds after which the server ends a transaction that stands still: a frozen replica must not keep its locks."""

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
