"""What agents behind an HTTP address share, whichever protocol they speak.

What a remote agent waits for, as our approvals and questions. The journal keeps them across a restart.

The server of a remote agent: connections to it, and its failures in words that a caller may see.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal, Protocol, Self

import httpx2
from pydantic import BaseModel, TypeAdapter, ValidationError

from agentpool.adapters.turns import NOT_IN_A_NAME, edit_call, fail_open_calls, record_call
from agentpool.errors import FailureCode, RunError
from agentpool.ids import new_id
from agentpool.interrupts import Answer
from agentpool.manifest import A2aAgentConfig, AguiAgentConfig
from agentpool.messages import ChatMessage, ToolCall, ToolResult, as_json, as_text, well_formed
from agentpool.network import connection_problem
from agentpool.nodes.node import MessageNode, Suspended, Turn

_CLIENTS = {"a2a": "A2aClient", "agui": "AguiClient"}


class RemoteClient(Protocol):
    """The `client` module of a protocol's package has this class, made from the agent's name and its config."""

    async def answer(self, turn: Turn) -> ChatMessage[Any]:
        """Raises `RunError` or `Suspended`."""
        ...

    async def aclose(self) -> None: ...


class RemoteAgent(MessageNode[Any, Any]):
    """It loads its protocol's SDK and connects on first use, so a remote that is down does not hold up the pool."""

    def __init__(self, name: str, config: A2aAgentConfig | AguiAgentConfig) -> None:
        super().__init__(name, description=config.description, display_name=config.display_name)
        self.kind = config.type
        self._config = config
        self._client: RemoteClient | None = None

    async def process(self, turn: Turn) -> ChatMessage[Any]:
        if turn.options.output_schema or turn.options.required_tools:
            raise RunError(f"{self.name} is a remote agent: ask it for no schema and no tool.", "invalid_input")
        if self._client is None:  # in a thread, since the SDK takes long enough to stall other runs
            module = await asyncio.to_thread(import_module, f"agentpool.adapters.{self.kind}")
            self._client = self._client or getattr(module, _CLIENTS[self.kind])(self.name, self._config)
        assert self._client is not None
        try:
            reply = await self._client.answer(turn)
        except RunError:
            turn.transcript.finish_message(status="failed")
            fail_open_calls(turn.transcript)
            raise
        fail_open_calls(turn.transcript)
        return reply

    @asynccontextmanager
    async def lifespan(self) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            client, self._client = self._client, None
            if client:
                await client.aclose()


_OPEN = "questions"


class _Option(BaseModel):
    label: str
    description: str = ""


class _Choice(BaseModel):
    options: tuple[_Option, ...] = ()
    multiple: bool = False


@dataclass(frozen=True, slots=True)
class RemoteQuestion:
    id: str | None
    """The remote's, if it gave one."""
    kind: Literal["approval", "question"]
    message: str
    call: ToolCall
    made_up: bool = True
    """The remote has told of no such call, and will give no result. Clients expect one behind every interrupt."""
    schema: dict[str, Any] | None = None
    """Of the answer that the remote expects."""

    @classmethod
    def approval(cls, id: str, message: str, tool: str | None, arguments: dict[str, Any] | None) -> Self:
        call = new_call(tool, arguments or {}) if tool else new_call("confirm", {"message": message})
        return cls(id, "approval", well_formed(message), call)

    @classmethod
    def question(cls, id: str | None, message: str, choice: object = None) -> Self:
        try:
            offered = _Choice.model_validate(choice or {})
        except ValidationError:
            offered = _Choice()
        call = new_call("question", {"question": message, **offered.model_dump()})
        return cls(id, "question", well_formed(message), replace(call, kind="question"))


_QUESTIONS = TypeAdapter(list[RemoteQuestion])


def new_call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(new_id("call"), NOT_IN_A_NAME.sub("_", name)[:64] or "tool", as_json(arguments))


def pose(turn: Turn, questions: Sequence[RemoteQuestion]) -> None:
    for question in questions:
        if question.made_up:
            record_call(turn.transcript, question.call)
    turn.remember(_OPEN, questions)


