"""The content of users' and tools' messages, in both directions."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

from ag_ui import core as ag

from agentpool.errors import InvalidRequest
from agentpool.messages import File, Text
from agentpool_server.files import decoded, read_image, read_url

Content = str | list[ag.ContentPart]
Media = ag.ImagePart | ag.AudioPart | ag.VideoPart | ag.DocumentPart

_MEDIA = {"image": ag.ImagePart, "audio": ag.AudioPart, "video": ag.VideoPart}


def read_content(message: ag.UserMessage | ag.ToolMessage) -> list[Text | File]:
    """Raises `InvalidRequest` for a file that cannot be used."""
    if isinstance(message.content, str):
        return [Text(message.content)]
    try:
        return [Text(part.text) if isinstance(part, ag.TextPart) else _read_file(part) for part in message.content]
    except ValueError as error:
        raise InvalidRequest(f"A file in the message {message.id!r} cannot be used. {error}.") from None


def write_content(parts: Sequence[Text | File]) -> Content:
    if len(parts) == 1 and isinstance(parts[0], Text):
        return parts[0].text
    return [ag.TextPart(text=part.text) if isinstance(part, Text) else _write_file(part) for part in parts]


def _read_file(part: Media) -> File:
    match part.metadata:
        case {"filename": str(name)}:
            pass
        case _:
            name = None
    source = part.source
    if isinstance(source, ag.FileSource):
        raise ValueError("This server stores no uploads, so send it as data or by its URL")
    if isinstance(source, ag.DataSource):
        return File(source.mime_type, decoded(source.value), name=name)
    return (read_image if part.type == "image" else read_url)(source.value, media_type=source.mime_type, name=name)


def _write_file(file: File) -> Media:
    if file.url:
        source = ag.UrlSource(value=file.url, mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data or b"").decode(), mime_type=file.media_type)
    metadata: Any = {"filename": file.name} if file.name else None
    return _MEDIA.get(file.media_type.partition("/")[0], ag.DocumentPart)(source=source, metadata=metadata)
