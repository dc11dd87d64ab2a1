"""`RequestRecorder`, which stores each attempt at a model request with its run's next batch.

A request and a stored message are both split into *items*. Equal content gives an equal item from either, so the record
of a request needs only the digest of each item that is in a transcript.
"""

from __future__ import annotations

import json
from base64 import urlsafe_b64encode
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from typing import Any, Literal, Protocol, cast

from pydantic_ai import messages as ai
from pydantic_ai.exceptions import ModelServerError
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from agentpool.bus import RunLog
from agentpool.decoding import well_formed
from agentpool.errors import Failure, RunError
from agentpool.ids import new_id
from agentpool.manifest.variables import REDACTED, redact
from agentpool.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult, Usage, as_text, map_strings
from agentpool.models.failures import check_finish_reason, describe_failure
from agentpool.store.model_requests import ALL_SESSIONS, RequestRows, StoredRequest

DIGEST_LENGTH = 12
BLOCK_LENGTH = 64 * DIGEST_LENGTH

current_recorder: ContextVar[RequestRecorder | None] = ContextVar("current_recorder", default=None)

ItemRole = Literal["system", "user", "assistant", "tool"]
ItemType = Literal["text", "reasoning", "file", "tool_call", "tool_result", "other"]
Item = tuple[ItemRole, ItemType, str, str]
"""A role, a type, the name of a tool or file, and the content: JSON, unless it is text or reasoning."""


_FILES = ai.BinaryContent | ai.FileUrl


@dataclass(slots=True, kw_only=True)
class ProviderAttempt:
    """One exchange with a provider. `response` is as much as had arrived."""

    model: str
    messages: Sequence[ai.ModelMessage]
    settings: Mapping[str, Any]
    parameters: ModelRequestParameters
    response: ai.ModelResponse
    error: BaseException | None
    usage: Usage
    is_estimate: bool
    started_at: datetime
    ended_at: datetime
    has_unparsed_text: bool
    """Whether the transcript's draft has text that `response` lacks."""


class RecordedTranscript(Protocol):
    session_id: str
    node: str
    muted: bool

    @property
    def draft_parts(self) -> list[Part]: ...


