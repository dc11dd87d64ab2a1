"""Log formatters that add the current run's fields to each line, and redact secrets."""

from __future__ import annotations

import json
import logging
import os
import re
import threading
from collections.abc import Generator, Iterable
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime

from agentpool.errors import shortened

run_fields: ContextVar[dict[str, str] | None] = ContextVar("run_fields", default=None)
"""Set in the task of a run, and so in the tasks and threads of its members and tools."""

_secrets: set[str] = set()


def register_secrets(secrets: Iterable[str]) -> None:
    """Keep these secrets out of logs and traces for the life of the process, also where they are escaped for JSON."""
    _secrets.update(form for secret in secrets for form in (secret, json.dumps(secret)[1:-1]))


def redact_secrets(text: str) -> str:
    if not _secrets:
        return text
    from agentpool.manifest import redact  # slow to import, and commands set up logging before they need it

    return redact(text, _secrets.copy(), everywhere=True)  # a copy, since another thread may register more


@contextmanager
def redacted_stderr() -> Generator[int]:
    """A descriptor for a child process's stderr. Its lines are redacted and copied to this process's stderr."""
    reader, writer = os.pipe()

    def copy() -> None:
        with os.fdopen(reader, "rb") as lines:
            while line := lines.readline(2**20):
                with suppress(OSError):
                    os.write(2, redact_secrets(line.decode(errors="replace")).encode())

    threading.Thread(target=copy, daemon=True).start()
    try:
        yield writer
    finally:
        os.close(writer)


class TextFormatter(logging.Formatter):
    """Time, level, message, and then `name=value` for each field."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_as_word(value)}" for name, value in _fields(record).items() if value is not None)
        return " ".join([super().formatMessage(record), *fields])

    def format(self, record: logging.LogRecord) -> str:
        return redact_secrets(shortened(super().format(record)))


class JsonFormatter(logging.Formatter):
    """One JSON object on each line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": redact_secrets(shortened(record.getMessage())),
            **{
                name: redact_secrets(value) if isinstance(value, str) else value
                for name, value in _fields(record).items()
            },
        }
        if record.exc_info:
            line["exception"] = redact_secrets(shortened(self.formatException(record.exc_info)))
        return json.dumps(line)


def _as_word(value: object) -> str:
    """Quote a value that could pass for further fields or lines, such as the name of an end user."""
    return str(value) if re.fullmatch(r"[\w.:@+-]+", str(value)) else json.dumps(str(value))


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {**(run_fields.get() or {}), **getattr(record, "run_summary", {})}
