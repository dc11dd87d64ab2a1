"""A prompt's file parts. This touches the disk, so call it in a thread."""

from __future__ import annotations

from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from agentpool.errors import InvalidRequest
from agentpool.messages import File
from agentpool.tools.folders import SessionFolder, is_folder
from agentpool.tools.texts import lines_of, read_text
from agentpool_server.files import is_data_url, read_url, type_of

MAX_MEDIA_SIZE = 20 * 2**20

_MEDIA = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


def read_attachment(url: str, media_type: str, name: str | None, folder: SessionFolder) -> File:
    """Raises `InvalidRequest`, or `Forbidden` for a file that is not the session's to read."""
    try:
        if is_data_url(url):
            return _inline(url, media_type, name)
        if url.startswith("file://"):
            address = urlsplit(url)
            return _on_disk(folder.resolve(unquote(address.path)), parse_qs(address.query), folder)
    except (ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or "it is not well-formed text, an image or a PDF"
        raise InvalidRequest(f"{name or 'A file'} cannot be attached: {reason}.") from None
    raise InvalidRequest("A file part's URL must start with data: or file://.")


def _inline(url: str, media_type: str, name: str | None) -> File:
    if not url.partition(",")[2] and media_type.startswith("text/"):  # a client may attach an empty source file
        return _text("", name)
    file = read_url(url, media_type=media_type, name=name)
    return file if file.media_type in _MEDIA else _text((file.data or b"").decode(), name)


def _on_disk(path: Path, lines: dict[str, list[str]], folder: SessionFolder) -> File:
    name = folder.name_of(path)
    if is_folder(path):
        return _text("\n".join(entry.name + "/" * is_folder(entry) for entry in folder.entries(path)), f"{name}/")
    if (media_type := type_of(path.name)) in _MEDIA and path.is_file():
        if path.stat().st_size > MAX_MEDIA_SIZE:
            raise InvalidRequest(f"{name} cannot be attached: it is over {MAX_MEDIA_SIZE:,} bytes.")
        return File(media_type, path.read_bytes(), name=name)
    if (text := read_text(path)) is None:
        raise InvalidRequest(f"There is no file {name} to attach.")
    if "start" not in lines:
        return _text(text, name)
    start = max(int(lines["start"][0]), 1)
    end = int(lines["end"][0]) if "end" in lines else None
    return _text("\n".join(lines_of(text)[start - 1 : end]), f"{name}#{start}-{end or ''}")


def _text(text: str, name: str | None) -> File:
    return File("text/plain", (text or "(empty)").encode(), name=name)
