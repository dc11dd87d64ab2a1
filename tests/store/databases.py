"""A database of either kind, with direct SQL access that bypasses the pool."""

import sqlite3
from contextlib import closing
from pathlib import Path

from agentpool.store.location import database_at
from tests.support.postgres import query


def sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


class Store:
    def __init__(self, url, path=None):
        self.url, self.path = url, path

    def sql(self, statement):
        return sql(self.path, statement) if self.path else query(self.url, statement)

    def open(self):
        return database_at(self.url, Path())

    def refuse_inserts(self, table, when="1 = 1", *, as_if_full=False):
        """Fail inserts until `allow_inserts`, as a constraint would or as a full disk would."""
        if self.path:
            failure = "abs(-9223372036854775808)" if as_if_full else "raise(ABORT, 'no')"
            action = f"BEGIN SELECT {failure}; END"
        else:
            failure = "disk_full" if as_if_full else "check_violation"
            self.sql(f"CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE {failure}; END' LANGUAGE plpgsql")
            action = "EXECUTE FUNCTION refuse()"
        self.sql(f"CREATE TRIGGER refusal BEFORE INSERT ON {table} FOR EACH ROW WHEN ({when}) {action}")

    def allow_inserts(self):
        self.sql("DROP TRIGGER refusal" if self.path else "DROP FUNCTION refuse CASCADE")

    def layout(self):
        """Every table's columns, constraints and indexes. The order of columns is left out: a new one comes last."""
        if self.path:
            tables = "FROM sqlite_master AS t, pragma_{}(t.name) AS p{} WHERE t.type = 'table'"
            indexed = tables.format("index_list", ", pragma_index_info(p.name) AS c")
            queries = [
                f'SELECT t.name, p.name, p.type, p."notnull", p.dflt_value, p.pk {tables.format("table_info", "")}',
                f'SELECT t.name, p."from", p."table", p."to", p.on_delete {tables.format("foreign_key_list", "")}',
                f'SELECT t.name, p.origin, p."unique", c.seqno, c.name {indexed}',
                "SELECT sql FROM sqlite_master WHERE type = 'index'",
                "SELECT name FROM sqlite_master WHERE sql LIKE '%AUTOINCREMENT%'",
            ]
        else:
            columns = "table_name, column_name, data_type, is_nullable, column_default FROM information_schema.columns"
            constraints = "conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint"
            queries = [
                f"SELECT {columns} WHERE table_schema = 'public'",
                f"SELECT {constraints} WHERE connamespace = 'public'::regnamespace",
                "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' AND tablename !~ '_version$'",
            ]
        return [set(self.sql(each)) for each in queries]
