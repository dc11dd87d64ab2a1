"""Images, recordings and documents in a request. Each reader raises `ValueError`, as a validator does."""

from __future__ import annotations

import base64
import mimetypes
from urllib.parse import unquote_to_bytes, urlsplit

from agentpool.messages import File

_UNKNOWN = "application/octet-stream"


def read_image(url: str) -> File:
    if _is_data_url(url):
        return _from_data_url(url)
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("An image's URL must start with data:, http:// or https://")
    guessed = _type_of(address.path)
    return File(guessed if guessed.startswith("image/") else "image/*", url=url)


def read_audio(data: str, encoding: str) -> File:
    return File("audio/mpeg" if encoding == "mp3" else f"audio/{encoding}", _decoded(data))


def read_document(data: str | None, name: str | None) -> File:
    """`data` is a data URL, or bare base64 whose type follows from the `name`."""
    if data is None:
        raise ValueError("This server stores no uploads, so it knows no file_id. Send the file as file_data")
    file = _from_data_url(data, name) if _is_data_url(data) else File(_type_of(name), _decoded(data), name=name)
    if file.media_type == _UNKNOWN:
        raise ValueError("The file's type is unknown. Give it in a data URL, or by the filename's extension")
    return file


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _from_data_url(url: str, name: str | None = None) -> File:
    head, comma, payload = url[5:].partition(",")
    media_type, *parameters = head.lower().split(";")
    if not comma or "/" not in media_type:
        raise ValueError("A data URL must look like data:image/png;base64,DATA")
    data = _decoded(payload) if "base64" in parameters else unquote_to_bytes(payload)
    return File(_type_of(name) if media_type == _UNKNOWN else media_type, data, name=name)


def _decoded(text: str) -> bytes:
    text = "".join(text.split())
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("The data is not valid base64") from None
    if not data:
        raise ValueError("The data is empty")
    return data


def _type_of(name: str | None) -> str:
    return mimetypes.guess_type(name or "")[0] or _UNKNOWN
