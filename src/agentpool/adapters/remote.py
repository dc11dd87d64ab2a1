"""What the A2A and AG-UI clients share: the HTTP connection with its errors, and the remote agent's interrupts."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Generator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError

from agentpool.adapters.turns import (
    INVALID_IN_TOOL_NAME,
    edits_arguments,
    record_answer,
    record_call,
    update_arguments,
)
from agentpool.errors import FailureCode, RunError
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.messages import ToolCall, as_json
from agentpool.network import connection_problem
from agentpool.nodes.node import Turn
from agentpool.nodes.turn import Suspended
from agentpool.response_limits import limit_response

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([\t -~]*[!-~])?)?")
_MAX_DETAIL_LENGTH = 500
_DRAIN_TIMEOUT = 1
"""Seconds that a server gets to close a stream after its last event."""
_INTERRUPTS_KEY = "questions"


class RemoteServer:
    """The HTTP client for a remote agent's server. It words the server's failures so that a caller may see them."""

    def __init__(self, agent: str, url: str, headers: Mapping[str, str], timeout: float) -> None:
        """Raises `RunError` for a header that cannot be sent. The HTTP library's own error would quote its value."""
        self.url = httpx2.URL(url)
        self.timeout = timeout
        self._agent = agent
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                problem = f"cannot be sent the header {name!r}. Use ASCII, on one line, with no space at either end."
                raise self.error(problem, "misconfigured")
        # Each turn holds a connection for as long as it lasts, and a cancellation must never queue behind them.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20, keepalive_expiry=2)
        self.http = httpx2.AsyncClient(
            headers=headers, timeout=timeout, limits=limits, event_hooks={"response": [limit_response]}
        )

    def error(self, problem: str, code: FailureCode = "model_misbehaved", detail: str = "") -> RunError:
        """The error `{agent} {problem}: {detail}`. The detail is the server's own text, and is shortened."""
        detail = " ".join(detail.split())
        if len(detail) > _MAX_DETAIL_LENGTH:
            detail = f"{detail[:_MAX_DETAIL_LENGTH].rpartition(' ')[0]} …"
        return RunError(f"{self._agent} {problem.removesuffix('.')}{f': {detail}' if detail else '.'}", code)

    def timeout_error(self) -> RunError:
        return self.error(f"was silent for {self.timeout:g} s", "timed_out")

    def truncation_error(self, detail: str = "") -> RunError:
        return self.error("cut its stream before it had finished", detail=detail)

    @contextmanager
    def translating_errors(self, *sdk_errors: type[Exception]) -> Generator[None]:
        """Turn HTTP errors, and the SDK's errors that may wrap them, into `RunError`s."""
        try:
            yield
        except (httpx2.HTTPError, *sdk_errors) as error:
            raise self._translate(error) from error

    def _translate(self, error: Exception) -> RunError:
        unreachable = f"cannot be reached at {self.url.netloc.decode()}"
        if problem := connection_problem(error):
            return self.error(unreachable, "model_unavailable", problem)
        match cause := error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error:
            case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
                return self.error(unreachable, "model_unavailable", str(cause) or "the connection timed out")
            case httpx2.TimeoutException():
                return self.timeout_error()
            case httpx2.HTTPStatusError(response=response):
                status = response.status_code
                code = "model_unavailable" if status >= 500 else "model_refused"
                body = "" if "html" in response.headers.get("content-type", "") else response.text
                return self.error(f"answered with HTTP {status}", "model_rate_limited" if status == 429 else code, body)
            case httpx2.NetworkError() | httpx2.RemoteProtocolError():
                return self.truncation_error(str(cause))
            case _:
                return self.error("gave no usable answer", detail=str(cause) or type(cause).__name__)


async def drain(stream: AsyncIterator[object]) -> None:
    """Read a stream to its end, so the connection is reused and the server does not take a hang-up for a cancel."""
    with suppress(Exception):  # the answer is complete, so nothing after it may fail the turn
        async with asyncio.timeout(_DRAIN_TIMEOUT):
            async for _ in stream:
                pass


class _Option(BaseModel):
    label: str
    description: str = ""


class _Choices(BaseModel):
    options: tuple[_Option, ...] = ()
    multiple: bool = False


@dataclass(frozen=True, slots=True)
class RemoteInterrupt:
    """An approval or a question that a remote agent waits for. It is journaled, so keep the field names."""

    id: str | None
    """The remote agent's id for the interrupt, if it gave one."""
    kind: Literal["approval", "question"]
    message: str
    call: ToolCall
    made_up: bool = True
    """The call is a placeholder, since clients expect one for every interrupt. The agent will send no result for it."""
    schema: dict[str, Any] | None = None
    """The JSON Schema of the answer that the agent expects."""

    @classmethod
    def approval(cls, id: str, message: str, tool: str | None = None, arguments: dict[str, Any] | None = None) -> Self:
        call = new_call(tool, arguments or {}) if tool else new_call("confirm", {"message": message})
        return cls(id, "approval", message, call)

    @classmethod
    def question(cls, id: str | None, message: str, choices: object = None) -> Self:
        try:
            offered = _Choices.model_validate(choices or {})
        except ValidationError:
            offered = _Choices()
        call = new_call("question", {"question": message, **offered.model_dump()})
        return cls(id, "question", message, replace(call, kind="question"))

    def edited_arguments(self, answer: Answer) -> dict[str, Any] | None:
        """The call's new arguments, if the answer is an approval that changes them."""
        return answer.arguments if self.kind == "approval" and edits_arguments(answer, self.call) else None


AnsweredInterrupts = list[tuple[RemoteInterrupt, Answer]]

_INTERRUPTS = TypeAdapter(list[RemoteInterrupt])


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    """A remote agent's tool call, with a new id and a name that any model accepts."""
    return ToolCall(new_id("call"), INVALID_IN_TOOL_NAME.sub("_", name)[:64] or "tool", as_json(arguments))


def record_interrupts(turn: Turn, interrupts: Sequence[RemoteInterrupt]) -> None:
    """Journal what the agent now waits for. `require_answers` then asks the user."""
    for interrupt in interrupts:
        if interrupt.made_up:
            record_call(turn.transcript, interrupt.call)
    turn.remember(_INTERRUPTS_KEY, interrupts)


def require_answers(turn: Turn) -> AnsweredInterrupts:
    """The interrupts that this turn last recorded, with their answers. Raises `Suspended` until all are answered."""
    interrupts = _INTERRUPTS.validate_python(turn.recall(_INTERRUPTS_KEY) or [])
    asked = [(i, turn.ask(f"{i.call.id}.{i.id}", i.message, kind=i.kind, call=i.call)) for i in interrupts]
    answered = [(interrupt, answer) for interrupt, answer in asked if answer]
    if len(answered) < len(asked):
        raise Suspended
    return answered


def record_answers(turn: Turn, answered: AnsweredInterrupts) -> None:
    """Update the transcript with answers that are about to be sent."""
    for interrupt, answer in answered:
        if (arguments := interrupt.edited_arguments(answer)) is not None:
            update_arguments(turn.transcript, interrupt.call.id, arguments)
        if interrupt.made_up:
            record_answer(turn.transcript, interrupt.call, answer)
