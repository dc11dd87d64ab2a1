"""Between ACP's content blocks and the parts of a message.

A tool call as an editor shows it: its title, kind and locations, and what came of it.
"""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from acp import schema

from agentpool.errors import InvalidRequest
from agentpool.events import ToolCallStarted
from agentpool.interrupts import Interrupt
from agentpool.messages import File, FileChange, Message, Text, ToolKind, ToolResult, as_text, well_formed
from agentpool_server.shared.inputs import decoded

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def message_of(prompt: Iterable[Block]) -> Message:
    """Raises `InvalidRequest` for a block that no model could read."""
    return Message.user(*filter(None, map(_content_of, prompt)))


def block_of(part: Text | File) -> Block:
    if isinstance(part, Text):
        return schema.TextContentBlock(text=part.text)
    if part.data is None:
        return schema.ResourceContentBlock(name=part.name or "file", uri=part.url or "", mime_type=part.media_type)
    data = base64.b64encode(part.data).decode()
    if part.media_type.startswith("image/"):
        return schema.ImageContentBlock(data=data, mime_type=part.media_type)
    if part.media_type.startswith("audio/"):
        return schema.AudioContentBlock(data=data, mime_type=part.media_type)
    resource = schema.BlobResourceContents(blob=data, mime_type=part.media_type, uri=part.name or "file")
    return schema.EmbeddedResourceContentBlock(resource=resource)


def fenced(text: str) -> str:
    """A Markdown code block that nothing in the text can end."""
    fence = "`" * (1 + max(map(len, re.findall("`{3,}", text)), default=2))
    return f"{fence}\n{text}\n{fence}"


def _content_of(block: Block) -> str | File:
    match block:
        case schema.TextContentBlock():
            return block.text
        case schema.ImageContentBlock():
            return File(block.mime_type, _decoded(block.data, "An image"))
        case schema.AudioContentBlock():
            return File(block.mime_type, _decoded(block.data, "A recording"))
        case schema.ResourceContentBlock():
            return f"[{block.name}]({block.uri})"
        case schema.EmbeddedResourceContentBlock():
            return _embedded(block.resource)


def _embedded(resource: schema.TextResourceContents | schema.BlobResourceContents) -> str | File:
    if isinstance(resource, schema.TextResourceContents):
        return f"{resource.uri}:\n{fenced(resource.text)}"
    data = _decoded(resource.blob, resource.uri)
    if resource.mime_type and resource.mime_type.startswith(("image/", "audio/", "application/pdf")):
        return File(resource.mime_type, data, name=well_formed(resource.uri))
    try:
        return f"{resource.uri}:\n{fenced(data.decode())}"
    except UnicodeDecodeError:
        raise InvalidRequest(f"{resource.uri} cannot be attached: it is not text, an image, audio or a PDF.") from None


def _decoded(data: str, what: str) -> bytes:
    try:
        return decoded(data)
    except ValueError as error:
        raise InvalidRequest(f"{what} in the prompt cannot be used. {error}.") from None


Embedded = schema.TerminalToolCallContent | schema.ToolCallContentSession
Content = schema.ContentToolCallContent | schema.FileEditToolCallContent | Embedded

_KINDS: dict[ToolKind, Literal["read", "edit", "search", "execute", "fetch", "think"]] = {
    "read": "read",
    "edit": "edit",
    "search": "search",
    "execute": "execute",
    "fetch": "fetch",
    "plan": "think",
    "delegate": "think",
}
_SUBJECTS: dict[ToolKind, str] = {"execute": "command", "search": "pattern", "fetch": "url", "question": "question"}
"""The argument that says most about a call of each kind."""


@dataclass(frozen=True, slots=True)
class AcpToolCall:
    id: str
    title: str
    kind: ToolKind = "other"
    arguments: dict[str, Any] | None = None
    paths: tuple[str, ...] = ()
    embedded: list[Embedded] = field(default_factory=list[Embedded])

    @classmethod
    def of(cls, event: ToolCallStarted, folder: Path, member: str | None) -> Self:
        title = _title(event, folder)
        return cls(event.call_id, f"{member}: {title}" if member else title, event.kind, event.arguments, event.paths)

    def start(self) -> schema.ToolCallStart:
        return schema.ToolCallStart(status="in_progress", raw_input=self.arguments, **self._heading())

    def proposal(self, interrupt: Interrupt) -> schema.ToolCallUpdate:
        """The whole call again, since some editors show a permission request apart from the conversation."""
        content = diffs_of(interrupt.preview) or None
        return schema.ToolCallUpdate(
            status="pending", raw_input=interrupt.arguments, content=content, **self._heading()
        )

    def finish(self, result: ToolResult) -> schema.ToolCallProgress:
        succeeded, text = result.outcome == "success", as_text(result.content)
        content = [*self.embedded, *diffs_of(result.changes)]
        if not content or (not succeeded and result.exit_code is None):  # else the terminal or the diff says it all
            content.append(text_content(text if self.kind == "delegate" else fenced(text)))
        content += (schema.ContentToolCallContent(content=block_of(file)) for file in result.files)
        status = "completed" if succeeded else "failed"
        return schema.ToolCallProgress(tool_call_id=self.id, status=status, content=content, raw_output=result.content)

    def _heading(self) -> dict[str, Any]:
        locations = [schema.ToolCallLocation(path=path) for path in self.paths] or None
        kind = _KINDS.get(self.kind, "other")
        return {"tool_call_id": self.id, "title": self.title, "kind": kind, "locations": locations}


def diffs_of(changes: Iterable[FileChange]) -> list[Content]:
    return [schema.FileEditToolCallContent(path=c.path, old_text=c.old, new_text=c.new) for c in changes]


def text_content(text: str) -> schema.ContentToolCallContent:
    return schema.ContentToolCallContent(content=schema.TextContentBlock(text=text))


def _title(call: ToolCallStarted, folder: Path) -> str:
    subject = call.arguments.get(_SUBJECTS[call.kind]) if call.kind in _SUBJECTS else None
    if not isinstance(subject, str):
        paths = map(Path, call.paths)
        subject = ", ".join(str(path.relative_to(folder) if path.is_relative_to(folder) else path) for path in paths)
    if not subject.isprintable():  # nothing may hide from the person who decides
        subject = json.dumps(subject)
    return subject if subject and call.kind in ("execute", "question") else f"{call.name} {subject}".strip()
