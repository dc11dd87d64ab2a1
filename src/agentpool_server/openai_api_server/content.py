"""Recordings and documents in a request. Each reader raises `ValueError`, as a validator does."""

from __future__ import annotations

from agentpool.messages import UNKNOWN_TYPE, File
from agentpool_server.files import decoded, is_data_url, read_url, type_of


def read_audio(data: str, encoding: str) -> File:
    return File("audio/mpeg" if encoding == "mp3" else f"audio/{encoding}", decoded(data))


def read_document(data: str | None, name: str | None) -> File:
    """`data` is a data URL, or bare base64 whose type follows from the `name`."""
    if data is None:
        raise ValueError("This server stores no uploads, so it knows no file_id. Send the file as file_data")
    file = read_url(data, name=name) if is_data_url(data) else File(type_of(name), decoded(data), name=name)
    if file.media_type == UNKNOWN_TYPE:
        raise ValueError("The file's type is unknown. Give it in a data URL, or by the filename's extension")
    return file
