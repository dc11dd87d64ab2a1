"""Column types that are stored alike by every database."""

from __future__ import annotations

import json
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError
from sqlalchemy import BigInteger, ColumnElement, Dialect, Text, TypeDecorator, func

from agentpool.errors import InvalidRequest
from agentpool.messages import as_json, well_formed

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)


class TimestampColumn(TypeDecorator[datetime]):
    """Microseconds since 1970."""

    impl = BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> int | None:
        return None if value is None else (value - EPOCH) // MICROSECOND

    def process_result_value(self, value: int | None, dialect: Dialect) -> datetime | None:
        return None if value is None else EPOCH + value * MICROSECOND


class TextColumn(TypeDecorator[str]):
    """Text from a client, less the characters that a database refuses."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else well_formed(value).replace("\0", "\ufffd")


def ends_with(column: ColumnElement[str], ending: str) -> ColumnElement[bool]:
    """In this letter case, which LIKE ignores on SQLite."""
    return func.substr(column, func.length(column) - len(ending) + 1) == ending


class JsonColumn(TypeDecorator[Any]):
    """A value of the given Python type, as JSON text."""

    impl = Text
    cache_ok = True

    def __init__(self, shape: Any = Any) -> None:
        super().__init__()
        self.shape = shape

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.shape)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        if value is None:
            return None
        try:
            return self._adapter.dump_json(value).decode()
        except PydanticSerializationError:  # half a surrogate pair must not cost the whole save
            text = json.dumps(as_json(value), ensure_ascii=False)
        try:
            self.process_result_value(text, dialect)
        except ValidationError:
            raise InvalidRequest("The data cannot be stored: it is nested too deeply, or is not JSON.") from None
        return text

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        try:
            return self._adapter.validate_json(value)
        except ValidationError:  # pydantic writes deeper nesting than its own parser reads
            return self._adapter.validate_python(json.loads(value))
