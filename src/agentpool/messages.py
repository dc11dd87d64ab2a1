"""The messages of a transcript with their parts, and `ChatMessage`, the value that passes between nodes.

These classes are also the stored format. A field may be added, with a default; none may be renamed or removed.
"""

from __future__ import annotations

import hashlib
import json
import mimetypes
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self, TypeVar, cast

from pydantic import ConfigDict, Discriminator, field_serializer, with_config
from pydantic_core import to_jsonable_python

from agentpool.decoding import repair_fields, well_formed
from agentpool.errors import Failure
from agentpool.ids import new_id

T = TypeVar("T", covariant=True)

Native = dict[str, Any] | None
"""Data that a provider needs back unchanged, such as a signature. Clients never see it."""

Outcome = Literal["success", "failed", "rejected"]
ToolKind = Literal["read", "edit", "search", "execute", "fetch", "plan", "question", "delegate", "other"]
MessageStatus = Literal["complete", "cancelled", "failed"]
StopReason = Literal["finished", "max_tokens", "refusal", "client_calls"]

UNKNOWN_TYPE = "application/octet-stream"

MAX_FILE_NAME = 200
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,127}/[\w.+-]{1,127}(; ?charset=[\w-]{1,40})?", re.ASCII)

RECAP_ID = "recap"
"""The id of the message that presents a summary to the model."""

HANDOFF_TOOL = "handoff"

# Keys of `Message.native` that the pool itself sets.
HANDOFFS = "handoffs"
REPLACED_CALLS = "replaced_calls"
IDEMPOTENT = "idempotent"
"""True on a tool's result if running the tool again would do no harm."""


def now() -> datetime:
    return datetime.now(UTC)


def as_json(value: Any) -> Any:
    """Convert any value to plain JSON data that can be stored and sent."""
    if isinstance(value, str):
        return well_formed(value)
    try:
        data = to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
    except ValueError:  # a cycle, or a key with a lone surrogate
        return well_formed(str(value))
    return json.loads(well_formed(json.dumps(data, ensure_ascii=False)), parse_constant=str)


def as_text(value: Any) -> str:
    """Return text unchanged, and encode anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(as_json(value), ensure_ascii=False)


def as_dict(value: object) -> dict[str, Any]:
    """Return a dict unchanged, and an empty one for anything else."""
    return cast("dict[str, Any]", value) if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    """Return a list unchanged, and an empty one for anything else."""
    return cast("list[Any]", value) if isinstance(value, list) else []


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """JSON data with each string value changed."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in cast("dict[str, Any]", value).items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in cast("list[Any]", value)]
    return change(value) if isinstance(value, str) else value


def parse_if_json(value: Any) -> Any:
    """Decode text that is JSON, and return anything else unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


@dataclass(frozen=True, slots=True)
class Usage:
    """What model requests consumed. `cost` is in US dollars, and None unless that of every request is known."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def _is_unpriced(self) -> bool:
        return self.cost is None and self.requests > 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            None if self._is_unpriced or other._is_unpriced else _add_costs(self.cost, other.cost),
        )

    def __sub__(self, earlier: Usage) -> Usage:
        return Usage(
            self.requests - earlier.requests,
            self.input_tokens - earlier.input_tokens,
            self.output_tokens - earlier.output_tokens,
            self.cached_tokens - earlier.cached_tokens,
            self.reasoning_tokens - earlier.reasoning_tokens,
            None if self.cost is None else self.cost - (earlier.cost or 0),
        )


def _add_costs(first: float | None, second: float | None) -> float | None:
    return second if first is None else first + (second or 0)


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    native: Native = None
    type: Literal["text"] = "text"


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str
    native: Native = None
    type: Literal["reasoning"] = "reasoning"


