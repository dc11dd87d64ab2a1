"""The assistant's tools. Arguments are checked before a service is called, and before anyone is asked to approve."""

import asyncio
import os
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from dates import parse_day, parse_moment
from google_services import Gmail, GoogleCalendar, GoogleTasks
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema
from pydantic_ai import ModelRetry, RunContext
from services import Calendar, Event, Mail, Mailbox, Page, Task, Tasks

from agentpool import AgentContext

Context = RunContext[AgentContext]

ZONE = ZoneInfo(os.environ["ASSISTANT_TIMEZONE"])


def _now() -> datetime:
    return datetime.now(ZONE)


def _day(text: object) -> date:
    return parse_day(str(text), _now())


def _moment(text: object) -> datetime:
    return parse_moment(str(text), _now())


def _fixed_moment(text: object) -> datetime:
    """Reject relative times: an approval may be answered days later, when "tomorrow" is another day."""
    moment = _moment(text)
    if moment != parse_moment(str(text), _now() + timedelta(days=8)):
        raise ValueError(f"The user must approve an exact time; write {moment.isoformat()}.")
    return moment


def _one_line(text: str) -> str:
    if "".join(text.splitlines()) != text:
        raise ValueError("It must be one line.")
    return text


_TEXT = WithJsonSchema({"type": "string"})
Day = Annotated[date, BeforeValidator(_day), _TEXT]
Moment = Annotated[datetime, BeforeValidator(_moment), _TEXT]
FixedMoment = Annotated[datetime, BeforeValidator(_fixed_moment), _TEXT]
Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", max_length=1024)]
Line = Annotated[str, Field(max_length=500), AfterValidator(_one_line)]
Title = Annotated[str, Field(min_length=1, max_length=500), AfterValidator(_one_line)]
Minutes = Annotated[int, Field(ge=1, le=14 * 24 * 60)]
Address = Annotated[str, Field(pattern=r"^[A-Za-z0-9._%+'-]+@[A-Za-z0-9-]+(\.[A-Za-z0-9-]+)+$", max_length=254)]
Recipients = Annotated[list[Address], Field(min_length=1, max_length=20)]


async def agenda(ctx: Context, day: Day | None = None) -> dict[str, Any]:
    """The time now, a day's events, the unfinished tasks and the unread mail.

    Args:
        day: Such as "tomorrow", "friday" or "2027-01-31". Default: today.
    """
    day = day or _now().date()
    reads = {
        "events": asyncio.to_thread(list_events, ctx, day),
        "tasks": asyncio.to_thread(list_tasks, ctx),
        "unread_mail": asyncio.to_thread(search_mail, ctx, unread=True),
    }
    results = await asyncio.gather(*reads.values(), return_exceptions=True)
    parts = (f"Could not be read: {result}" if isinstance(result, BaseException) else result for result in results)
    return {"now": f"{_now():%A %Y-%m-%d %H:%M} {ZONE}", "day": day, **dict(zip(reads, parts, strict=True))}


def list_events(ctx: Context, day: Day, days: Annotated[int, Field(ge=1, le=31)] = 1) -> Page[Event]:
    """The events of one day or several.

    Args:
        day: The first day, such as "today", "friday" or "2027-01-31".
        days: How many days.
    """
    return _calendar(ctx).between(_midnight(day), _midnight(day + timedelta(days)))


def create_event(ctx: Context, title: Title, start: Moment, minutes: Minutes = 60, location: Line = "") -> Event:
    """Put an event in the calendar. No one is invited.

    Args:
        start: Such as "tomorrow 2pm", "friday 14:30" or "2027-01-31 09:00", in the user's time zone.
        minutes: How long it lasts.
    """
    return _calendar(ctx).create(title, start, _add_elapsed(start, timedelta(minutes=minutes)), location)


