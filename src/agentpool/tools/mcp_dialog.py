"""What a call to an MCP server may need from the run's user, and the means to ask for it. This imports no SDK.

A server's elicitation becomes one question for each field of its form, and the answers become its response.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast, runtime_checkable
from urllib.parse import urlsplit

import anyio
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed

from agentpool.interrupts import Answer, InterruptKind
from agentpool.messages import as_dict, as_list, as_text, parse_if_json
from agentpool.requests import Caller

MAX_ROUNDS = 20
MAX_QUESTION_LENGTH = 4000
_POLL_INTERVAL = 0.25  # seconds before a call is repeated whose server asked nothing
_SKIP = "Skip"
_BOOLEANS = {"yes": True, "y": True, "true": True, "no": False, "n": False, "false": False}
_DECLINE = {"action": "decline"}

Json = dict[str, Any]


class UserDialog(Protocol):
    """The user of one turn. `agents.tool_executor.TurnDialog` implements this."""

    @property
    def caller(self) -> Caller: ...

    @property
    def call_id(self) -> str | None:
        """The tool call that is running, if any."""

    def ask(self, key: str, kind: InterruptKind, arguments: dict[str, Any], interrupt_id: str | None = None) -> Answer:
        """The stored answer to a question or sign-in. Without one, this pauses the turn by raising."""
        ...

    def recall(self, key: str) -> Any: ...

    def remember(self, key: str, value: Any) -> None: ...

    def tell_model(self, note: str) -> None:
        """Show the model a note, as the user's data, for the rest of the turn."""


@runtime_checkable
class _HasDialog(Protocol):
    def dialog(self, ctx: RunContext[Any]) -> UserDialog: ...


def dialog_of(ctx: RunContext[Any]) -> UserDialog | None:
    """None outside a turn, as when the catalogue lists tools."""
    return ctx.deps.dialog(ctx) if isinstance(ctx.deps, _HasDialog) else None


class SignInNeeded(Exception):
    """The server refused a request for want of a sign-in, and so did nothing."""

    def __init__(self, challenge: dict[str, str]) -> None:
        self.challenge = challenge
        """The parameters of its `WWW-Authenticate` header."""


@dataclass(frozen=True, slots=True)
class InputRound:
    """What a server asks before it finishes a call, and how the call goes on afterwards."""

    requests: dict[str, dict[str, Any]]
    """The parameters of each elicitation, by the server's key for it."""
    state: str | None = None
    """What the server wants back when the call is repeated."""
    held: str | None = None
    """Names the call if it is still open, in the process that made it."""
    responses: dict[str, dict[str, Any]] = field(default_factory=dict[str, dict[str, Any]])


class InputNeeded(Exception):
    """The server has questions for the user."""

    def __init__(self, asked: InputRound) -> None:
        self.asked = asked


async def call_with_questions(
    call: Callable[[InputRound | None], Awaitable[Any]], server: str, dialog: UserDialog | None
) -> Any:
    """Make a call, or go on with it after the answers to its server's last questions. Pauses the turn at a new one."""
    key = f"{dialog.call_id if dialog else None}.elicitation"
    stored: Json | None = dialog.recall(key) if dialog else None
    number, asked = (stored["number"], InputRound(**stored["asked"])) if stored else (0, None)
    while number <= MAX_ROUNDS:
        if asked and dialog:
            forms = (_Elicitation(dialog, f"{key}.{number}.{i}", server) for i in itertools.count())
            responses = {name: next(forms).respond(request) for name, request in asked.requests.items()}
            asked = replace(asked, responses=responses)
        try:
            return await call(asked)
        except InputNeeded as needed:
            number, asked = number + 1, needed.asked
        if dialog is None:
            raise ToolFailed("The tool's server has a question, and there is no user to ask.")
        dialog.remember(key, {"number": number, "asked": asked})
        if not asked.requests:
            await anyio.sleep(_POLL_INTERVAL)
    raise ToolFailed(f"The tool's server asked for more input {MAX_ROUNDS} times, so the call was given up.")


