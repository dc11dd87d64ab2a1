"""Partial indexes are declared for SQLite alone, since naming PostgreSQL's option would import its whole dialect."""

from __future__ import annotations

from typing import Any

from sqlalchemy.ext.compiler import compiles
from sqlalchemy.schema import CreateIndex


@compiles(CreateIndex, "postgresql")
def create_index(statement: CreateIndex, compiler: Any, **options: Any) -> str:
    declared = statement.element.dialect_options
    if (condition := declared["sqlite"]["where"]) is not None:
        declared["postgresql"]["where"] = condition
    return compiler.visit_create_index(statement, **options)
