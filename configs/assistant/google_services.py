"""The calendar, mailbox and task list implemented with Google's client library."""

# pyright: reportMissingTypeStubs=false, reportUnknownMemberType=false, reportUnknownVariableType=false

import base64
import html
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime
from email import message_from_bytes, policy
from email.header import Header
from email.mime.text import MIMEText
from functools import cache
from pathlib import Path
from typing import Any, cast

from pydantic_ai.exceptions import ToolFailed
from services import Event, Mail, Page, Task

from agentpool.extras import install_advice

try:
    from google.auth.exceptions import RefreshError
    from google.oauth2.credentials import Credentials
    from google_auth_httplib2 import AuthorizedHttp
    from googleapiclient.discovery import build_from_document
    from googleapiclient.discovery_cache import get_static_doc
    from googleapiclient.errors import HttpError
    from googleapiclient.http import build_http
except ImportError as error:
    raise ImportError(f"this example {install_advice('assistant')}") from error

Json = dict[str, Any]

SCOPES = [f"https://www.googleapis.com/auth/{scope}" for scope in ("calendar.events", "gmail.modify", "tasks")]
MAX_MAIL_LENGTH = 20_000


def token_file() -> Path:
    return Path(os.environ.get("GOOGLE_TOKEN_FILE") or Path(__file__).parent / ".agentpool" / "google-token.json")


class GoogleCalendar:
    """The user's primary calendar."""

    def __init__(self) -> None:
        self._events = _api("calendar", "v3").events()

    def between(self, start: datetime, end: datetime) -> Page[Event]:
        span = {"timeMin": start.isoformat(), "timeMax": end.isoformat(), "timeZone": str(start.tzinfo)}
        found = _execute(self._events.list(calendarId="primary", singleEvents=True, orderBy="startTime", **span))
        return Page([_event(item) for item in found.get("items", ())], "nextPageToken" in found)

    def get(self, id: str) -> Event:
        return _event(_execute(self._events.get(calendarId="primary", eventId=id)))

    def create(self, title: str, start: datetime, end: datetime, location: str) -> Event:
        body = {"summary": title, "location": location, "start": _time(start), "end": _time(end)}
        return _event(_execute(self._events.insert(calendarId="primary", body=body)))

    def move(self, id: str, start: datetime, end: datetime) -> Event:
        body = {"start": _time(start), "end": _time(end)}
        return _event(_execute(self._events.patch(calendarId="primary", eventId=id, body=body)))

    def delete(self, id: str) -> None:
        _execute(self._events.delete(calendarId="primary", eventId=id))


class Gmail:
    def __init__(self) -> None:
        users = _api("gmail", "v1").users()
        self._messages, self._drafts = users.messages(), users.drafts()

    def search(self, phrase: str, sender: str, unread: bool, since: datetime | None, limit: int) -> Page[Mail]:
        terms = [
            phrase and _quoted(phrase),
            sender and f"from:{_quoted(sender)}",
            "is:unread" if unread else "",
            f"after:{int(since.timestamp())}" if since else "",
        ]
        found = _execute(self._messages.list(userId="me", q=" ".join(filter(None, terms)), maxResults=limit))
        with ThreadPoolExecutor(5) as threads:
            mails = list(threads.map(self._summary, [item["id"] for item in found.get("messages", ())]))
        return Page(mails, "nextPageToken" in found)

    def get(self, id: str) -> Mail:
        raw = _execute(self._messages.get(userId="me", id=id, format="raw"))["raw"]
        message = message_from_bytes(base64.urlsafe_b64decode(raw + "=="), policy=policy.default)
        body = message.get_body(("plain", "html"))
        text: str = "" if body is None else body.get_content()
        if len(text) > MAX_MAIL_LENGTH:
            text = f"{text[:MAX_MAIL_LENGTH]}\n[The rest is cut off.]"
        sender, subject, sent = (str(message.get(name, "")) for name in ("From", "Subject", "Date"))
        return Mail(id, sender, subject, sent, text)

    def draft(self, to: Sequence[str], subject: str, text: str) -> str:
        return _execute(self._drafts.create(userId="me", body={"message": _message(to, subject, text)}))["id"]

    def send(self, to: Sequence[str], subject: str, text: str) -> str:
        return _execute(self._messages.send(userId="me", body=_message(to, subject, text)))["id"]

    def trash(self, id: str) -> None:
        _execute(self._messages.trash(userId="me", id=id))

    def _summary(self, id: str) -> Mail:
        names = ["From", "Subject", "Date"]
        found = _execute(self._messages.get(userId="me", id=id, format="metadata", metadataHeaders=names))
        headers: Json = {header["name"].title(): header["value"] for header in found["payload"].get("headers", ())}
        sender, subject, sent = (headers.get(name, "") for name in names)
        return Mail(id, sender, subject, sent, html.unescape(found.get("snippet", "")))