def answers_in(turn: Turn) -> list[tuple[RemoteQuestion, Answer]]:
    """The questions that were last posed in this turn, with their answers.

    Raises:
        Suspended: Not all are answered yet.
    """
    questions = _QUESTIONS.validate_python(turn.recall(_OPEN) or [])
    asked = [(q, turn.ask(f"{q.call.id}.{q.id}", q.message, kind=q.kind, call=q.call)) for q in questions]
    answered = [(question, answer) for question, answer in asked if answer]
    if len(answered) < len(asked):
        raise Suspended
    return answered


def is_edit(question: RemoteQuestion, answer: Answer) -> bool:
    return question.kind == "approval" and answer.approved and answer.arguments not in (None, question.call.arguments)


def settle(turn: Turn, question: RemoteQuestion, answer: Answer) -> None:
    """Bring the transcript up to date with an answer that is about to be sent."""
    call = question.call
    if is_edit(question, answer):
        edit_call(turn.transcript, call.id, answer.arguments or {})
    if question.made_up:
        outcome = "success" if answer.approved else "rejected"
        turn.transcript.add_result(ToolResult(call.id, call.name, in_words(question, answer), outcome))


def in_words(question: RemoteQuestion, answer: Answer) -> str:
    if question.kind == "approval":
        return "Approved." if answer.approved else answer.refusal
    if answer.approved:
        return as_text(answer.value)
    return f"The question was dismissed without an answer. {answer.note or ''}".strip()


_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([\t -~]*[!-~])?)?")
_MAX_QUOTE = 500
_LINGER = 1
"""Seconds that a server gets to close a stream after its last event."""


class RemoteServer:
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
        self.http = httpx2.AsyncClient(headers=headers, timeout=timeout, limits=limits)

    def error(self, what: str, code: FailureCode = "model_misbehaved", words: str = "") -> RunError:
        """`words` are the remote's own."""
        quote = " ".join(well_formed(words).split())
        quote = quote if len(quote) <= _MAX_QUOTE else f"{quote[:_MAX_QUOTE].rpartition(' ')[0]} …"
        return RunError(f"{self._agent} {what.removesuffix('.')}{f': {quote}' if quote else '.'}", code)

    def silence(self) -> RunError:
        return self.error(f"was silent for {self.timeout:g} s", "timed_out")

    def cut(self, words: str = "") -> RunError:
        return self.error("cut its stream before it had finished", words=words)

    @contextmanager
    def explained(self, *wrappers: type[Exception]) -> Generator[None]:
        """Turn HTTP errors into `RunError`s, and likewise those of an SDK, which may wrap them."""
        try:
            yield
        except (httpx2.HTTPError, *wrappers) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> RunError:
        if problem := connection_problem(error):
            return self.error(f"cannot be reached at {self.url.netloc.decode()}", "model_unavailable", problem)
        match cause := error.__cause__ if isinstance(error.__cause__, httpx2.HTTPError) else error:
            case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
                reason = str(cause) or "the connection timed out"
                return self.error(f"cannot be reached at {self.url.netloc.decode()}", "model_unavailable", reason)
            case httpx2.TimeoutException():
                return self.silence()
            case httpx2.HTTPStatusError(response=response):
                status = response.status_code
                code = "model_unavailable" if status >= 500 else "model_refused"
                words = "" if "html" in response.headers.get("content-type", "") else response.text
                return self.error(
                    f"answered with HTTP {status}", "model_rate_limited" if status == 429 else code, words
                )
            case httpx2.NetworkError() | httpx2.RemoteProtocolError():
                return self.cut(str(cause))
            case _:
                return self.error("gave no usable answer", words=str(cause) or type(cause).__name__)


async def drain(stream: AsyncIterator[object]) -> None:
    """Read past the last event. A server may take a hang-up for a cancellation, and the connection can be reused."""
    with suppress(Exception):  # the answer is whole, so nothing that follows it can fail the turn
        async with asyncio.timeout(_LINGER):
            async for _ in stream:
                pass
