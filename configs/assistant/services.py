"""The interfaces of the calendar, mailbox and task list. Methods may block, since they run in threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    more: bool = False


@dataclass(frozen=True)
class Event:
    id: str
    title: str
    start: str
    """ISO 8601. A date for an all-day event."""
    end: str
    location: str = ""


@dataclass(frozen=True)
class Mail:
    id: str
    sender: str
    subject: str
    date: str
    text: str
    """In search results, only a snippet."""


@dataclass(frozen=True)
class Task:
    id: str
    title: str
    due: date | None = None
    notes: str = ""


class Calendar(Protocol):
    def between(self, start: datetime, end: datetime) -> Page[Event]: ...
    def get(self, id: str) -> Event: ...
    def create(self, title: str, start: datetime, end: datetime, location: str) -> Event: ...
    def move(self, id: str, start: datetime, end: datetime) -> Event: ...
    def delete(self, id: str) -> None: ...


class Mailbox(Protocol):
    def search(self, phrase: str, sender: str, unread: bool, since: datetime | None, limit: int) -> Page[Mail]: ...
    def get(self, id: str) -> Mail: ...
    def draft(self, to: Sequence[str], subject: str, text: str) -> str: ...
    def send(self, to: Sequence[str], subject: str, text: str) -> str: ...
    def trash(self, id: str) -> None: ...


class Tasks(Protocol):
    def unfinished(self) -> Page[Task]: ...
    def get(self, id: str) -> Task: ...
    def add(self, title: str, due: date | None, notes: str) -> Task: ...
    def complete(self, id: str) -> None: ...
    def delete(self, id: str) -> None: ...