class RequestRecorder:
    """Records the requests that are made inside its block. `stored` gives the messages that need no second copy.

    A failed or stopped attempt gives its caller no response, so its usage is passed to `count_usage` here.
    """

    def __init__(
        self,
        log: RunLog,
        transcript: RecordedTranscript,
        stored: Callable[[], Iterable[Message]],
        secrets: Collection[str],
        count_usage: Callable[[Usage], None],
    ) -> None:
        self.prompt_version: str | None = None
        self.shared_prompt: str | None = None
        """A system prompt that is the same for all callers."""
        self.shares_tools = False
        """Whether the tools are the same for all callers."""
        self._log = log
        self._transcript = transcript
        self._stored = stored
        self._secrets = secrets
        self._count_usage = count_usage
        self._is_open = True
        self._failures = 0
        self._answered: ProviderAttempt | None = None
        """Held until it is known which message its response becomes."""
        self._written: set[tuple[str, str]] = set()
        self._contents: dict[tuple[str, str], str] = {}

    def __enter__(self) -> None:
        self._token = current_recorder.set(self)

    def __exit__(self, *_: object) -> None:
        current_recorder.reset(self._token)
        self._finish_unused()
        # A connection that was opened in the block keeps its context, and must not keep the whole turn with it.
        self._is_open = False
        del self._transcript, self._stored, self._count_usage

    def add(self, attempt: ProviderAttempt) -> None:
        if not self._is_open:
            return
        self._finish_unused()
        self._answered = attempt
        if attempt.error is not None:
            self._finish_unused()
            return
        try:
            check_finish_reason(attempt.response, attempt.model)
        except ModelServerError as error:  # the user's own pydantic-ai agent still uses such a response
            attempt.error = error

    def finish_request(self, message: Message | None) -> None:
        """Store the last request. The caller has counted its response, which became this message or none."""
        attempt, self._answered = self._answered, None
        if attempt:
            self._store(attempt, message)

    def _finish_unused(self) -> None:
        attempt = self._answered
        self.finish_request(None)
        if attempt and attempt.error and attempt.usage.total_tokens and not self._log.closed:
            self._count_usage(attempt.usage)

    def _store(self, attempt: ProviderAttempt, message: Message | None) -> None:
        if self._log.closed:
            return
        error, parameters = attempt.error, attempt.parameters
        failure = self._failure(error) if isinstance(error, Exception) else None
        known = set(stored_items(self._stored()))
        sent = self._digests(sent_items(attempt.messages), known)
        in_blocks = len(sent) - len(sent) % BLOCK_LENGTH
        blocks = (sent[start : start + BLOCK_LENGTH] for start in range(0, in_blocks, BLOCK_LENGTH))
        received = [*sent_items([attempt.response])]
        if attempt.has_unparsed_text:
            received = [*stored_items(Message("assistant", (part,)) for part in self._transcript.draft_parts)]
        instructions, tools = _instructions(attempt), _tools(parameters)
        is_shared = instructions == self.shared_prompt
        request = StoredRequest(
            id=new_id("req"),
            session_id=self._transcript.session_id,
            node=self._transcript.node,
            model=attempt.model,
            attempt=self._failures + 1,
            status="failed" if failure else "cancelled" if error else "completed",
            error=failure,
            finish_reason=attempt.response.finish_reason,
            usage=attempt.usage,
            is_estimate=attempt.is_estimate,
            started_at=attempt.started_at,
            ended_at=attempt.ended_at,
            prompt_version=self.prompt_version,
            settings=json.loads(self._without_secrets(encoded(_settings(attempt)))) if attempt.settings else {},
            instructions=self._store_content(instructions, shared=is_shared) if instructions else None,
            tools=self._store_content(tools, shared=self.shares_tools) if tools else None,
            input_blocks=tuple(map(self._store_content, blocks)),
            input=sent[in_blocks:],
            # An approver's edit changes a stored call, so the model's own is kept here.
            output=self._digests(received, {item for item in received if item in known and item[1] != "tool_call"}),
            message_id=message and message.id,
        )
        self._failures = self._failures + 1 if failure else 0
        contents, self._contents = self._contents, {}
        self._log.changes.model_requests.append(RequestRows(self._log.run.id, request, contents))

    def _digests(self, items: Iterable[Item], known: Collection[Item]) -> str:
        """The items' digests. Those that are not `known` are stored, except for text that middleware has yet to see."""
        digests: list[str] = []
        for item in items:
            digests.append(digest := digest_of(*item))
            is_withheld = self._transcript.muted and item[0] == "assistant" and item[1] in ("text", "reasoning")
            if item not in known and not is_withheld:
                role, kind, name, content = item
                is_json = kind not in ("text", "reasoning")
                content = self._without_secrets(content) if is_json else content
                self._store_content([role, kind, name, content], digest=digest)
        return "".join(digests)

    def _store_content(self, value: Any, *, shared: bool = False, digest: str | None = None) -> str:
        """Store a value unless that has been done, and return its digest."""
        body = encoded(value)
        key = ALL_SESSIONS if shared else self._log.run.session_id, digest or digest_of(body)
        if key not in self._written:
            self._written.add(key)
            self._contents[key] = self._without_secrets(body)
        return key[1]

    def _without_secrets(self, body: str) -> str:
        if not any(encoded(secret)[1:-1] in body for secret in self._secrets):
            return body
        return encoded(map_strings(json.loads(body), lambda text: redact(text, self._secrets)))

    def _failure(self, error: Exception) -> Failure:
        failure = error.failure if isinstance(error, RunError) else describe_failure(error)
        failure = failure or Failure("model_misbehaved", f"The request ended with {type(error).__name__}.")
        return Failure(failure.code, well_formed(redact(failure.message, self._secrets, everywhere=True)))


def _instructions(attempt: ProviderAttempt) -> str:
    parts = attempt.parameters.instruction_parts or ()
    return "\n\n".join(part.content for part in parts)


