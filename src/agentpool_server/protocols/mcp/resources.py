"""The files of an answer as MCP resources: embedded in a tool's result if they are small, and otherwise linked."""

from __future__ import annotations

import base64
import re
from urllib.parse import quote

from mcp import MCPError
from mcp_types import (
    INVALID_PARAMS,
    BlobResourceContents,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    ReadResourceResult,
    ResourceLink,
    ResourceTemplate,
)

from agentpool.errors import NotFound
from agentpool.messages import File
from agentpool.requests import Caller
from agentpool.service import PoolService
from agentpool_server.shared.files import FILES_PREFIX

FILE_TEMPLATE = ResourceTemplate(
    name="file", uri_template="agentpool://files/{id}/{name}", description="A file that came with an answer."
)

_FILE_URI = re.compile(r"agentpool://files/(\w+)/[^/]*")
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
"""A client passes an image to its model, and providers refuse other formats."""


def file_block(file: File, base_url: str | None) -> ContentBlock:
    """A link also names the file's HTTP address, since some clients cannot read a large resource."""
    if file.data is None:
        uri, name = file.url or _uri(file), file.name or "file"
        download = f"Download it from {base_url}{FILES_PREFIX}/{file.id}" if base_url and file.id else None
        return ResourceLink(uri=uri, name=name, description=download, mime_type=file.media_type, size=file.size)
    contents = _contents(file)
    if file.media_type in _IMAGE_TYPES:
        return ImageContent(data=contents.blob, mime_type=file.media_type)
    return EmbeddedResource(resource=contents)


async def read_file(service: PoolService, caller: Caller, uri: str) -> ReadResourceResult:
    """Raises `MCPError` unless the URI names a file that the caller may see."""
    match = _FILE_URI.fullmatch(uri)
    try:
        return ReadResourceResult(contents=[_contents(await service.files.get(caller, match[1] if match else ""))])
    except NotFound as error:
        raise MCPError(INVALID_PARAMS, str(error), {"uri": uri}) from None


def _uri(file: File) -> str:
    return FILE_TEMPLATE.uri_template.format(id=file.id, name=quote(file.name or "file", safe=""))


def _contents(file: File) -> BlobResourceContents:
    blob = base64.b64encode(file.data or b"").decode()
    return BlobResourceContents(uri=_uri(file), mime_type=file.media_type, blob=blob)