@with_config(ConfigDict(ser_json_bytes="base64", val_json_bytes="base64"))
@dataclass(frozen=True, slots=True)
class File:
    """An image, a recording or a document, given by its `data` or by its `url`.

    A file that a tool or an agent gave has an `id`. Its data is stored once, apart from the messages that hold it.
    """

    media_type: str
    data: bytes | None = None
    url: str | None = None
    name: str | None = None
    type: Literal["file"] = "file"
    id: str | None = None
    """Names the stored file, which `GET /files/{id}` serves."""
    size: int | None = None
    """The size of the stored file, in bytes."""

    def __post_init__(self) -> None:
        repair_fields(self, "name")
        data: object = self.data
        if isinstance(data, str | bytearray | memoryview):  # pyright: ignore[reportUnnecessaryIsInstance]
            object.__setattr__(self, "data", well_formed(data).encode() if isinstance(data, str) else bytes(data))
        if self.id and self.data is not None and self.id != self._content_id():  # an edited copy is another file
            object.__setattr__(self, "id", None)
            object.__setattr__(self, "size", None)

    @classmethod
    def from_path(cls, path: str | PathLike[str]) -> Self:
        """Read a file. Its extension gives the media type."""
        path = Path(path)
        return cls(mimetypes.guess_type(path)[0] or UNKNOWN_TYPE, path.read_bytes(), name=path.name)

    def identified(self) -> File:
        """The file as it is stored: with an id, a valid media type, and a name that is safe to save it under."""
        if self.id or self.data is None:
            return self
        media_type = self.media_type if _MEDIA_TYPE.fullmatch(self.media_type) else UNKNOWN_TYPE
        base = re.split(r"[/\\]", self.name or "")[-1]
        name = "".join(filter(str.isprintable, base))[-MAX_FILE_NAME:].strip(". ")
        extension = mimetypes.guess_extension(media_type.partition(";")[0]) or ""
        file = File(media_type, self.data, name=name or f"file{extension}", size=len(self.data))
        object.__setattr__(file, "id", file._content_id())
        return file

    def without_data(self) -> File:
        """A stored file as clients are told of it. Any other file is returned whole."""
        return replace(self, data=None) if self.id else self

    def _content_id(self) -> str:
        digest = hashlib.sha256(json.dumps([self.name, self.media_type]).encode())
        digest.update(self.data or b"")
        return f"file_{digest.hexdigest()[:32]}"

    @field_serializer("data")
    def _data_unless_stored(self, data: bytes | None) -> bytes | None:
        return None if self.id else data


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request for a tool. `id` is unique even where the provider's is not."""

    id: str
    name: str
    arguments: dict[str, Any]
    native: Native = None
    kind: ToolKind = "other"
    paths: tuple[str, ...] = ()
    """The absolute paths that the call names. They are unchecked, so the call may still be refused."""
    type: Literal["tool_call"] = "tool_call"


@dataclass(frozen=True, slots=True)
class FileChange:
    """A file's whole text before and after. `path` is absolute, and `old` is None for a new file."""

    path: str
    old: str | None
    new: str

    def __post_init__(self) -> None:
        repair_fields(self, "path", "old", "new")


@dataclass(frozen=True, slots=True)
class Passage:
    """A part of a document, as a search of a knowledge base found it."""

    text: str
    source: str
    """The file's path from the manifest's folder."""
    page: int | None
    """Only a PDF has pages. The first is 1."""
    score: float
    section: str | None
    """The headings above the passage."""
    base: str

    @property
    def citation(self) -> str:
        place = f"page {self.page}" if self.page else self.section
        return f"{self.source}, {place}" if place else self.source


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    name: str
    content: Any
    outcome: Outcome = "success"
    files: tuple[File, ...] = ()
    changes: tuple[FileChange, ...] = ()
    """The files that the tool changed. Clients see this and `exit_code`; the model does not."""
    exit_code: int | None = None
    sources: tuple[Passage, ...] = ()
    """The passages that a search found, for clients to show."""
    type: Literal["tool_result"] = "tool_result"

    def __post_init__(self) -> None:
        repair_fields(self, "content")

    def map_files(self, change: Callable[[File], File]) -> ToolResult:
        return replace(self, files=tuple(map(change, self.files))) if self.files else self


@dataclass(frozen=True, slots=True)
class ProviderPart:
    """A part that only its provider understands, such as a search that it ran itself."""

    native: dict[str, Any]
    type: Literal["opaque"] = "opaque"


Part = Annotated[Text | Reasoning | File | ToolCall | ToolResult | ProviderPart, Discriminator("type")]


@dataclass(frozen=True, slots=True)
class Message:
    """One entry of a session's transcript. `node` names who wrote it, and is None for what a client sent."""

    role: Literal["user", "assistant", "tool"]
    parts: tuple[Part, ...]
    id: str = field(default_factory=lambda: new_id("msg"))
    run_id: str | None = None
    node: str | None = None
    status: MessageStatus = "complete"
    model: str | None = None
    usage: Usage | None = None
    created_at: datetime = field(default_factory=now)
    native: Native = None
    summarizes: str | None = None
    """Set on a summary: the id of the last message that it replaces."""
    replaced: bool = False
    """Whether an edit or a regenerate has taken the message out of the conversation."""
    source_run_id: str | None = None
    """On a message that a fork copied, the run that it belongs to in the original session."""

    @classmethod
    def user(cls, *content: str | File) -> Self:
        return cls("user", tuple(Text(well_formed(item)) if isinstance(item, str) else item for item in content))

    @property
    def text(self) -> str:
        # A user's parts are separate blocks; a model's are one text that was streamed in pieces.
        separator = "\n\n" if self.role == "user" else ""
        return separator.join([part.text for part in self.parts if isinstance(part, Text)])

    def forked(self) -> Message:
        """The copy that a fork gets."""
        return replace(self, run_id=None, source_run_id=self.run_id or self.source_run_id)

    def rewritten_as(self, content: ChatMessage[Any]) -> Message:
        """A user's message with another text and other files, as middleware or a debugger gives them."""
        return replace(self, parts=Message.user(content.text, *content.files).parts)

    @property
    def is_answer(self) -> bool:
        """Whether this is a complete response that calls no tool, and so ends its turn."""
        return self.role == "assistant" and self.status == "complete" and not self.calls

    @property
    def is_hidden(self) -> bool:
        """Whether only models see this message: it is an automatic summary, or a note about replaced turns."""
        return self.node is None and (self.summarizes is not None or bool(self.replaced_calls))

    @property
    def replaced_calls(self) -> Sequence[dict[str, Any]]:
        """On a note about replaced turns, their tool calls whose effects remain."""
        return self.native.get(REPLACED_CALLS, ()) if self.native else ()

    @property
    def handoffs(self) -> dict[str, str] | None:
        """On the last message before a handoff, the node that answers for each agent from then on."""
        return self.native.get(HANDOFFS) if self.native else None

    @property
    def files(self) -> tuple[File, ...]:
        return tuple([part for part in self.parts if isinstance(part, File)])

    @property
    def all_files(self) -> list[File]:
        """The message's own files, and those of its tools' results."""
        return [*self.files, *(file for result in self.results for file in result.files)]

    def map_files(self, change: Callable[[File], File]) -> Message:
        """The message with `change` applied to `all_files`."""
        if not self.all_files:
            return self
        parts = (
            change(p) if isinstance(p, File) else p.map_files(change) if isinstance(p, ToolResult) else p
            for p in self.parts
        )
        return replace(self, parts=tuple(parts))

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolCall)])

    @property
    def results(self) -> tuple[ToolResult, ...]:
        return tuple([part for part in self.parts if isinstance(part, ToolResult)])


