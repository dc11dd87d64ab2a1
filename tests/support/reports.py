"""Tools and function agents that give files."""

from pydantic_ai import BinaryContent

from agentpool import File

CSV = "month,total\nMärz,7\n".encode()
PNG = b"\x89PNG\r\n\x1a\n\xff\xfe\x00 a chart"
ZIP = b"PK\x03\x04\x00\x00\xff\xfe an archive"


def sales() -> File:
    """Export the sales."""
    return File("text/csv", CSV, name="sales.csv")


def chart():
    """Draw the sales."""
    return ["Drawn.", BinaryContent(PNG, media_type="image/png")]


def archive():
    """Pack the sales."""
    return {"rows": 1, "file": File("application/zip", ZIP, name="sales.zip")}


def custom(media_type: str, name: str, size: int = 8):
    """Make any file."""
    return File(media_type, "x" * size, name=name)


def exporter(prompt):
    return "Here it is.", sales()


def painter(prompt):
    yield "Painting. "
    yield File("image/png", PNG, name="chart.png")
    yield "Done."


def silent(prompt):
    return custom("text/plain", "note.txt", int(prompt))


def reader(prompt, ctx):
    if not ctx.approve("read"):
        return "No."
    return " ".join(f"{file.name}={len(file.data)}" for file in ctx.files)
