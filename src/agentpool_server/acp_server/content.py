"""Between ACP's content blocks and the parts of a message."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable

from acp import schema

from agentpool.errors import InvalidRequest
from agentpool.messages import File, Message, Text, well_formed
from agentpool_server.files import decoded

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
