"""The content of users' and tools' messages, in both directions."""

from __future__ import annotations

import base64
import mimetypes
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from ag_ui import core as ag

from agentpool.errors import InvalidRequest
from agentpool.messages import File, Text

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
        raise InvalidRequest(f"A file in the message {message.id!r} cannot be used: {error}.") from None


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
        raise ValueError("this server stores no uploads, so send it as data or by its URL")
    if isinstance(source, ag.DataSource):
        return File(source.mime_type, _decoded(source.value), name=name)
    address = urlsplit(source.value)
    if address.scheme == "data" and ";base64," in address.path:
        return File(address.path.partition(";")[0], _decoded(address.path.partition(",")[2]), name=name)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("its URL must be http, https or base64 data")
    media_type = source.mime_type or mimetypes.guess_type(address.path)[0]
    if not media_type and part.type != "image":
        raise ValueError("its type is unknown, so give a mimeType")
    return File(media_type or "image/*", url=source.value, name=name)


def _decoded(text: str) -> bytes:
    try:
        data = base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("its data is not valid base64") from None
    if not data:
        raise ValueError("its data is empty")
    return data


def _write_file(file: File) -> Media:
    if file.data is None:
        source = ag.UrlSource(value=file.url or "", mime_type=file.media_type)
    else:
        source = ag.DataSource(value=base64.b64encode(file.data).decode(), mime_type=file.media_type)
    metadata: Any = {"filename": file.name} if file.name else None
    return _MEDIA.get(file.media_type.partition("/")[0], ag.DocumentPart)(source=source, metadata=metadata)
