"""The store is the truth.

`Database` runs transactions. The other modules are plain functions over a connection, one module for each
table, which callers combine inside a transaction of their own.
"""

from agentpool.store.database import Database
from agentpool.store.records import Cursor, Page, Run, RunStatus, Session

__all__ = ["Cursor", "Database", "Page", "Run", "RunStatus", "Session"]
