"""Between a turn's input and ACP's content blocks."""

from __future__ import annotations

import base64
import contextlib
from urllib.parse import quote

from acp import schema

from agentpool.errors import RunError
from agentpool.messages import File, well_formed
from agentpool.nodes.external.backlog import UnseenMessages
from agentpool.nodes.turn import Turn

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)


def prompt_of(
    turn: Turn, missed: UnseenMessages, capabilities: schema.AgentCapabilities, notice: str | None
) -> list[Block]:
    """Raises `RunError` if the input holds a file that the agent cannot take."""
    takes = capabilities.prompt_capabilities or schema.PromptCapabilities()
    texts = (notice, turn.options.instructions, missed.text, turn.options.context, turn.input.text)
    blocks: list[Block] = [schema.TextContentBlock(text=text) for text in texts if text]
    blocks += filter(None, (_block_of(file, takes) for file in missed.files))  # an old file must not block a session
    for file in turn.input.files:
        if (block := _block_of(file, takes)) is None:
            raise RunError(f"{turn.node.name} does not take files of the type {file.media_type}.", "invalid_input")
        blocks.append(block)
    return blocks


def text_of(block: Block) -> str:
    match block:
        case schema.TextContentBlock():
            return well_formed(block.text)
        case schema.ResourceContentBlock():
            return well_formed(f"[{block.name}]({block.uri})")
        case schema.EmbeddedResourceContentBlock(resource=resource):
            return well_formed(resource.text if isinstance(resource, schema.TextResourceContents) else resource.uri)
        case _:
            return well_formed(f"[a file of the type {block.mime_type}]")


def _block_of(file: File, takes: schema.PromptCapabilities) -> Block | None:
    name, media_type = file.name or "file", file.media_type
    if file.data is None:
        return schema.ResourceContentBlock(name=name, uri=file.url or "", mime_type=media_type)
    data, uri = base64.b64encode(file.data).decode(), f"attachment:{quote(name)}"
    if media_type.startswith("image/"):
        return schema.ImageContentBlock(data=data, mime_type=media_type) if takes.image else None
    if media_type.startswith("audio/"):
        return schema.AudioContentBlock(data=data, mime_type=media_type) if takes.audio else None
    resource = schema.BlobResourceContents(blob=data, mime_type=media_type, uri=uri)
    with contextlib.suppress(UnicodeDecodeError):
        if media_type != "application/pdf":
            resource = schema.TextResourceContents(text=file.data.decode(), mime_type=media_type, uri=uri)
    if takes.embedded_context:
        return schema.EmbeddedResourceContentBlock(resource=resource)
    if isinstance(resource, schema.TextResourceContents):
        return schema.TextContentBlock(text=f"{name}:\n{resource.text}")
    return None
