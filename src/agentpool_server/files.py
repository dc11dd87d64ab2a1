"""Files in a request, given inline or by a URL. Each reader raises `ValueError`, as a validator does."""

from __future__ import annotations

import base64
import mimetypes
from urllib.parse import unquote_to_bytes, urlsplit

from agentpool.messages import File

UNKNOWN_TYPE = "application/octet-stream"


def read_url(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """A data URL's content, or a link to the web. The runner screens links when it takes the request."""
    if is_data_url(url):
        return _from_data_url(url, name)
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("A file's URL must start with data:, http:// or https://")
    return File(media_type or type_of(address.path), url=url, name=name)


def read_image(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """A linked image needs no known type, since providers find it out."""
    file = read_url(url, media_type=media_type, name=name)
    return file if file.data or file.media_type.startswith("image/") else File("image/*", url=url, name=name)


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def decoded(text: str) -> bytes:
    """Base64, which may be wrapped and may lack its padding."""
    text = "".join(text.split())
    try:
        data = base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("The data is not valid base64") from None
    return _not_empty(data)


def type_of(name: str | None) -> str:
    return mimetypes.guess_type(name or "")[0] or UNKNOWN_TYPE


def _from_data_url(url: str, name: str | None) -> File:
    head, comma, payload = url[5:].partition(",")
    media_type, *parameters = head.lower().split(";")
    if not comma or "/" not in media_type:
        raise ValueError("A data URL must look like data:image/png;base64,DATA")
    data = decoded(payload) if "base64" in parameters else _not_empty(unquote_to_bytes(payload))
    return File(type_of(name) if media_type == UNKNOWN_TYPE else media_type, data, name=name)


def _not_empty(data: bytes) -> bytes:
    if not data:
        raise ValueError("The data is empty")
    return data