def since_summary(messages: Sequence[Message]) -> Sequence[Message]:
    """The messages that a model is shown: the last summary, and then the messages that it does not replace."""
    if not (summary := next((message for message in reversed(messages) if message.summarizes), None)):
        return messages
    start = next((index + 1 for index, message in enumerate(messages) if message.id == summary.summarizes), 0)
    text = Text(f"A summary of the conversation so far:\n\n{summary.text}")
    recap = Message("user", (text,), RECAP_ID, created_at=summary.created_at)
    return [recap, *(message for message in messages[start:] if not message.summarizes)]


def as_history(stored: Sequence[Message], latest_run: str | None = None) -> list[Message]:
    """Stored messages as a run is shown them: turn by turn, and without the user's messages that failed."""
    return in_turn_order([m for m in stored if m.role != "user" or m.status != "failed"], latest_run)


def in_turn_order(messages: Sequence[Message], latest_run: str | None = None) -> list[Message]:
    """The messages with those of each run together, in the place of its last, and those of `latest_run` at the end.

    That differs from the stored order if a run went on after later messages, as it does after someone else's approval.
    """
    ends = {message.run_id: index for index, message in enumerate(messages)} | {latest_run: len(messages)}
    places = [ends[message.run_id] if message.run_id else index for index, message in enumerate(messages)]
    if (order := sorted(range(len(messages)), key=places.__getitem__)) == list(range(len(messages))):
        return list(messages)
    indexes = {message.id: index for index, message in enumerate(messages)}

    def moved(index: int) -> Message:
        """A summary cannot replace a turn that now follows it, so it ends with the message before that turn."""
        if (end := indexes.get(messages[index].summarizes or "")) is None:
            return messages[index]
        earlier = (messages[before].id for before in range(end, -1, -1) if places[before] <= places[index])
        return replace(messages[index], summarizes=next(earlier, RECAP_ID))

    return [moved(index) for index in order]


@dataclass(frozen=True, slots=True)
class ChatMessage(Generic[T]):
    """A node's input or answer."""

    content: T
    """Text, or the structured output of a node that has an output type."""
    name: str | None = None
    """The node that answered."""
    files: tuple[File, ...] = ()
    """In an answer, the files that the node, its tools and its members gave."""
    session_id: str | None = None
    run_id: str | None = None
    usage: Usage = Usage()
    stop_reason: StopReason = "finished"
    client_calls: tuple[ToolCall, ...] = ()
    """Calls to the client's own tools. Their results are the next run's input."""
    error: Failure | None = None
    """Set on the message of a member that failed, in a team that continues after failures."""

    @property
    def text(self) -> str:
        return as_text(self.content)

    @property
    def all_files(self) -> list[File]:
        """The files, with those in the messages of a team's members."""
        return list(self.files)

    def map_files(self, change: Callable[[File], File]) -> Self:
        """The message with `change` applied to `all_files`."""
        return replace(self, files=tuple(map(change, self.files))) if self.files else self


@dataclass(frozen=True, slots=True, kw_only=True)
class TeamRun(ChatMessage[Any]):
    """A team's answer, with each member's message in the order in which the members were declared."""

    messages: tuple[Reply, ...]

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *(file for message in self.messages for file in message.all_files)]

    def map_files(self, change: Callable[[File], File]) -> Self:
        messages = tuple(message.map_files(change) for message in self.messages)
        return replace(self, files=tuple(map(change, self.files)), messages=messages)


Reply = TeamRun | ChatMessage[Any]


def matches_media_type(media_type: str, modes: Iterable[str]) -> bool:
    """Whether a media type matches one of an agent card's input modes, which may have wildcards."""
    essence = media_type.partition(";")[0].strip().lower()
    names = (essence, "application/json") if essence.endswith("+json") else (essence,)
    return any(fnmatchcase(name, mode.lower()) for name in names for mode in modes)