def move_event(ctx: Context, id: Id, title: str, start: FixedMoment, minutes: Minutes | None = None) -> Event:
    """Give an event another time.

    Args:
        title: Its present title, for the user to see.
        start: Such as "2027-01-31 09:00", in the user's time zone.
        minutes: How long it lasts. Default: as long as before.
    """
    event = _calendar(ctx).get(id)
    _check_title(title, event.title)
    if "T" not in event.start:
        raise ModelRetry("That event takes whole days, and cannot be given a time.")
    before = datetime.fromisoformat(event.end) - datetime.fromisoformat(event.start)
    return _calendar(ctx).move(id, start, _add_elapsed(start, timedelta(minutes=minutes) if minutes else before))


def delete_event(ctx: Context, id: Id, title: str) -> str:
    """Delete an event.

    Args:
        title: Its title, for the user to see.
    """
    _check_title(title, _calendar(ctx).get(id).title)
    _calendar(ctx).delete(id)
    return "Deleted."


def search_mail(
    ctx: Context,
    phrase: Line = "",
    sender: Line = "",
    unread: bool = False,
    since: Day | None = None,
    limit: Annotated[int, Field(ge=1, le=25)] = 10,
) -> Page[Mail]:
    """Find mail.

    Args:
        phrase: A word or an exact phrase. There are no operators.
        sender: A name or an address.
        unread: Only mail that is unread.
        since: Such as "yesterday" or "2027-01-31".
    """
    return _mailbox(ctx).search(phrase, sender, unread, _midnight(since) if since else None, limit)


def read_mail(ctx: Context, id: Id) -> Mail:
    """The text of a mail."""
    return _mailbox(ctx).get(id)


def draft_mail(ctx: Context, to: Recipients, subject: Title, text: str) -> str:
    """Save a draft, and send nothing."""
    return f"Saved as draft {_mailbox(ctx).draft(to, subject, text)}."


def send_mail(ctx: Context, to: Recipients, subject: Title, text: str) -> str:
    """Send a mail in plain text."""
    return f"Sent as {_mailbox(ctx).send(to, subject, text)}."


def trash_mail(ctx: Context, id: Id, subject: str) -> str:
    """Move a mail to the trash.

    Args:
        subject: Its subject, for the user to see.
    """
    _check_title(subject, _mailbox(ctx).get(id).subject)
    _mailbox(ctx).trash(id)
    return "Moved to the trash."


def list_tasks(ctx: Context) -> Page[Task]:
    """The unfinished tasks."""
    return _tasks(ctx).unfinished()


def add_task(ctx: Context, title: Title, due: Day | None = None, notes: str = "") -> Task:
    """Add a task.

    Args:
        due: A day, with no time, such as "tomorrow", "friday" or "2027-01-31".
    """
    return _tasks(ctx).add(title, due, notes)


def complete_task(ctx: Context, id: Id) -> str:
    """Mark a task as done."""
    _tasks(ctx).complete(id)
    return "Done."


def delete_task(ctx: Context, id: Id, title: str) -> str:
    """Delete a task.

    Args:
        title: Its title, for the user to see.
    """
    _check_title(title, _tasks(ctx).get(id).title)
    _tasks(ctx).delete(id)
    return "Deleted."


def _check_title(approved: str, actual: str) -> None:
    """Check that the id has the title that the user approved, since an id alone means nothing to the user."""
    if approved.split() != actual.split():
        raise ModelRetry(f"Nothing was changed: that id belongs to {actual!r}, and not to {approved!r}.")


def _midnight(day: date) -> datetime:
    return datetime.combine(day, time(), ZONE)


def _add_elapsed(start: datetime, length: timedelta) -> datetime:
    return (start.astimezone(UTC) + length).astimezone(ZONE)


def _calendar(ctx: Context) -> Calendar:
    return getattr(ctx.deps.shared_deps, "calendar", None) or GoogleCalendar()


def _mailbox(ctx: Context) -> Mailbox:
    return getattr(ctx.deps.shared_deps, "mailbox", None) or Gmail()


def _tasks(ctx: Context) -> Tasks:
    return getattr(ctx.deps.shared_deps, "tasks", None) or GoogleTasks()