def _tools(parameters: ModelRequestParameters) -> list[tuple[str, str | None, Any]]:
    """The name, description and schema of each tool, and of an answer that has a schema but no tool."""
    offered = (*parameters.declared_function_tools, *parameters.output_tools)
    tools: list[tuple[str, str | None, Any]] = [(t.name, t.description, t.parameters_json_schema) for t in offered]
    tools += [(tool.kind, "The provider runs this tool.", None) for tool in parameters.native_tools]
    if not parameters.output_tools and (output := parameters.output_object):
        tools.append((output.name or "answer", "The schema of the answer.", output.json_schema))
    return tools


def _settings(attempt: ProviderAttempt) -> dict[str, Any]:
    """Text in extra headers and in an extra body may be a credential, whatever its name."""
    return {
        name: map_strings(json.loads(encoded(value)), lambda _: REDACTED) if name.startswith("extra_") else value
        for name, value in attempt.settings.items()
    }


def digest_of(*texts: str) -> str:
    data = "\0".join(texts).encode(errors="replace")
    return urlsafe_b64encode(blake2b(data, digest_size=DIGEST_LENGTH * 3 // 4).digest()).decode()


def split_digests(joined: str) -> list[str]:
    return [joined[start : start + DIGEST_LENGTH] for start in range(0, len(joined), DIGEST_LENGTH)]


def encoded(value: Any) -> str:
    """Any value as JSON."""
    try:
        return to_json(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str).decode()
    except ValueError:  # a lone surrogate, or a cycle
        return as_text([value])[1:-1]


def sent_items(messages: Sequence[ai.ModelMessage]) -> Iterator[Item]:
    """The items of pydantic-ai's messages, in order."""
    for message in messages:
        for part in message.parts:
            match part:
                case ai.UserPromptPart(content=str(text)):
                    yield "user", "text", "", text
                case ai.TextPart():
                    yield "assistant", "text", "", part.content
                case ai.ToolCallPart():
                    yield "assistant", "tool_call", part.tool_name, encoded(part.args_as_dict())
                case ai.ToolReturnPart():
                    yield from _result_items(part)
                case ai.ThinkingPart():
                    yield "assistant", "reasoning", "", part.content
                case ai.UserPromptPart():
                    yield from (_prompt_item(content) for content in part.content)
                case ai.SystemPromptPart():
                    yield "system", "text", "", part.content
                case ai.FilePart():
                    yield _sent_file("assistant", part.content)
                case _:
                    role = "user" if message.kind == "request" else "assistant"
                    yield role, "other", part.part_kind, encoded(getattr(part, "content", getattr(part, "args", None)))


def stored_items(messages: Iterable[Message]) -> Iterator[Item]:
    """Every item that these messages can become, except files. A message's texts may be sent joined, or one by one."""
    for message in messages:
        role = message.role
        if len(message.parts) > 1:
            yield role, "text", "", message.text
        for part in message.parts:
            match part:
                case Text():
                    yield role, "text", "", part.text
                case ToolCall():
                    yield role, "tool_call", part.name, encoded(part.arguments)
                case ToolResult():
                    yield role, "tool_result", part.name, encoded(part.content)
                case Reasoning():
                    yield role, "reasoning", "", part.text
                case _:
                    pass


def _prompt_item(content: object) -> Item:
    if isinstance(content, str):
        return "user", "text", "", content
    return _sent_file("user", content) if isinstance(content, _FILES) else ("user", "other", "", encoded(content))


def _result_items(part: ai.ToolReturnPart) -> Iterator[Item]:
    content: Any = part.content
    if files := part.files:
        pieces = cast("list[Any]", content) if isinstance(content, list) else [content]
        others = [piece for piece in pieces if not isinstance(piece, _FILES)]
        content = others[0] if len(others) == 1 else others or ""
    yield "tool", "tool_result", part.tool_name, encoded(content)
    yield from (_sent_file("tool", file) for file in files if isinstance(file, _FILES))


def _sent_file(role: ItemRole, file: ai.BinaryContent | ai.FileUrl) -> Item:
    """The item describes the file, and does not hold it."""
    if isinstance(file, ai.BinaryContent):
        return role, "file", file.identifier, encoded({"media_type": file.media_type, "size": len(file.data)})
    return role, "file", type(file).__name__, encoded({"url": file.url})