class GoogleTasks:
    """The user's default list."""

    def __init__(self) -> None:
        self._tasks = _api("tasks", "v1").tasks()

    def unfinished(self) -> Page[Task]:
        found = _execute(self._tasks.list(tasklist="@default", showCompleted=False, maxResults=100))
        return Page([_task(item) for item in found.get("items", ())], "nextPageToken" in found)

    def get(self, id: str) -> Task:
        return _task(_execute(self._tasks.get(tasklist="@default", task=id)))

    def add(self, title: str, due: date | None, notes: str) -> Task:
        # Google keeps only the date, read in UTC. A local midnight would be the day before, east of Greenwich.
        body = {"title": title, "notes": notes} | ({"due": f"{due}T00:00:00Z"} if due else {})
        return _task(_execute(self._tasks.insert(tasklist="@default", body=body)))

    def complete(self, id: str) -> None:
        _execute(self._tasks.patch(tasklist="@default", task=id, body={"status": "completed"}))

    def delete(self, id: str) -> None:
        _execute(self._tasks.delete(tasklist="@default", task=id))


def _event(item: Json) -> Event:
    start, end = (item[edge].get("dateTime") or item[edge]["date"] for edge in ("start", "end"))
    return Event(item["id"], item.get("summary", ""), start, end, item.get("location", ""))


def _time(moment: datetime) -> Json:
    return {"dateTime": moment.isoformat(), "timeZone": str(moment.tzinfo)}


def _task(item: Json) -> Task:
    due = date.fromisoformat(item["due"][:10]) if "due" in item else None
    return Task(item["id"], item.get("title", ""), due, item.get("notes", ""))


def _quoted(text: str) -> str:
    """Gmail's search has no escape for a quotation mark, and ignores punctuation within a phrase."""
    return '"{}"'.format(" ".join(re.sub(r'["\\\u201c-\u201f\uff02]', " ", text).split()))


def _message(to: Sequence[str], subject: str, text: str) -> Json:
    message = MIMEText(text, "plain", "utf-8")
    message["To"] = ", ".join(to)
    # Always encoded, so that none of it is read as syntax.
    message["Subject"] = cast("str", Header(subject, "utf-8", header_name="Subject"))
    return {"raw": base64.urlsafe_b64encode(message.as_bytes()).decode()}


def _api(name: str, version: str) -> Any:
    return _build(name, version, os.environ.get("GOOGLE_API_URL"))


@cache
def _build(name: str, version: str, root: str | None) -> Any:
    document = json.loads(cast("str", get_static_doc(name, version)))
    if root:
        document["rootUrl"] = document["mtlsRootUrl"] = f"{root.rstrip('/')}/"
    return build_from_document(document, http=build_http())


@cache
def _credentials(saved: str) -> Credentials:
    fields = json.loads(saved)
    return Credentials(
        None, **{key: fields[key] for key in ("refresh_token", "token_uri", "client_id", "client_secret")}
    )


def _execute(request: Any) -> Json:
    http = build_http()  # one for each request, as threads cannot share it
    try:
        credentials = _credentials(token_file().read_text(encoding="utf-8"))
        retries = 2 if request.method == "GET" else 0
        return request.execute(http=AuthorizedHttp(credentials, http), num_retries=retries)
    except (FileNotFoundError, RefreshError) as error:
        raise ToolFailed("The user is not signed in to Google, and must run sign_in.py.") from error
    except HttpError as error:
        raise ToolFailed(f"Google answered {error.status_code}: {error.reason}") from error
    finally:
        http.close()
