"""The store on PostgreSQL. It needs the `postgres` extra, and is imported only for a URL that names it."""

from agentpool.store.postgres import indexes
from agentpool.store.postgres.database import PostgresDatabase

__all__ = ["PostgresDatabase", "indexes"]
