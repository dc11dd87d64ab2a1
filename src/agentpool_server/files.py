"""Files that are given inline or by a URL. Each reader raises `ValueError`, as a validator does."""

from __future__ import annotations

import base64
import mimetypes
from urllib.parse import unquote_to_bytes, urlsplit

from agentpool.messages import UNKNOWN_TYPE, File


def read_url(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """A data URL's content, or a link to the web. The runner screens and fetches links as it takes the request."""
    if is_data_url(url):
        return _from_data_url(url, media_type, name)
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise ValueError("A file's URL must start with data:, http:// or https://")
    return File(media_type or type_of(name, address.path), url=url, name=name)


def read_image(url: str, *, media_type: str | None = None, name: str | None = None) -> File:
    """A linked image needs no known type, since providers find it out."""
    file = read_url(url, media_type=media_type, name=name)
    return file if file.data or file.media_type.startswith("image/") else File("image/*", url=url, name=name)


def data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{base64.b64encode(file.data or b'').decode()}"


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


def type_of(*names: str | None) -> str:
    """By the first of a file's names that has a known extension."""
    return next(filter(None, (mimetypes.guess_type(name or "")[0] for name in names)), UNKNOWN_TYPE)


def _from_data_url(url: str, stated: str | None, name: str | None) -> File:
    head, comma, payload = url[5:].partition(",")
    own, *parameters = head.lower().split(";")
    media_type = stated or own
    if not comma or "/" not in media_type:
        raise ValueError("A data URL must look like data:image/png;base64,DATA")
    data = decoded(payload) if "base64" in parameters else _not_empty(unquote_to_bytes(payload))
    return File(type_of(name) if media_type == UNKNOWN_TYPE else media_type, data, name=name)


def _not_empty(data: bytes) -> bytes:
    if not data:
        raise ValueError("The data is empty")
    return data
