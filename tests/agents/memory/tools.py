"""Tools with results that a model may not be able to take."""

from pydantic_ai import BinaryContent

from tests.support.strict_provider import FORBIDDEN, PDF, PNG

FILES = {
    "zip": ("application/zip", b"PK\x03\x04\x14\0\0\0" + bytes(30)),
    "mp4": ("video/mp4", b"\0\0\0\x18ftypmp42" + bytes(30)),
    "wav": ("audio/wav", b"RIFF\x24\0\0\0WAVEfmt " + bytes(30)),
    "blob": ("application/octet-stream", bytes(range(256))),
    "heic": ("image/heic", b"\0\0\0\x18ftypheic" + bytes(30)),
    "docx": ("application/vnd.openxmlformats-officedocument.wordprocessingml.document", b"PK\x03\x04" + bytes(30)),
    "corrupt": ("image/png", b"not a picture"),
    "mislabelled": ("text/plain", bytes(range(256))),
    "png": ("image/png", PNG),
    "pdf": ("application/pdf", PDF),
    "csv": ("text/csv", "name;price\r\nCrème brûlée;5 €\r\n".encode("cp1252")),
}


def look(what: str = "", lines: int = 0):
    if what in FILES:
        return BinaryContent(FILES[what][1], media_type=FILES[what][0])
    if what == "broken":
        raise RuntimeError("half a pair: \ud83d")
    texts = {"policy": FORBIDDEN, "surrogate": "a\ud83db\0"}
    return texts.get(what) or "".join(f"line-{number:05} " for number in range(lines))


def gated():
    return "done"


def signed(reply, context):
    return f"{reply.text} (checked)"