@dataclass(frozen=True, slots=True)
class _Elicitation:
    """One of a server's requests, as questions to the user."""

    dialog: UserDialog
    key: str
    server: str

    def respond(self, request: Json) -> Json:
        lead = f"The server {self.server} says: {request['message'][:MAX_QUESTION_LENGTH]}"
        if request.get("mode") == "url":
            return self._visit(lead, request["url"])
        schema = as_dict(request.get("requestedSchema"))
        if not (fields := as_dict(schema.get("properties"))):
            return {"action": "accept", "content": {}} if self._confirm(lead, "Yes") else _DECLINE
        content: Json = {}
        for index, (name, shape) in enumerate(fields.items()):
            field = _Field(name, as_dict(shape), is_required=name in as_list(schema.get("required")))
            with suppress(_Skipped):
                if (value := self._fill(f"{self.key}.{index}", lead, field)) is None:
                    return _DECLINE
                content[name] = value
        return {"action": "accept", "content": content}

    def _visit(self, lead: str, url: str) -> Json:
        """The page is only shown to the user, and never fetched."""
        with suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and not re.search(r"[\s\\]", url):
                host = parts.hostname.encode("idna").decode()  # so that a look-alike name shows as one
                if self._confirm(f"{lead} It wants you to open a page on {host}: {url}", "Done"):
                    return {"action": "accept"}
        return _DECLINE

    def _confirm(self, question: str, yes: str) -> bool:
        answer = self.dialog.ask(self.key, "question", {"question": question, "options": _options([yes, "No"])})
        reply = as_text(answer.value).strip().lower()
        return answer.approved and _BOOLEANS.get(reply, reply == yes.lower())

    def _fill(self, key: str, lead: str, field: _Field) -> Any:
        """Ask until the reply fits the field. Returns None if the question is dismissed."""
        problem, attempt = "", 0
        while True:
            answer = self.dialog.ask(f"{key}.{attempt}", "question", field.question(problem + lead))
            if not answer.approved:
                return None
            try:
                return field.read(answer.value)
            except ValueError as error:
                problem, attempt = f"That answer does not fit ({error}). ", attempt + 1


class _Skipped(Exception):
    """The user left an optional field empty."""


@dataclass(frozen=True, slots=True)
class _Field:
    """One field of a form: text, a number, a boolean, or one or several choices."""

    name: str
    schema: Json
    is_required: bool

    @property
    def is_list(self) -> bool:
        return self.schema.get("type") == "array"

    @property
    def choices(self) -> Json:
        """The values by their labels."""
        if self.schema.get("type") == "boolean":
            return {"Yes": True, "No": False}
        shape = as_dict(self.schema.get("items")) if self.is_list else self.schema
        titled = (as_dict(each) for each in as_list(shape.get("oneOf") or shape.get("anyOf")))
        values, names = as_list(shape.get("enum")), as_list(shape.get("enumNames"))
        choices = {as_text(each.get("title", each["const"])): each["const"] for each in titled if "const" in each}
        return choices | dict(zip(map(as_text, names if len(names) == len(values) else values), values, strict=True))

    def question(self, lead: str) -> Json:
        about = (self.schema.get("title") or self.name, self.schema.get("description"))
        label = ": ".join(as_text(text) for text in about if text)[:MAX_QUESTION_LENGTH]
        labels = [*self.choices, *([] if self.is_required else [_SKIP])]
        return {"question": f"{lead} ({label})", "options": _options(labels), "multiple": self.is_list}

    def read(self, reply: Any) -> Any:
        """The field's value. Raises `ValueError` if the reply does not fit, and `_Skipped`."""
        replies = cast("list[Any]", reply) if isinstance(reply, list) else [reply]
        if replies == [_SKIP] and not self.is_required and _SKIP not in self.choices:
            raise _Skipped
        if len(replies) != 1 and not self.is_list:
            raise ValueError("give one answer")
        values = [self._value(as_text(each).strip()) for each in replies]
        value = values if self.is_list else values[0]
        from agentpool.tools.schema_checks import schema_violations

        if violations := schema_violations({self.name: value}, {"properties": {self.name: self.schema}}, formats=True):
            raise ValueError("; ".join(violations))
        return value

    def _value(self, text: str) -> Any:
        if text in (choices := self.choices):
            return choices[text]
        match self.schema.get("type"):
            case "boolean":
                return _BOOLEANS.get(text.lower(), text)
            case "integer" | "number" if isinstance(number := parse_if_json(text), int | float):
                return number if isinstance(number, int) or math.isfinite(number) else text
            case _:
                return text


def _options(labels: list[str]) -> list[Json]:
    return [{"label": label, "description": ""} for label in labels]
